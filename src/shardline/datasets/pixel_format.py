"""Finds, from a few files, how many bits a source uses and whether it has a fourth band."""

import contextlib
import dataclasses
import io
from collections.abc import Iterator

from PIL import Image

from shardline import machine
from shardline.datasets.listing import Listing
from shardline.imaging import budget, decoding, samples
from shardline.records.datasets import FULL_DEPTH, PixelFormat, Preprocessing
from shardline.settings import Data
from shardline.sources.columnar import Rows
from shardline.sources.example import Example

_SAMPLE = 24
_NEVER_DEEP = r"\.(jpe?g|jfif|webp|gif|bmp|hei[cf]|avif)$"


def with_it_known(listing: Listing, root: str, settings: Data) -> Listing:
    """Looks once for a source. Building a dataset raises the depth if some image needs that."""
    if listing.pixel_format:
        return listing
    examples, rows = listing.examples, listing.images.rows  # In order of id, which is random.
    sample = examples.take(rows[~examples.matching(_NEVER_DEEP)[rows]][:_SAMPLE])

    def look(file: Example) -> PixelFormat:
        with contextlib.suppress(Exception):  # Damage is reported when it is decoded for good.
            return _of_file(file.read(listing.base, root), settings)
        return PixelFormat()

    seen = list(machine.in_threads(look, sample, 4))
    found = PixelFormat(
        bit_depth=max((file.bit_depth or 0 for file in seen), default=0) or None,
        has_fourth_band=any(file.has_fourth_band for file in seen),
    )
    return dataclasses.replace(listing, pixel_format=found)


def _of_file(data: bytes, settings: Data) -> PixelFormat:
    with Image.open(io.BytesIO(data), formats=("PNG", "TIFF", "PPM", "JPEG2000")) as image:
        found = PixelFormat(has_fourth_band=samples.has_fourth_band(image))
        if not samples.is_deep(image, data):
            return found
    measuring = Preprocessing.from_settings(Data(image_size=8, bit_depth=8))
    bits = decoding.prepare(data, measuring, budget.in_bytes(settings.decode_memory_mb)).bits
    return found.replace(bit_depth=samples.depth_for(bits))


def notes(files: PixelFormat | None, settings: Data, bits: Rows | None = None) -> Iterator[str]:
    """On how they are read. `bits` are those in use in each image, where that is known."""
    files, is_automatic = files or PixelFormat(), settings.bit_depth == "auto"
    if is_automatic and files.bit_depth not in (None, FULL_DEPTH):
        yield (
            f"The 16-bit files use {files.bit_depth} bits, and are scaled by that; "
            "data.bit_depth chooses."
        )
    if files.has_fourth_band:
        yield "The files have a fourth band that is not declared as transparency. It is left out."
    if bits is None or not bits.any():
        return
    if clipped := (
        bits > (Preprocessing.from_settings(settings, files).bit_depth or FULL_DEPTH)
    ).sum():
        yield f"{clipped:,} images have values above data.bit_depth, which became white."
    if is_automatic and not files.bit_depth and (depth := samples.depth_for(bits.max())) < 14:
        yield (
            f"{(bits > 0).sum():,} 16-bit files use at most {depth} bits, and are stored dark. "
            f"data.bit_depth={depth} scales them by that."
        )
