"""Files that belong to another: its masks, and its augmented copies. Their names point them out."""

import collections
import contextlib
import io
import posixpath
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardline.base.errors import first_few
from shardline.sources.found import Found
from shardline.table import filenames
from shardline.table.examples import Example

Item = TypeVar("Item")
Grey = npt.NDArray[np.float64]

_GLANCES = 8
_MOST_PIXELS = 40_000_000
_MOST_MASK_LEVELS = 24

MASK = "a mask of another image"

_WORD = (
    r"(?:masks?|seg|segm|segmentations?|gt|ground[ _-]?truths?|labels?|annotations?|trimaps?"
    r"|segmentationclass|segmentationobject)"
)
_IN_NAME = re.compile(rf"[ _.-]+{_WORD}(?:[ _-]?\d{{1,2}})?$|^{_WORD}[ _.-]+", re.IGNORECASE)
_FOLDER = re.compile(rf"(?:.*[ _-])?{_WORD}", re.IGNORECASE)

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


def spread_sample(items: Sequence[Item]) -> list[Item]:
    """A few, from all over."""
    return list(items[:: max(1, len(items) // _GLANCES)][:_GLANCES])


def holds_for_most(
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


def without_masks(found: Found, root: str) -> Found:
    """Ignores the masks, or warns of files that are only named as such."""
    examples = found.examples
    is_open = examples.where("outcome", "") & examples.matching(filenames.IMAGE_ENDING)
    is_named = is_open & examples.matching(rf"(^|[/ _.-]){_WORD}[/ _.\d-]")
    if not is_named.any():
        return found
    paths = examples.values("path")
    kinds = _with_pictures(paths, np.flatnonzero(is_open).tolist())
    for glob, pairs in kinds.items():
        sample = [tuple(examples.take(np.array(pair))) for pair in spread_sample(pairs)]
        rows = np.array([mask for mask, _ in pairs])
        shown = first_few((paths[row] for row in rows), 1)
        if holds_for_most(are_mask_and_picture, [(a, b) for a, b in sample], found, root):
            examples = examples.settled(rows, "ignored", MASK)
            found = found.having(examples, f"{len(rows):,} masks were set aside: {shown}.")
        elif "/" in glob and "/" not in posixpath.dirname(paths[rows[0]]):
            continue  # A class, such as `masks` beside `gloves`.
        else:
            found = found.having(
                examples,
                f"{len(rows):,} files are named as masks ({shown}), but do not look it, so they "
                f"are examples. data.exclude={glob!r} leaves them out.",
            )
    return found


def _with_pictures(paths: list[str], rows: list[int]) -> dict[str, list[tuple[int, int]]]:
    """Each file that is named as a mask, with its picture; under a glob for its kind."""
    beside: dict[tuple[str, str], int] = {}
    anywhere: dict[str, int] = {}
    named = []
    for row in rows:
        folder, stem = posixpath.split(posixpath.splitext(paths[row])[0])
        own = [part for part in folder.split("/") if _FOLDER.fullmatch(part)]
        if not own and not _IN_NAME.search(stem):
            beside[folder, stem] = anywhere[stem] = row
        else:
            named.append((row, folder, stem, own))
    kinds = collections.defaultdict(list)
    for row, folder, stem, own in named:
        plain = _IN_NAME.sub("", stem)
        if own and plain in anywhere:
            kinds[f"{own[-1]}/"].append((row, anywhere[plain]))
        elif (folder, plain) in beside and (mark := _IN_NAME.search(stem)):
            glob = f"{mark[0]}*" if mark.start() == 0 else f"*{mark[0].rstrip('0123456789_- ')}*"
            kinds[glob].append((row, beside[folder, plain]))
    return kinds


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
