"""Whether a dataset's stored images show next to nothing."""

import io

import numpy as np
from PIL import Image

from shardline.datasets import shards
from shardline.datasets.dataset import Dataset

_SAMPLE = 32
_FEWEST_LEVELS = 24
"""Between the darkest and the lightest pixel. 12 bits that were taken for 16 span 16."""


def note(dataset: Dataset) -> str:
    """A warning if most of a sample are nearly of one shade; otherwise the empty string."""
    records = shards.first_records(dataset.root, dataset.shards("train")[0], _SAMPLE)
    if np.median([_span(record.encoded) for record in records]) >= _FEWEST_LEVELS:
        return ""
    is_deep = (files := dataset.manifest.pixel_format) and files.bit_depth
    return (
        f"The stored images are nearly blank: most span under {_FEWEST_LEVELS} of 256 levels. "
        + (
            "Lower data.bit_depth to the bits that the camera uses."
            if is_deep
            else "If they are drawn on transparency, change data.background."
        )
    )


def _span(encoded: bytes) -> int:
    """Of the colour that varies most."""
    extremes = np.reshape(Image.open(io.BytesIO(encoded)).getextrema(), (-1, 2))
    return int(np.ptp(extremes, axis=1).max())
