"""The examples table: one Arrow row per file of a source."""
