"""Takes from a JPEG file all that is not the picture, without decoding it."""

import re

_START, _END = b"\xff\xd8", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
"""One that starts a segment or ends the image. The others occur within the compressed data."""
_SCAN, _JFIF, _ADOBE, _COMMENT = 0xDA, 0xE0, 0xEE, 0xFE
_APPLICATIONS = range(0xE0, 0xF0)
_HEADER_BYTES = 12
"""Of JFIF's segment up to its thumbnail, and of Adobe's."""


def stripped(data: bytes) -> bytes:
    """Without EXIF, XMP, profiles, comments, thumbnails and whatever follows the image.

    It decodes to the same pixels. Any other kind of file comes back as it is.
    """
    if not data.startswith(_START):
        return data
    kept, marker = [_START], _MARKER.search(data)
    while marker and marker[0] != _END:
        kind, start = marker[0][1], marker.start()
        end = marker.end() + int.from_bytes(data[start + 2 : start + 4])
        marker = _MARKER.search(data, end)
        if kind == _SCAN:
            kept.append(data[start : marker.start() if marker else None])
        elif kind in _APPLICATIONS:
            kept.append(_colour_space(kind, data[start + 4 : end]))
        elif kind != _COMMENT:
            kept.append(data[start:end])
    return b"".join([*kept, _END])


def _colour_space(kind: int, content: bytes) -> bytes:
    """What a decoder needs of an application's segment: two kinds tell YCbCr from RGB."""
    if kind == _JFIF and content.startswith(b"JFIF\0") and len(content) >= _HEADER_BYTES + 2:
        content = content[:_HEADER_BYTES] + b"\0\0"  # A thumbnail of no width and no height.
    elif kind == _ADOBE and content.startswith(b"Adobe"):
        content = content[:_HEADER_BYTES]
    else:
        return b""
    return bytes([0xFF, kind]) + (len(content) + 2).to_bytes(2) + content
