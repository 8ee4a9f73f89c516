"""Evaluates a model and its data: scores, the promotion gate, the audit, drift and reports."""
