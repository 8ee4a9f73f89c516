"""The pipeline on Vertex AI: its spec, its jobs and its schedule."""
