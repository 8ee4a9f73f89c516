"""Removes the metadata, such as EXIF and GPS positions, from images that a root keeps whole."""

import contextlib
import struct
import zlib

from PIL import ExifTags, Image

from shardline.imaging import decoding, plain_files
from shardline.records.datasets import Preprocessing
from shardline.table.examples import with_id

_LARGEST_SHORT_SIDE = 2048
_PNG_SIGNATURE_BYTES, _PNG_CHUNK_OVERHEAD = 8, 12
_PNG_PIXEL_CHUNKS = (
    b"IHDR",
    b"PLTE",
    b"tRNS",
    b"iCCP",
    b"sRGB",
    b"gAMA",
    b"sBIT",
    b"IDAT",
    b"IEND",
)
_EXIF_PREFIX = b"Exif\0\0"


def private_copy(data: bytes, id: str, preprocessing: Preprocessing) -> bytes:
    """Returns an image file without its metadata, whose `content_id` is still `id`.

    A JPEG or PNG file keeps its pixels, colour profile and orientation. Any other format is
    converted as it would be for a shard, but shrunk only if it is very large. Raises
    UnreadableImage if that fails.
    """
    format, exif = None, b""
    with contextlib.suppress(OSError), decoding.open_image(data) as image:  # Else `prepare` raises.
        format, exif = image.format, _orientation_alone(image)
    if format in ("JPEG", "MPO"):
        bare = plain_files.without_metadata(data, keeps_profile=True)
        segment = exif and b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif
        return with_id(bare[:2] + segment + bare[2:], id)
    if format == "PNG":
        return with_id(_bare_png(data, exif.removeprefix(_EXIF_PREFIX)), id)
    side = max(_LARGEST_SHORT_SIDE, preprocessing.short_side)
    return with_id(decoding.prepare(data, preprocessing.replace(short_side=side)).encoded, id)


def _orientation_alone(image: Image.Image) -> bytes:
    """Returns an EXIF block with only the image's orientation; empty if the image is upright."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation = decoding.orientation(image)
    return b"" if orientation == 1 else exif.tobytes()


def _bare_png(data: bytes, exif: bytes) -> bytes:
    kept, start = [data[:_PNG_SIGNATURE_BYTES]], _PNG_SIGNATURE_BYTES
    while start + _PNG_CHUNK_OVERHEAD <= len(data):
        size, kind = struct.unpack_from(">I4s", data, start)
        end = start + size + _PNG_CHUNK_OVERHEAD
        if kind in _PNG_PIXEL_CHUNKS:
            kept.append(data[start:end])
        start = len(data) if kind == b"IEND" else end
    if exif:
        chunk = b"eXIf" + exif
        kept.insert(2, len(exif).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4))
    return b"".join(kept)
