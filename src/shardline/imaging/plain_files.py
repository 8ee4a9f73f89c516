"""Fast paths for small PNG and JPEG files, which can be stored without re-encoding."""

import re
import struct
import zlib

import cv2
import numpy as np

from shardline.imaging.colour import Pixels
from shardline.records.datasets import Preprocessing

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_HEADER = struct.Struct(">16xII5s4xI4s")
"""The layout of a PNG file up to the content of its second chunk."""
_GREY, _COLOUR = b"\x08\0\0\0\0", b"\x08\x02\0\0\0"
_CHECKSUM_BYTES = 4
_DEFLATE_OVERHEAD_BYTES = 256
_LONGEST_SIDE = 256

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
"""Matches a marker that starts a segment or ends the image, but none inside compressed data."""
_SCAN, _JFIF, _ADOBE, _COMMENT = 0xDA, 0xE0, 0xEE, 0xFE
_APPLICATIONS = range(0xE0, 0xF0)
_HEADER_BYTES = 12
"""The length of a JFIF segment up to its thumbnail, and also of an Adobe segment."""


def png_pixels(data: bytes, preprocessing: Preprocessing) -> Pixels | None:
    """Returns the pixels of a small 8-bit grey or RGB PNG that can be stored as it is.

    Returns None for any other file, including one that is damaged, has metadata or must be shrunk.
    """
    if not data.startswith(_PNG_START) or not data.endswith(_PNG_END) or len(data) < _HEADER.size:
        return None
    width, height, kind, length, chunk = _HEADER.unpack_from(data)
    is_only_chunk = len(data) == _HEADER.size + length + _CHECKSUM_BYTES + len(_PNG_END)
    if chunk != b"IDAT" or not is_only_chunk or kind not in (_GREY, _COLOUR):
        return None
    size = (width, height)
    if 0 in size or max(size) > _LONGEST_SIDE or preprocessing.stored_size(*size) != size:
        return None
    rows_bytes = height * (1 + width * (1 if kind == _GREY else 3))
    stream = data[_HEADER.size : _HEADER.size + length]
    if not _holds_exactly(stream, rows_bytes):
        return None
    flag = cv2.IMREAD_GRAYSCALE if kind == _GREY else cv2.IMREAD_COLOR_RGB
    decoded = cv2.imdecode(np.frombuffer(data, np.uint8), flag)
    return None if decoded is None else np.asarray(decoded)


def _holds_exactly(stream: bytes, size: int) -> bool:
    """Returns whether a zlib stream is intact and inflates to exactly `size` bytes.

    OpenCV tolerates faults at the end of the stream that another decoder may not.
    """
    if len(stream) > size + _DEFLATE_OVERHEAD_BYTES:
        return False
    inflater = zlib.decompressobj()
    try:
        rows = inflater.decompress(stream, size + 1)
    except zlib.error:
        return False
    return len(rows) == size and inflater.eof and not inflater.unused_data


def without_metadata(data: bytes, keeps_profile: bool = False) -> bytes:
    """Returns a JPEG without EXIF, XMP, profiles, comments, thumbnails or trailing data.

    The result decodes to the same pixels. Any other kind of file is returned unchanged.
    With `keeps_profile`, the colour profile stays.
    """
    if not data.startswith(_JPEG_START):
        return data
    kept, marker = [_JPEG_START], _MARKER.search(data)
    while marker and marker[0] != _JPEG_END:
        kind, start = marker[0][1], marker.start()
        end = marker.end() + int.from_bytes(data[start + 2 : start + 4])
        marker = _MARKER.search(data, end)
        if kind == _SCAN:
            kept.append(data[start : marker.start() if marker else None])
        elif keeps_profile and data.startswith(b"ICC_PROFILE\0", start + 4):
            kept.append(data[start:end])
        elif kind in _APPLICATIONS:
            kept.append(_colour_space(kind, data[start + 4 : end]))
        elif kind != _COMMENT:
            kept.append(data[start:end])
    return b"".join([*kept, _JPEG_END])


def _colour_space(kind: int, content: bytes) -> bytes:
    """Returns the part of an APPn segment that a decoder needs, or no bytes.

    Only the JFIF and Adobe segments matter: they tell YCbCr from RGB.
    """
    if kind == _JFIF and content.startswith(b"JFIF\0") and len(content) >= _HEADER_BYTES + 2:
        content = content[:_HEADER_BYTES] + b"\0\0"  # A thumbnail of no width and no height.
    elif kind == _ADOBE and content.startswith(b"Adobe"):
        content = content[:_HEADER_BYTES]
    else:
        return b""
    return bytes([0xFF, kind]) + (len(content) + 2).to_bytes(2) + content
