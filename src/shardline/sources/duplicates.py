"""Finds files that show the same picture, by sampling pairs or by the names of augmented copies."""

import contextlib
import io
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardline.sources.found import Found
from shardline.table.columnar import Rows
from shardline.table.examples import Example, content_id

Item = TypeVar("Item")

_SAMPLED_PAIRS = 8
_MOST_PIXELS = 40_000_000

_EDIT = (
    r"(?:aug|augmented|[hv]?flip|flipped|flip_?(?:lr|ud|h|v)|mirror|mirrored|rot|rotated?|rotation"
    r"|bright|brightness|blur|blurred|nois[ey]|zoom|zoomed|shear|sheared|copy|final_masked)"
)
_COPY_SUFFIXES = (
    r"\.rf\.[0-9a-f]{6,}$",  # Roboflow
    r"\.(jpe?g|png)_[0-9a-f-]{36}$",  # Augmentor
    rf"([ _.-]+{_EDIT}[ _-]*\(?\d*\)?)+$",
)
_COPY_PREFIX = rf"(^|/){_EDIT}(?:\d*|_\d+)[_-]+([^/]+)$"
_MOST_COPIES, _MOST_COPIED_TREES = 50, 8
_NEARLY_ALL = 0.9


class Thumbnail(NamedTuple):
    """An image's size, and a grid of its grey levels."""

    size: tuple[int, int]
    levels: npt.NDArray[np.float64]


def evenly_spaced_sample(items: Sequence[Item]) -> list[Item]:
    """Returns a few items, evenly spaced through the sequence."""
    return list(items[:: max(1, len(items) // _SAMPLED_PAIRS)][:_SAMPLED_PAIRS])


def holds_for_most(
    test: Callable[[Thumbnail, Thumbnail], bool],
    pairs: Sequence[tuple[Example, Example]],
    found: Found,
    root: str,
) -> bool:
    """Returns whether more than half of the pairs pass `test`. An unreadable pair fails."""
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


def are_same_pictures(found: Found, first: Rows, second: Rows, root: str) -> bool:
    """Returns whether most of some files have a namesake among others, with the same picture."""
    theirs, sample = found.examples.take(second), evenly_spaced_sample(first.tolist())
    stems, ours = theirs.stems(), found.examples.take(np.array(sample))
    places = pc.index_in(ours.stems(), stems).fill_null(-1).to_numpy()
    pairs = list(zip(ours.take(places >= 0), theirs.take(places[places >= 0]), strict=True))
    return 2 * len(pairs) > len(sample) and holds_for_most(are_one_picture, pairs, found, root)


def copy_numbers(found: Found, rows: Rows, root: str) -> npt.NDArray[np.int64]:
    """Returns for each row a number that it shares with its copies, or -1 if it has none.

    Copies have the same name and size, provided that a sample of such pairs has the same bytes.
    """
    files = found.examples.only("size").take(rows)
    names = pc.dictionary_encode(files.stems()).indices.to_numpy().astype(np.int64)
    if len(rows) and names.max() + 1 < len(rows):
        keys = names << 32 | files.numbers("size").astype(np.int64)
        order = np.argsort(keys, kind="stable")
        repeats = np.flatnonzero(np.diff(keys[order]) == 0)
        if _share_identical(found, rows[order[repeats]], rows[order[repeats + 1]], root) > 0.5:
            _, numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
            return np.where(counts[numbers] > 1, numbers, -1)
    return np.full(len(rows), -1)


def copied_trees(found: Found, folders: Sequence[str], root: str) -> tuple[Rows, Rows]:
    """Returns the files of those folders that repeat their parent, and the original of each.

    An example is `backup/cat/1.jpg` beside `cat/1.jpg`. Names and sizes are compared for all the
    files, and bytes for a sample.
    """
    copies, originals = [np.zeros(0, int)], [np.zeros(0, int)]
    paths, sizes = found.examples.columns["path"], found.examples.numbers("size")
    for folder in folders[:_MOST_COPIED_TREES]:
        rows = np.flatnonzero(pc.starts_with(paths, f"{folder}/"))
        parent = folder[: folder.rfind("/") + 1]
        outer = pc.utf8_replace_slice(paths.take(rows), 0, len(folder) + 1, parent)
        theirs = pc.index_in(outer, paths).fill_null(-1).to_numpy()
        is_same = (theirs >= 0) & (sizes[theirs] == sizes[rows])
        pair = rows[is_same], theirs[is_same]
        if is_same.mean() > _NEARLY_ALL and _share_identical(found, *pair, root) == 1:
            copies.append(pair[0])
            originals.append(pair[1])
    return np.concatenate(copies), np.concatenate(originals)


def _share_identical(found: Found, first: Rows, second: Rows, root: str) -> float:
    """Returns the share of a sample of pairs of files that have the same bytes."""
    sample = evenly_spaced_sample(range(len(first)))
    pairs = (found.examples.take(np.array([first[at], second[at]])) for at in sample)
    with contextlib.suppress(OSError):
        ids = ({f.id or content_id(f.read(found.base, root)) for f in pair} for pair in pairs)
        same = sum(len(pair) == 1 for pair in ids)
        return same / max(1, len(sample))
    return 0


def are_one_picture(first: Thumbnail, second: Thumbnail) -> bool:
    """Returns whether two thumbnails show the same picture, by the correlation of grey levels."""
    a, b = first.levels - first.levels.mean(), second.levels - second.levels.mean()
    return bool((a * b).sum() > 0.85 * np.linalg.norm(a) * np.linalg.norm(b))


def _thumbnail(file: Example, base: str, root: str) -> Thumbnail | None:
    from PIL import Image

    # Ignore damaged files here: the shard step reports them.
    with contextlib.suppress(Exception):
        data = io.BytesIO(file.read(base, root))
        with Image.open(data, formats=("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP")) as image:
            if image.width * image.height <= _MOST_PIXELS:
                small = image.resize((48, 48), Image.Resampling.NEAREST)
                grey = small if small.mode[0] in "IF" else small.convert("L")
                return Thumbnail(image.size, np.asarray(grey, float))
    return None


def originals(paths: pa.Array) -> pa.Array:
    """Returns each path without its extension or any augmentation affix, such as `_flip`."""
    stems = pc.replace_substring_regex(paths, r"\.[^./]+$", "")
    stems = pc.replace_substring_regex(stems, f"(?i){'|'.join(_COPY_SUFFIXES)}", "")
    return pc.replace_substring_regex(stems, f"(?i){_COPY_PREFIX}", r"\1\2")


def with_copies_grouped(found: Found) -> Found:
    """Puts each image and its augmented copies, found by name, in one group.

    Rows that already have a group keep it.
    """
    examples = found.examples
    is_copy = examples.matching(
        "|".join([*(m[:-1] + r"\.[^./]+$" for m in _COPY_SUFFIXES), _COPY_PREFIX])
    )
    if not is_copy.any():
        return found
    rows = np.flatnonzero(examples.where("outcome", "") & examples.where("group", ""))
    names = pc.dictionary_encode(originals(examples.columns["path"].take(rows)))
    codes = names.indices.to_numpy()
    sizes, copies = np.bincount(codes), np.bincount(codes, is_copy[rows])
    # A set larger than augmentation would make is unrelated images that share a name: `image.jpg`.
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
