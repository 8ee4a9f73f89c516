"""A stored model under LiteRT."""

from collections.abc import Iterator
from typing import Self

from typing_extensions import override

from shardline import storage
from shardline.imaging import framing
from shardline.models.interpreters import Interpreters
from shardline.records import store
from shardline.records.exports import Description
from shardline.registry import models
from shardline.registry.features import Vectors
from shardline.serving.runtime import InHalves, Output

_HALVES = (models.BACKBONE_FILE, models.HEAD_FILE)


class LiteModel(InHalves):
    """In float32, so it answers as the SavedModel does."""

    def __init__(self, description: Description, backbone: bytes, head: bytes) -> None:
        super().__init__(description)
        self.backbone, self.head = Interpreters(backbone), Interpreters(head)

    @classmethod
    def read(cls, saved_model: str) -> Self:
        """From the files within a SavedModel's folder."""
        folder = storage.join(saved_model, models.LITE_FOLDER)
        halves = (storage.read(storage.join(folder, name)) for name in _HALVES)
        return cls(store.read(folder, models.DESCRIPTION_FILE, Description), *halves)

    def write(self, saved_model: str) -> None:
        """The inverse of `read`. The description comes last, and commits them."""
        folder = storage.join(saved_model, models.LITE_FOLDER)
        for name, half in zip(_HALVES, (self.backbone, self.head), strict=True):
            storage.write(storage.join(folder, name), half.content)
        store.write(folder, models.DESCRIPTION_FILE, self.description)

    @override
    def answer(self, stored: bytes) -> Output:
        return self._output(self.head(self.features(stored)))

    @override
    def features(self, stored: bytes) -> Vectors:
        pixels = framing.model_input(stored, self.description.framing)
        return self._finite(self.backbone(pixels)["features"])

    @override
    def from_features(self, vectors: Vectors) -> Iterator[Output]:
        return (self._output(self.head(row)) for row in vectors)
