"""Whether two images show one picture: as a whole, or as a crop or a mirror image does."""

import cv2
import numpy as np
import numpy.typing as npt

Grey = npt.NDArray[np.float32]

_SIDE = 56
"""The longer side of the larger picture, while it is searched."""
_STEP, _STEPS = 0.965, 21
"""The sizes that are tried, down to a crop of half of each side."""
_MARGIN = 2
_PROMISING = 0.6
_LEAST_CORRELATION = 0.88
"""Crops of flower and clothing photos reach 0.9, and other garments on the same floor 0.84."""
_OUTLINE_SIDE, _SAME_OUTLINE = 32, 0.95
"""Photos at JPEG quality 30, or at a third of their size, reach 0.98."""


def grey(encoded: bytes) -> Grey:
    """A stored image, small enough to hold thousands."""
    decoded = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_GRAYSCALE)
    pixels = np.asarray(decoded, np.float32)
    return _scaled(pixels, min(1.0, 2 * _SIDE / max(pixels.shape)))


def outline(encoded: bytes) -> Grey:
    """The detail of a stored image, as a vector of length 1."""
    small = cv2.resize(grey(encoded), (_OUTLINE_SIDE, _OUTLINE_SIDE), interpolation=cv2.INTER_AREA)
    detail = _detail(np.asarray(small, np.float32)).ravel()
    detail -= detail.mean()
    return np.asarray(detail / max(1.0, float(np.linalg.norm(detail))), np.float32)


def is_same(first: Grey, second: Grey) -> bool:
    """Whether two outlines differ only as re-encoding, resizing or another exposure makes them."""
    return float(first @ second) >= _SAME_OUTLINE


def is_copy(first: Grey, second: Grey) -> bool:
    """Whether either lies within the other, mirrored or not."""
    orders = ((first, second), (second, first))
    return any(correlation(part, whole) >= _LEAST_CORRELATION for part, whole in orders)


def correlation(part: Grey, whole: Grey) -> float:
    """Of their detail, at the size and place where it is highest."""
    searched = _detail(_scaled(whole, _SIDE / max(whole.shape)))
    largest = float(np.divide(searched.shape, part.shape).min())

    def at(step: int, direction: int) -> float:
        inner = _detail(_scaled(part, largest * _STEP**step))[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
        if min(inner.shape) < _SIDE // 4 or inner.std() < 1:  # Too little to tell by.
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
    """Without the broad shapes, which any two shirts on a table share."""
    fine, coarse = (cv2.GaussianBlur(pixels, (0, 0), sigma) for sigma in (0.8, 2.0))
    return np.asarray(fine - coarse, np.float32)
