"""Judging a model and its data: scores, the gate, the audit, drift and the reports."""
