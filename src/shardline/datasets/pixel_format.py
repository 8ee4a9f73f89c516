"""Finds, from a few files, how many bits a source uses and whether it has a fourth band."""

import contextlib
import io
from collections.abc import Iterator

from shardline import machine
from shardline.datasets.images import Images
from shardline.imaging import budget
from shardline.records.datasets import FULL_DEPTH, PixelFormat, Preprocessing
from shardline.settings import Data
from shardline.sources.example import Example
from shardline.sources.examples import Examples

_SAMPLE = 24
_NEVER_DEEP = r"\.(jpe?g|jfif|webp|gif|bmp|hei[cf]|avif)$"


def of_source(
    examples: Examples, images: Images, base: str, root: str, settings: Data, earlier: PixelFormat
) -> PixelFormat:
    """What was found `earlier` stands. The shard step raises the depth if some image needs that."""
    if earlier.bit_depth:
        return earlier
    rows = images.rows[~examples.matching(_NEVER_DEEP)[images.rows]][:_SAMPLE]  # Ids are random.

    def look(file: Example) -> PixelFormat:
        with contextlib.suppress(Exception):  # Damage is the shard step's to report.
            return _of_file(file.read(base, root), settings)
        return PixelFormat()

    seen = [earlier, *machine.in_threads(look, examples.take(rows), 4)]
    return PixelFormat(
        bit_depth=max(file.bit_depth or 0 for file in seen) or None,
        has_fourth_band=any(file.has_fourth_band for file in seen),
    )


def _of_file(data: bytes, settings: Data) -> PixelFormat:
    if data.startswith(b"\xff\xd8") or (data.startswith(b"\x89PNG") and data[24] <= 8):
        return PixelFormat()  # Spares importing the decoders.
    from PIL import Image

    from shardline.imaging import decoding, samples

    with Image.open(io.BytesIO(data), formats=("PNG", "TIFF", "PPM", "JPEG2000")) as image:
        found = PixelFormat(has_fourth_band=samples.has_fourth_band(image))
        if not samples.is_deep(image, data):
            return found
    measuring = Preprocessing.of(Data(image_size=8, bit_depth=8))
    bits = decoding.prepare(data, measuring, budget.in_bytes(settings.decode_memory_mb)).bits
    return found.replace(bit_depth=samples.depth_for(bits))


def notes(files: PixelFormat, settings: Data) -> Iterator[str]:
    """On how they will be read."""
    if settings.bit_depth == "auto" and files.bit_depth not in (None, FULL_DEPTH):
        yield (
            f"The 16-bit files use {files.bit_depth} bits, and are scaled by that; "
            "data.bit_depth chooses."
        )
    if files.has_fourth_band:
        yield "The files have a fourth band that is not declared as transparency. It is left out."
