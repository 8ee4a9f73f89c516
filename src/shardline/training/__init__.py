"""Trains models: plans, the input pipeline, the training loop, checkpoints and distillation."""
