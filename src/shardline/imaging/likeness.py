"""Detects near-duplicate images. A perceptual hash proposes pairs, and the pixels confirm them."""

import collections
import itertools
from collections.abc import Sequence

import cv2
import numpy as np
import numpy.typing as npt
import simplejpeg

from shardline.imaging.colour import Pixels
from shardline.table.columnar import Rows

NO_HASH = 0
SMALLEST_HASHED = 32
"""Images with a shorter side than this get no hash, since different ones too often collide."""

MAX_DISTANCE = 4
"""The largest Hamming distance, out of 64 bits, at which two hashes match."""

# Hashes that differ in at most four bits agree on at least two of six blocks.
_BLOCKS = [sum(1 << bit for bit in range(start, 64, 6)) for start in range(MAX_DISTANCE + 2)]
MOST_COPIES = 32
"""An image with this many matches is treated as having none.

It is probably one of many that look alike, such as parts on a conveyor, and not a copy. The limit
also bounds the search time on any data.
"""
_MOST_PICTURES = 4
"""The limit on matches in `find_copies`, where hashes alone decide. Known copies count as one."""

Grey = npt.NDArray[np.float32]

_SIDE = 56
"""The longer side, in pixels, to which an image is scaled when it is searched for a crop."""
_STEP, _STEPS = 0.965, 21
"""The ratio between the crop sizes that are tried, and their number: down to half of each side."""
_MARGIN = 2
_PROMISING = 0.6
_LEAST_CORRELATION = 0.88
"""The correlation at which an image counts as a crop of another.

Crops of flower and clothing photos reach 0.9, and different garments on the same floor 0.84.
"""
_OUTLINE_SIDE, _SAME_OUTLINE = 32, 0.95
"""The side of an `detail_vector` in pixels, and the cosine similarity at which two outlines match.

Copies at JPEG quality 30, or at a third of the original size, reach 0.98.
"""


def perceptual_hash(pixels: Pixels) -> int:
    """Returns a 64-bit DCT hash, as a signed integer to fit Parquet.

    Each bit says whether one low-frequency coefficient is above the median of all 64.
    """
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.ndim == 3 else pixels
    if min(grey.shape) > 64:
        # OpenCV averages far faster by halves, so first sample a multiple of 32.
        grey = cv2.resize(cv2.resize(grey, (128, 128)), (64, 64), interpolation=cv2.INTER_AREA)
    small = cv2.resize(grey, (32, 32), interpolation=cv2.INTER_AREA)
    low = cv2.dct(small.astype(np.float32))[:8, :8].ravel()
    return int.from_bytes(np.packbits(low > np.sort(low)[31]).tobytes(), signed=True)


def close_pairs(
    queries: npt.ArrayLike, references: npt.ArrayLike, distance: int = MAX_DISTANCE
) -> tuple[Rows, Rows]:
    """Returns the query indices and reference indices of the hashes within `distance` bits.

    With a `distance` above `MAX_DISTANCE`, some pairs are missed.
    """
    asked, known = (np.array(hashes, np.int64).view(np.uint64) for hashes in (queries, references))
    is_open, codes = asked != NO_HASH, np.empty(0, np.int64)
    for first, second in itertools.combinations(_BLOCKS, 2):
        if not is_open.any() or not len(known):
            break
        mask = np.uint64(first | second)
        order = np.argsort(known & mask, stable=True)
        keys = known[order] & mask
        start, end = (np.searchsorted(keys, asked & mask, side) for side in ("left", "right"))
        found, active = [codes], np.flatnonzero(is_open)
        for step in range(MOST_COPIES):
            active = active[start[active] + step < end[active]]
            if not active.size:
                break
            candidates = order[start[active] + step]
            close = np.bitwise_count(asked[active] ^ known[candidates]) <= distance
            found.append(active[close] * len(known) + candidates[close])
        codes = np.unique(np.concatenate(found))
        is_open &= np.bincount(codes // len(known), minlength=len(asked)) < MOST_COPIES
        codes = codes[is_open[codes // len(known)]]
    return np.divmod(codes, max(1, len(known)))


def find_copies(
    queries: npt.ArrayLike, references: npt.ArrayLike, pictures: Sequence[str] = ()
) -> dict[int, int]:
    """Maps the index of each query hash that is a near-duplicate to the index of a reference.

    `pictures` has a name for each reference, which is equal for references known to be copies.
    """
    matches = collections.defaultdict(list)
    for query, reference in zip(
        *(side.tolist() for side in close_pairs(queries, references)), strict=True
    ):
        matches[query].append(reference)
    return {
        query: found[-1]
        for query, found in matches.items()
        if len({pictures[at] if pictures else at for at in found}) <= _MOST_PICTURES
    }


def grey(encoded: bytes) -> Grey:
    """Decodes a stored image to a grey thumbnail, small enough to keep thousands in memory."""
    if encoded.startswith(b"\xff"):
        decoded = simplejpeg.decode_jpeg(encoded, "GRAY", min_width=2 * _SIDE, strict=False)[..., 0]
    else:
        decoded = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_GRAYSCALE)
    pixels = np.asarray(decoded, np.float32)
    return _scaled(pixels, min(1.0, 2 * _SIDE / max(pixels.shape)))


def detail_vector(encoded: bytes) -> Grey:
    """Returns the fine detail of a stored image as a unit vector, for comparing with `is_same`."""
    small = cv2.resize(grey(encoded), (_OUTLINE_SIDE, _OUTLINE_SIDE), interpolation=cv2.INTER_AREA)
    detail = _detail(np.asarray(small, np.float32)).ravel()
    detail -= detail.mean()
    return np.asarray(detail / max(1.0, float(np.linalg.norm(detail))), np.float32)


def is_same(first: Grey, second: Grey) -> bool:
    """Returns whether two outlines differ only by re-encoding, resizing or exposure."""
    return float(first @ second) >= _SAME_OUTLINE


def is_copy(first: Grey, second: Grey) -> bool:
    """Returns whether either grey image is a copy or a crop of the other, mirrored or not."""
    orders = ((first, second), (second, first))
    return any(correlation(part, whole) >= _LEAST_CORRELATION for part, whole in orders)


def correlation(part: Grey, whole: Grey) -> float:
    """Returns the highest correlation of `part` with a region of `whole`, on fine detail.

    It searches over scales, positions and mirroring.
    """
    searched = _detail(_scaled(whole, _SIDE / max(whole.shape)))
    largest = float(np.divide(searched.shape, part.shape).min())

    def at(step: int, direction: int) -> float:
        inner = _detail(_scaled(part, largest * _STEP**step))[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
        if min(inner.shape) < _SIDE // 4 or inner.std() < 1:  # Too small or flat to compare.
            return 0.0
        return float(cv2.matchTemplate(searched, inner[:, ::direction], cv2.TM_CCOEFF_NORMED).max())

    rough = sorted((at(step, way), step, way) for step in range(1, _STEPS, 3) for way in (1, -1))
    near = (
        at(step + off, way) for found, step, way in rough if found > _PROMISING for off in (-1, 1)
    )
    return max([rough[-1][0], *near])


def _scaled(pixels: Grey, scale: float) -> Grey:
    height, width = (max(1, round(side * scale)) for side in pixels.shape)
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA), np.float32)


def _detail(pixels: Grey) -> Grey:
    """Removes the broad shapes, which any two shirts on a table share, with a band-pass filter."""
    fine, coarse = (cv2.GaussianBlur(pixels, (0, 0), sigma) for sigma in (0.8, 2.0))
    return np.asarray(fine - coarse, np.float32)
