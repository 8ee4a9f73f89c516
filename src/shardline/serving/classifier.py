"""`Classifier`, which runs a model on images in any form. All prediction goes through it."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Self, TypeVar

import numpy as np

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError
from shardline.imaging import decoding, resizing
from shardline.inference.extractor import batch_size
from shardline.inference.runtimes import Output, Runtime
from shardline.records.answers import Prediction, Predictions
from shardline.registry import champion
from shardline.registry.features import Vectors
from shardline.registry.models import Model
from shardline.serving import heat_maps, loading, video
from shardline.serving.heat_maps import Explanation
from shardline.serving.inputs import ImageLike, bytes_or_problem, each_image, name_of, threads_for

Result = TypeVar("Result")

_NEARLY_FULL_BITS = 15
_LARGEST_PICTURE = 4096
"""The longest that the short side of an explanation's picture may be, in pixels."""


class Classifier:
    """A trained model, loaded and ready to classify images. Thread-safe.

    Images are paths or bucket URIs of files or folders; open files, or their bytes in any buffer or
    as base64; Pillow images; or arrays in RGB order, with the channels first or last, as uint8 or
    as floats from 0 to 1 or to 255.
    """

    def __init__(self, runtime: Runtime, stored: Model | None = None) -> None:
        self.runtime, self._stored = runtime, stored
        self._budget_bytes = decoding.budget_in_bytes(runtime.description.decode_memory_mb)

    @classmethod
    def load(cls, root_or_export: str | os.PathLike[str], model: str | None = None) -> Self:
        """Loads a root's champion, or its model with this id, or what `shardline export` wrote."""
        path = storage.absolute(root_or_export)
        if model is None and (exported := loading.for_export(path)):
            return cls(exported)
        return cls.from_model(champion.named_or_champion(path, model))

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Loads a model that is stored in a root."""
        return cls(loading.for_model(model), model)

    @property
    def id(self) -> str:
        """The model's id, as `shardline status` lists it."""
        return self.runtime.description.model

    @property
    def classes(self) -> list[str]:
        """The names of the model's classes, in the order of its outputs."""
        return self.runtime.description.classes

    def __repr__(self) -> str:
        return f"<Classifier {self.id} of {len(self.classes):,} classes>"

    def predict(
        self, images: ImageLike | Iterable[ImageLike], top_k: int = 1, fps: float = video.USUAL_FPS
    ) -> Predictions:
        """Returns a prediction for each image, in order, with its `top_k` likeliest classes.

        An unreadable image gets a prediction with an `error`, and does not stop the others. A video
        file gets `fps` predictions for each of its seconds.
        """
        if top_k < 1:
            raise InputError(f"top_k must be 1 or more; got {top_k}.")
        return Predictions(self._predictions(each_image(images, fps), top_k, machine.cores()))

    def for_files(
        self, files: list[str], top_k: int = 1, stop_at_outage: bool = False
    ) -> Iterator[Prediction]:
        """Yields predictions lazily, as `predict` makes them, for files that are already listed."""
        return self._predictions(files, top_k, threads_for(files), stop_at_outage)

    def _predictions(
        self, images: Iterable[ImageLike], top_k: int, threads: int, stop_at_outage: bool = False
    ) -> Iterator[Prediction]:
        outputs = self.each(self.runtime.answer, images, threads, stop_at_outage)
        return (self.prediction(source, output, top_k) for source, output in outputs)

    def embed(self, images: ImageLike | Iterable[ImageLike]) -> Vectors:
        """Returns a pooled embedding per image. Raises InputError if an image is unreadable."""
        rows = []
        for source, row in self.each(self._with_features.features, each_image(images)):
            if isinstance(row, str):
                raise InputError(f"{source}: {row}")
            rows.append(self.runtime.description.layout.pooled(row).copy())
        return np.stack(rows) if rows else np.empty((0, 0), np.float32)

    def explain(self, images: ImageLike | Iterable[ImageLike]) -> list[Explanation]:
        """Returns a heat map of each image's prediction. An unreadable image gets an `error`."""
        return list(self.explanations(each_image(images)))

    def explanations(self, images: Iterable[ImageLike]) -> Iterator[Explanation]:
        """Yields explanations lazily, as `explain` makes them, for images already listed."""

        def on_one(numbered: tuple[int, ImageLike]) -> Explanation:
            number, image = numbered
            return self.explained(name_of(image, number), image, _LARGEST_PICTURE)[1]

        return machine.in_threads(on_one, enumerate(images), machine.cores())

    def explained(
        self, source: str, image: ImageLike, most_side: int
    ) -> tuple[Output | str, Explanation]:
        """Returns one image's model output, or why it is unreadable, and its explanation.

        The short side of the explanation's picture is at most `most_side` pixels.
        """
        data = bytes_or_problem(image)
        if isinstance(data, str):
            return data, Explanation(source, error=data)
        result = self.one(partial(heat_maps.answer_and_heat, self.runtime), data)
        if isinstance(result, str):
            return result, Explanation(source, error=result)
        (output, heat), small = result, self.runtime.description.preprocessing
        try:
            shown = decoding.prepare(data, small.replace(short_side=most_side), self._budget_bytes)
        except decoding.UnreadableImage:  # Too large to be decoded whole.
            shown = decoding.prepare(data, small, self._budget_bytes)
        answer = self.prediction(source, output)
        peak = heat_maps.peak(heat, shown.original_width, shown.original_height)
        picture = heat_maps.draw_on_image(resizing.decode(shown.encoded), heat)
        return output, Explanation(source, answer.label, answer.probability, peak, heat, picture)

    @cached_property
    def _with_features(self) -> Runtime:
        lacks_them = self._stored and not self._stored.card.features
        return loading.with_features(self._stored) if self._stored and lacks_them else self.runtime

    def prediction(self, source: str, output: Output | str, top_k: int = 1) -> Prediction:
        """Converts a model output, or the reason why an image is unreadable, to a `Prediction`."""
        if isinstance(output, str):
            return Prediction(source=source, error=output)
        answer = self.runtime.task.prediction(source, output.probabilities, self.classes, top_k)
        return answer.replace(
            needs_review=bool(output.review),
            reason=output.review or None,
            anomaly_score=output.anomaly_score,
        )

    def one(self, function: Callable[[bytes], Result], image: ImageLike) -> Result | str:
        """Preprocesses an image as for a shard, and returns `function` of the encoded result.

        If the image is unreadable, it returns the reason as a string instead.
        """
        if isinstance(data := bytes_or_problem(image), str):
            return data
        model = self.runtime.description
        try:
            stored = decoding.prepare(data, model.preprocessing, self._budget_bytes)
        except decoding.UnreadableImage as error:
            return str(error)
        if model.only_eight_bits and 0 < stored.bits < _NEARLY_FULL_BITS:
            return (
                f"a 16-bit image that uses {stored.bits} bits, for a model that learnt from 8-bit "
                "images and would see it nearly black. Scale it to 8 bits, as those were"
            )
        return function(stored.encoded)

    def each(
        self,
        function: Callable[[bytes], Result],
        images: Iterable[ImageLike],
        threads: int = 0,
        stop_at_outage: bool = True,
    ) -> Iterator[tuple[str, Result | str]]:
        """Applies `one` to many images in threads, and yields each name and result in order.

        An unreachable bucket says nothing about a file, so by default that raises ConnectionError.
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

        chunk = 1 if threads > machine.cores() else batch_size(self.runtime.description.resize_mode)
        return machine.in_chunks(on_one, enumerate(images), threads or machine.cores(), chunk)
