"""Parts of a dataset to hold out in turn. A group stays in one, or scores would be flattered."""

import zlib

import numpy as np

from shardline.sources.columnar import Rows
from shardline.sources.examples import Examples


def lots(images: Examples) -> Rows:
    """A fixed random number for each image, the same throughout a group."""
    pairs = zip(images.values("group"), images.values("id"), strict=True)
    return np.array([zlib.crc32((group or id).encode()) for group, id in pairs], np.int64)
