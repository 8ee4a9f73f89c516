"""Scoring exported models, the promotion gate and the report."""
