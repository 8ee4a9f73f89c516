"""The pipeline on Vertex AI: its spec, its jobs and its schedule."""

from shardline.errors import require_extra

require_extra("vertex")
