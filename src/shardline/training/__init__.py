"""Strategies, the loop, checkpoints, models and export."""
