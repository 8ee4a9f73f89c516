"""A stored model under LiteRT."""

from collections.abc import Iterator

from typing_extensions import override

from shardline import storage
from shardline.imaging import framing
from shardline.models.interpreters import Interpreters
from shardline.records.exports import Description
from shardline.records.models import Framing
from shardline.registry import models
from shardline.registry.features import Vectors
from shardline.serving.runtime import InHalves, Output


class Extractor:
    """A backbone under LiteRT, in float32. Training, evaluation and serving get features here."""

    def __init__(self, content: bytes, view: Framing) -> None:
        self.content, self._view = content, view
        self._backbone = Interpreters(content)

    def __call__(self, stored: bytes) -> Vectors:
        """The features of one stored image."""
        return self._backbone(framing.model_input(stored, self._view))["features"]


class LiteModel(InHalves):
    """A backbone and a head under LiteRT."""

    def __init__(self, description: Description, backbone: bytes, head: bytes) -> None:
        super().__init__(description)
        self.extractor = Extractor(backbone, description.framing)
        self.head = Interpreters(head)

    def write(self, folder: str) -> None:
        """Its files, as a SavedModel's folder holds them for a server without TensorFlow."""
        storage.write(storage.join(folder, models.BACKBONE_FILE), self.extractor.content)
        storage.write(storage.join(folder, models.HEAD_FILE), self.head.content)

    @override
    def answer(self, stored: bytes) -> Output:
        return self._output(self.head(self.features(stored)))

    @override
    def features(self, stored: bytes) -> Vectors:
        return self._finite(self.extractor(stored))

    @override
    def from_features(self, vectors: Vectors) -> Iterator[Output]:
        return (self._output(self.head(row)) for row in vectors)
