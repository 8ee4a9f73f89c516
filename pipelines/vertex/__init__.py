"""The pipeline on Vertex AI: its spec, its jobs and its schedule."""

from shardline.base.errors import require_extra

require_extra("vertex")
