"""Exporting a model, and calling the export as a server would."""
