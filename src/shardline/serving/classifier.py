"""A model that answers for images of any kind. Every way of predicting goes through it."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import numpy.typing as npt
from PIL import Image

from shardline import storage
from shardline.base import limits, machine
from shardline.base.errors import InputError
from shardline.imaging import decoding
from shardline.imaging.decoding import UnreadableImage
from shardline.records.answers import Prediction
from shardline.registry import champion
from shardline.registry.features import Vectors
from shardline.registry.models import Model
from shardline.serving import runtimes
from shardline.serving.runtimes import Output, Runtime, batch_size
from shardline.table import filenames

Result = TypeVar("Result")


ImageLike = str | os.PathLike[str] | bytes | bytearray | Image.Image | npt.NDArray[Any]

_KEPT_BY_PNG = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


class Classifier:
    """A trained model, loaded. Threads may share it.

    Images are paths or bucket URIs of files or folders, the bytes of files, Pillow images, or uint8
    arrays of height × width × RGB.
    """

    def __init__(self, runtime: Runtime, stored: Model | None = None) -> None:
        self.runtime, self._stored = runtime, stored
        self._budget_bytes = decoding.budget_in_bytes(runtime.description.decode_memory_mb)

    @classmethod
    def load(cls, root_or_export: str | os.PathLike[str], model: str | None = None) -> Self:
        """A root's champion, or its model with this id; or what `shardline export` wrote."""
        path = storage.absolute(root_or_export)
        if model is None and (exported := runtimes.for_export(path)):
            return cls(exported)
        return cls.from_model(champion.or_named(path, model))

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """For a stored model."""
        return cls(runtimes.for_model(model), model)

    @property
    def id(self) -> str:
        """The model's, as `shardline status` lists it."""
        return self.runtime.description.model

    @property
    def classes(self) -> list[str]:
        """All the labels that it knows."""
        return self.runtime.description.classes

    def __repr__(self) -> str:
        return f"<Classifier {self.id} of {len(self.classes):,} classes>"

    def predict(self, images: ImageLike | Iterable[ImageLike], top_k: int = 1) -> list[Prediction]:
        """An answer for each image, in order. A bad one gets an `error`, and stops no other."""
        if top_k < 1:
            raise InputError(f"top_k must be 1 or more; got {top_k}.")
        return list(self._predictions(each_image(images), top_k, machine.cores()))

    def for_files(
        self, files: list[str], top_k: int = 1, stop_at_outage: bool = False
    ) -> Iterator[Prediction]:
        """`predict` for paths that have been listed already, a few at a time."""
        return self._predictions(files, top_k, threads_for(files), stop_at_outage)

    def _predictions(
        self, images: Iterable[ImageLike], top_k: int, threads: int, stop_at_outage: bool = False
    ) -> Iterator[Prediction]:
        outputs = self.each(self.runtime.answer, images, threads, stop_at_outage)
        return (self.prediction(source, output, top_k) for source, output in outputs)

    def embed(self, images: ImageLike | Iterable[ImageLike]) -> Vectors:
        """A row of features for each image. A bad one raises InputError."""
        rows = []
        for source, row in self.each(self._with_features.features, each_image(images)):
            if isinstance(row, str):
                raise InputError(f"{source}: {row}")
            rows.append(row)
        return np.stack(rows) if rows else np.empty((0, 0), np.float32)

    @cached_property
    def _with_features(self) -> Runtime:
        lacks_them = self._stored and not self._stored.card.features
        return runtimes.with_features(self._stored) if self._stored and lacks_them else self.runtime

    def prediction(self, source: str, output: Output | str, top_k: int = 1) -> Prediction:
        """From what `one` gave."""
        if isinstance(output, str):
            return Prediction(source=source, error=output)
        answer = self.runtime.task.prediction(source, output.probabilities, self.classes, top_k)
        return answer.replace(needs_review=bool(output.review), reason=output.review or None)

    def one(self, function: Callable[[bytes], Result], image: ImageLike) -> Result | str:
        """What a function makes of the image as a shard would hold it; or why it is unreadable."""
        if isinstance(data := bytes_or_problem(image), str):
            return data
        try:
            stored = decoding.prepare(
                data, self.runtime.description.preprocessing, self._budget_bytes
            )
        except decoding.UnreadableImage as error:
            return str(error)
        return function(stored.encoded)

    def each(
        self,
        function: Callable[[bytes], Result],
        images: Iterable[ImageLike],
        threads: int = 0,
        stop_at_outage: bool = True,
    ) -> Iterator[tuple[str, Result | str]]:
        """`one` for many images, in order, each with its name.

        A bucket that cannot be reached says nothing about a file, so by default that raises.
        """

        def on_one(numbered: tuple[int, ImageLike]) -> tuple[str, Result | str]:
            number, image = numbered
            name = name_of(image, number)
            try:
                return name, self.one(function, image)
            except ConnectionError as error:
                if stop_at_outage:
                    raise
                return name, str(error.strerror)

        chunk = 1 if threads > machine.cores() else batch_size(self.runtime.description.framing)
        return machine.in_chunks(on_one, enumerate(images), threads or machine.cores(), chunk)


def each_image(images: ImageLike | Iterable[ImageLike]) -> Iterator[ImageLike]:
    """One image or many. A folder stands for the images below it, and a 4-D array for its rows."""
    is_one = isinstance(images, str | os.PathLike | bytes | bytearray | Image.Image)
    many: Any = [images] if is_one or getattr(images, "ndim", 4) in (2, 3) else images
    for image in many:
        yield from (
            image_files(os.fspath(image)) if isinstance(image, str | os.PathLike) else [image]
        )


def image_files(path: str) -> Iterator[str]:
    """Named as the user named them. A file that was named and is missing gets its own error."""
    return (name for name, _ in versioned_image_files(path))


def versioned_image_files(path: str) -> Iterator[tuple[str, str]]:
    """`image_files`, each with a text that changes when the file does."""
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
