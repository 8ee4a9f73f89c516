"""Small PNG files that hold nothing but 8-bit pixels, and so can be stored as they are.

Pillow would spend ten times as long on one.
"""

import struct
import zlib

import cv2
import numpy as np

from shardline.imaging.colour import Pixels
from shardline.records.datasets import Preprocessing

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_HEADER = struct.Struct(">16xII5s4xI4s")
"""Up to the content of the second chunk."""
_GREY, _COLOUR = b"\x08\0\0\0\0", b"\x08\x02\0\0\0"
_CHECKSUM_BYTES = 4
_DEFLATE_OVERHEAD_BYTES = 256
_LONGEST_SIDE = 256


def pixels(data: bytes, preprocessing: Preprocessing) -> Pixels | None:
    """None for any other file, for a damaged one, and for one that must be shrunk."""
    if not data.startswith(_START) or not data.endswith(_END) or len(data) < _HEADER.size:
        return None
    width, height, kind, length, chunk = _HEADER.unpack_from(data)
    is_only_chunk = len(data) == _HEADER.size + length + _CHECKSUM_BYTES + len(_END)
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
    """OpenCV forgives faults at the end of the stream that another decoder may not."""
    if len(stream) > size + _DEFLATE_OVERHEAD_BYTES:
        return False
    inflater = zlib.decompressobj()
    try:
        rows = inflater.decompress(stream, size + 1)
    except zlib.error:
        return False
    return len(rows) == size and inflater.eof and not inflater.unused_data
