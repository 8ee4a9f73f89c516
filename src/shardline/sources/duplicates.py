"""Files that show one picture: a look at a few pairs, and the names of augmented copies."""

import contextlib
import io
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardline.sources.found import Found
from shardline.table.examples import Example

Item = TypeVar("Item")

_SAMPLED_PAIRS = 8
_MOST_PIXELS = 40_000_000

_EDIT = (
    r"(?:aug|augmented|[hv]?flip|flipped|flip_?(?:lr|ud|h|v)|mirror|mirrored|rot|rotated?|rotation"
    r"|bright|brightness|blur|blurred|nois[ey]|zoom|zoomed|shear|sheared|copy|final_masked)"
)
_MARKS = (
    r"\.rf\.[0-9a-f]{6,}$",  # Roboflow
    r"\.(jpe?g|png)_[0-9a-f-]{36}$",  # Augmentor
    rf"([ _.-]+{_EDIT}[ _-]*\(?\d*\)?)+$",
)
_BEFORE_NAME = rf"(^|/){_EDIT}(?:\d*|_\d+)[_-]+([^/]+)$"
_MOST_COPIES = 50


class Thumbnail(NamedTuple):
    """An image's size, and a grid of its grey levels."""

    size: tuple[int, int]
    levels: npt.NDArray[np.float64]


def spread_sample(items: Sequence[Item]) -> list[Item]:
    """A few, from all over."""
    return list(items[:: max(1, len(items) // _SAMPLED_PAIRS)][:_SAMPLED_PAIRS])


def holds_for_most(
    test: Callable[[Thumbnail, Thumbnail], bool],
    pairs: Sequence[tuple[Example, Example]],
    found: Found,
    root: str,
) -> bool:
    """Whether more than half of these pairs of files pass. One that cannot be read fails."""
    passed = failed = 0
    for pair in pairs:
        first, second = (_thumbnail(file, found.base, root) for file in pair)
        if first and second and test(first, second):
            passed += 1
        else:
            failed += 1
        if 2 * passed > len(pairs) or 2 * failed >= len(pairs):
            break
    return 2 * passed > len(pairs)


def are_one_picture(first: Thumbnail, second: Thumbnail) -> bool:
    """Whether light and dark lie in the same places."""
    a, b = first.levels - first.levels.mean(), second.levels - second.levels.mean()
    return bool((a * b).sum() > 0.85 * np.linalg.norm(a) * np.linalg.norm(b))


def _thumbnail(file: Example, base: str, root: str) -> Thumbnail | None:
    from PIL import Image

    # Damage is the shard step's to report.
    with contextlib.suppress(Exception):
        data = io.BytesIO(file.read(base, root))
        with Image.open(data, formats=("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP")) as image:
            if image.width * image.height <= _MOST_PIXELS:
                small = image.resize((48, 48), Image.Resampling.NEAREST)
                grey = small if small.mode[0] in "IF" else small.convert("L")
                return Thumbnail(image.size, np.asarray(grey, float))
    return None


def originals(paths: pa.Array) -> pa.Array:
    """Each path without its extension and any mark of a copy."""
    stems = pc.replace_substring_regex(paths, r"\.[^./]+$", "")
    stems = pc.replace_substring_regex(stems, f"(?i){'|'.join(_MARKS)}", "")
    return pc.replace_substring_regex(stems, f"(?i){_BEFORE_NAME}", r"\1\2")


def with_copies_grouped(found: Found) -> Found:
    """Gives each picture and its copies a group, unless they have one."""
    examples = found.examples
    is_copy = examples.matching("|".join([*(m[:-1] + r"\.[^./]+$" for m in _MARKS), _BEFORE_NAME]))
    if not is_copy.any():
        return found
    rows = np.flatnonzero(examples.where("outcome", "") & examples.where("group", ""))
    names = pc.dictionary_encode(originals(examples.columns["path"].take(rows)))
    codes = names.indices.to_numpy()
    sizes, copies = np.bincount(codes), np.bincount(codes, is_copy[rows])
    # More than an augmentation makes are unrelated pictures that were all called `image.jpg`.
    most = min(_MOST_COPIES, max(10, len(rows) // 10))
    is_group = (sizes > 1) & (sizes <= most) & (copies > 0)
    if not is_group.any():
        return found
    members = is_group[codes]
    groups = names.dictionary.take(codes[members]).to_pylist()
    note = (
        f"{members.sum():,} images are named as copies of {is_group.sum():,} pictures. The copies "
        "of each stay in one split."
    )
    return found.having(examples.with_text("group", rows[members], groups), note)
