"""Segmentation masks among the images. Their names point them out, and their pixels confirm it."""

import collections
import posixpath
import re

import numpy as np

from shardline.errors import first_few
from shardline.sources import filenames
from shardline.sources.found import Found
from shardline.sources.trees import looks

REASON = "a mask of another image"

_WORD = (
    r"(?:masks?|seg|segm|segmentations?|gt|ground[ _-]?truths?|labels?|annotations?|trimaps?"
    r"|segmentationclass|segmentationobject)"
)
_IN_NAME = re.compile(rf"[ _.-]+{_WORD}(?:[ _-]?\d{{1,2}})?$|^{_WORD}[ _.-]+", re.IGNORECASE)
_FOLDER = re.compile(rf"(?:.*[ _-])?{_WORD}", re.IGNORECASE)


def set_aside(found: Found, root: str) -> Found:
    """Ignores the masks, or warns of files that are only named as such."""
    examples = found.examples
    is_open = examples.where("outcome", "") & examples.matching(filenames.IMAGE_ENDING)
    is_named = is_open & examples.matching(rf"(^|[/ _.-]){_WORD}[/ _.\d-]")
    if not is_named.any():
        return found
    paths = examples.values("path")
    kinds = _with_pictures(paths, np.flatnonzero(is_open).tolist())
    for glob, pairs in kinds.items():
        sample = [tuple(examples.take(np.array(pair))) for pair in looks.spread(pairs)]
        rows = np.array([mask for mask, _ in pairs])
        shown = first_few((paths[row] for row in rows), 1)
        if looks.mostly(looks.are_mask_and_picture, [(a, b) for a, b in sample], found, root):
            examples = examples.settled(rows, "ignored", REASON)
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
