"""Sizes past which input is refused, before it can exhaust memory or disk."""

PIXELS = 250_000_000
"""Above the 200 megapixels of the largest phone cameras."""
FILE_BYTES = 1 << 30
CLASSES = 50_000
"""Above ImageNet-21k."""
STORED_SIDE = 1_000_000
"""libpng, which OpenCV and TensorFlow use, refuses a wider or taller image."""
DECODE_BYTES = 1 << 30
"""The default for the images that one process decodes at a time."""
ARCHIVE_RATIO = 200
"""How many times its own size an archive may expand to, once past FILE_BYTES."""
ARCHIVE_MEMBERS = 20_000_000


def too_big(size: int) -> str:
    """Why a file of this size is not read."""
    return f"{size:,} bytes is over the limit of {FILE_BYTES:,}"
