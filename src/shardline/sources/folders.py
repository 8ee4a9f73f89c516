"""A folder or a pattern as a source."""

from dataclasses import replace

from shardline.sources import screening
from shardline.sources.found import Found, Source
from shardline.sources.trees import labelling


def read(source: Source) -> Found | None:
    """Takes any folder or pattern."""
    if source.single_file:
        return None
    found = Found(source.base, screening.listed(source.files, source.base))
    return replace(labelling.labelled(found, source), state=source.files.state())
