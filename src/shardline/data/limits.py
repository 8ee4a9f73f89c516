"""Sizes past which input is refused, before it can exhaust memory or disk."""

PIXELS = 250_000_000
"""Above the 200 megapixels of the largest phone cameras."""
FILE_BYTES = 1 << 30
CLASSES = 50_000
"""Above ImageNet-21k."""
ARCHIVE_RATIO = 200
"""How many times its own size an archive may expand to, once past FILE_BYTES."""
ARCHIVE_MEMBERS = 20_000_000


def too_big(size: int) -> str:
    return f"{size:,} bytes is over the limit of {FILE_BYTES:,}"
