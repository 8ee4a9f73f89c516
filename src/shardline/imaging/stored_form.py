"""The rules by which a decoded image is stored. `decoding` and `in_graph` both follow them."""

JPEG_QUALITY = 90
ALWAYS_PNG_UP_TO = 64
"""At this short side JPEG's blocks are a visible part of the picture, and PNG costs little."""
JPEG_MAX_SIDE = 65_500
METADATA_BYTES = 4096
"""A small JPEG is not encoded again, unless it is larger than its pixels by this much."""
AREA_ABOVE = 2
"""Shrinking by more than this ratio averages areas; by less, it blurs and then samples."""


def blur_weight(ratio: float) -> float:
    """Of each neighbour. Three taps widen bilinear sampling to an antialiased triangle filter."""
    return (ratio**2 - 1) / 12
