"""What a glance at a few images tells, where their names leave a doubt."""

import contextlib
import io
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from shardline.sources.example import Example
from shardline.sources.found import Found

Item = TypeVar("Item")
Grey = npt.NDArray[np.float64]

_GLANCES = 8
_MOST_PIXELS = 40_000_000
_MOST_MASK_LEVELS = 24


def spread(items: Sequence[Item]) -> list[Item]:
    """A few, from all over."""
    return list(items[:: max(1, len(items) // _GLANCES)][:_GLANCES])


def mostly(
    test: Callable[[Grey, Grey], bool],
    pairs: Sequence[tuple[Example, Example]],
    found: Found,
    root: str,
) -> bool:
    """Whether more than half of these pairs of files pass. One that cannot be read fails."""
    pictures = ([_grey(file, found.base, root) for file in pair] for pair in pairs)
    return 2 * sum(a is not None and b is not None and test(a, b) for a, b in pictures) > len(pairs)


def are_mask_and_picture(mask: Grey, picture: Grey) -> bool:
    """A mask has a few flat levels, which JPEG may have smeared."""

    def is_flat(pixels: Grey) -> bool:
        is_extreme = (pixels < 16) | (pixels > 239)
        return len(np.unique(pixels)) <= _MOST_MASK_LEVELS or bool(is_extreme.mean() > 0.9)

    return is_flat(mask) and not is_flat(picture)


def are_one_picture(first: Grey, second: Grey) -> bool:
    """Whether light and dark lie in the same places."""
    a, b = first - first.mean(), second - second.mean()
    return bool((a * b).sum() > 0.85 * np.linalg.norm(a) * np.linalg.norm(b))


def _grey(file: Example, base: str, root: str) -> Grey | None:
    from PIL import Image

    # Damage is the shard step's to report.
    with contextlib.suppress(Exception):
        data = io.BytesIO(file.read(base, root))
        with Image.open(data, formats=("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP")) as image:
            if image.width * image.height <= _MOST_PIXELS:
                small = image.resize((48, 48), Image.Resampling.NEAREST)
                return np.asarray(small if small.mode[0] in "IF" else small.convert("L"), float)
    return None
