"""Images as callers have them: paths, bytes, Pillow images and arrays."""

import io
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from shardline import limits, machine, storage
from shardline.errors import InputError
from shardline.imaging.decoding import UnreadableImage
from shardline.sources import filenames

ImageLike = str | os.PathLike[str] | bytes | bytearray | Image.Image | npt.NDArray[Any]

_KEPT_BY_PNG = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def each(images: ImageLike | Iterable[ImageLike]) -> Iterator[ImageLike]:
    """One image or many. A folder stands for the images below it, and a 4-D array for its rows."""
    is_one = isinstance(images, str | os.PathLike | bytes | bytearray | Image.Image)
    many: Any = [images] if is_one or getattr(images, "ndim", 4) in (2, 3) else images
    for image in many:
        yield from files(os.fspath(image)) if isinstance(image, str | os.PathLike) else [image]


def files(path: str) -> Iterator[str]:
    """Named as the user named them. A file that was named and is missing gets its own error."""
    return (name for name, _ in listed(path))


def listed(path: str) -> Iterator[tuple[str, str]]:
    """`files`, each with a text that changes when the file does."""
    whole, count = storage.absolute(path), 0
    if not storage.is_folder(whole):
        yield path, file.version if (file := storage.stat(whole)) else ""
        return
    for file in storage.walk(whole):
        if _may_be_image(whole, file):
            count += 1
            yield storage.join(path, file.name), file.version
    if not count:
        raise InputError(f"There are no images in {path}.")


def _may_be_image(folder: str, file: storage.FileInfo) -> bool:
    if filenames.is_hidden(file.name):
        return False
    if (named := filenames.named_as_image(file.name)) is not None:
        return named
    return not file.problem and filenames.starts_as_image(
        storage.read(storage.join(folder, file.name), 0, filenames.SIGNATURE_BYTES)
    )


def name_of(image: ImageLike, number: int) -> str:
    """A path as it was given, or else the image's place among those given."""
    return filenames.printable(image) if isinstance(image, str) else f"#{number}"


def bytes_or_problem(image: ImageLike) -> bytes | str:
    """The image as a file; or why it cannot be had."""
    try:
        return _as_file(image)
    except ConnectionError:  # An outage says nothing about the file.
        raise
    except (OSError, UnreadableImage) as error:
        return getattr(error, "strerror", None) or str(error)


def _as_file(image: ImageLike) -> bytes:
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    if isinstance(image, str | os.PathLike):
        data = storage.read(storage.absolute(image), 0, limits.FILE_BYTES + 1)
        if len(data) > limits.FILE_BYTES:
            raise UnreadableImage(f"over the limit of {limits.FILE_BYTES:,} bytes")
        return data
    picture = image if isinstance(image, Image.Image) else _from_array(np.asarray(image))
    kept = {key: picture.info[key] for key in ("exif", "icc_profile") if picture.info.get(key)}
    is_png = picture.mode in _KEPT_BY_PNG
    try:
        picture.save(file := io.BytesIO(), "PNG" if is_png else "TIFF", compress_level=1, **kept)
    except (ValueError, SystemError) as error:
        raise UnreadableImage(f"cannot be read: {error}") from error
    return file.getvalue()


def _from_array(pixels: npt.NDArray[Any]) -> Image.Image:
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    is_grey = pixels.ndim == 2 and pixels.dtype in (np.uint8, np.uint16)
    if not pixels.size or not (
        is_grey or (pixels.shape[2:] in ((3,), (4,)) and pixels.dtype == np.uint8)
    ):
        raise UnreadableImage(
            "expected a path, bytes, a Pillow image, or uint8 pixels of height × width × 1, 3 or "
            f"4; got {pixels.dtype} of shape {pixels.shape}"
        )
    return Image.fromarray(pixels)


def threads_for(paths: Iterable[str]) -> int:
    """A bucket takes more waiting than work."""
    return machine.REMOTE_THREADS if any(map(storage.is_remote, paths)) else machine.cores()
