"""A checksum that a file carries within itself, so that any changed byte is noticed."""

import re
import zlib

BLANK = "crc32:00000000"
"""Stands near a file's end until `seal` fills it in."""

_SEAL = re.compile(rb"crc32:([0-9a-f]{8})")
_TAIL = 1 << 20


def seal(data: memoryview) -> None:
    """Replaces the last `BLANK` with the checksum of all the other bytes."""
    start, end = _last_seal(data)
    data[start:end] = _checksum(data, start, end)


def is_intact(data: bytes) -> bool:
    """Whether the bytes hold a seal, and are as they were when it was made."""
    view = memoryview(data)
    start, end = _last_seal(view)
    return start < end and view[start:end] == _checksum(view, start, end)


def _last_seal(data: memoryview) -> tuple[int, int]:
    spans = [match.span(1) for match in _SEAL.finditer(data, max(0, len(data) - _TAIL))]
    return spans[-1] if spans else (0, 0)


def _checksum(data: memoryview, start: int, end: int) -> bytes:
    return b"%08x" % zlib.crc32(data[end:], zlib.crc32(data[:start]))
