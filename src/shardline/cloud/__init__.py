"""Clients of Vertex AI and Dataflow."""
