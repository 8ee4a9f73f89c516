"""Opens an image file in the same way, whatever the program around us has set Pillow to."""

import contextlib
import io
import struct

import pillow_heif
from PIL import Image, ImageFile, UnidentifiedImageError

# A fixed list keeps out formats such as EPS, which Pillow would hand to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM", "ICO")
_SIGNATURE_BYTES = 16


class _WholeHeif(pillow_heif.HeifImageFile):  # type: ignore[misc]
    def draft(self, mode: str | None, size: tuple[int, int] | None) -> None:
        """The plugin's own would decode an embedded thumbnail in place of the image."""


def open_image(data: bytes) -> ImageFile.ImageFile:
    """`Image.open`, which needs no HEIF plugin registered and leaves the size to the caller."""
    Image.preinit()
    for format in _FORMATS:
        with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):  # As Pillow.
            if image := _open_as(format, data):
                return image
    raise UnidentifiedImageError


def _open_as(format: str, data: bytes) -> ImageFile.ImageFile | None:
    start = data[:_SIGNATURE_BYTES]
    if format == "HEIF":
        is_heif = pillow_heif.get_file_mimetype(start).startswith("image/hei")
        return _WholeHeif(io.BytesIO(data)) if is_heif else None
    if format not in Image.OPEN:
        Image.init()
    factory, accepts = Image.OPEN[format]
    verdict = not accepts or accepts(start)  # A text says that Pillow was built without the codec.
    return factory(io.BytesIO(data), "") if verdict and not isinstance(verdict, str) else None
