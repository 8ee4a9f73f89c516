"""Size limits that refuse input before it can exhaust memory or disk."""

PIXELS = 250_000_000
"""The most pixels in an image. The largest phone cameras have 200 megapixels."""
FILE_BYTES = 1 << 30
CLASSES = 50_000
"""The most classes in a dataset. ImageNet-21k fits."""
STORED_SIDE = 1_000_000
"""The longest side of a stored image. libpng, which OpenCV and TensorFlow use, refuses more."""
DECODE_BYTES = 1 << 30
"""The default memory budget for the images that one process decodes at a time."""
ARCHIVE_RATIO = 200
"""How many times its own size an archive may expand to, once past FILE_BYTES."""
ARCHIVE_MEMBERS = 20_000_000


def too_big(size: int) -> str:
    """Returns the reason to report for a file whose size is over `FILE_BYTES`."""
    return f"{size:,} bytes is over the limit of {FILE_BYTES:,}"
