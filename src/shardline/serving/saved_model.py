"""An exported model, called as a server would call it."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np

from shardline import machine, storage
from shardline.errors import ShardlineError, first_line
from shardline.registry import models
from shardline.registry.features import Vectors
from shardline.tasks.task import Probabilities

Key = TypeVar("Key")

_BATCH_PIXELS = 8 * 224 * 224
"""On two cores, larger batches are no faster for a transformer."""
_CALLS_AT_ONCE = 2
"""One call leaves cores idle while it decodes, and between its operations."""
_FEATURE_BATCH = 1024


@contextlib.contextmanager
def _plainly_named(model: models.Model) -> Iterator[Path]:
    """TensorFlow takes the path of a model's variables for a pattern, so `[v2]` would fail."""
    with (
        storage.local_copy(model.path(models.SAVED_MODEL)) as path,
        TemporaryDirectory() as scratch,
    ):
        link = Path(scratch, "model")
        link.symlink_to(path)
        yield link


class ExportedModel:
    """A stored model's SavedModel, loaded. It holds a few batches of images at a time."""

    def __init__(self, model: models.Model, batch_size: int | None = None) -> None:
        machine.prepare_tensorflow()
        import tensorflow as tf

        self.model = model
        size = model.card.framing.side
        self._batch_size = batch_size or max(1, min(256, _BATCH_PIXELS // size**2))
        self._constant = tf.constant
        with self._explaining_failure(), _plainly_named(model) as path:
            self._loaded: Any = tf.saved_model.load(str(path))

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A damaged SavedModel fails in protobuf, C++ or Python.
            raise ShardlineError(
                f"Model {self.model.id} cannot be read from {self.model.path(models.SAVED_MODEL)}: "
                f"{first_line(error)}"
            ) from error

    @property
    def feature_width(self) -> int:
        """Only a model whose card has `features` has this, `embed` and `from_features`."""
        return int(self._loaded.signatures["embed"].structured_outputs["features"].shape[-1])

    def classify(self, images: Iterable[tuple[Key, bytes]]) -> Iterator[tuple[Key, Probabilities]]:
        """Each file's probabilities, with the key that it came with."""
        for keys, rows in self._on_files("serving_default", "probabilities", images):
            yield from zip(keys, rows, strict=True)

    def embed(self, images: Iterable[tuple[Key, bytes]]) -> Iterator[tuple[Sequence[Key], Vectors]]:
        """The first half of `classify`, a batch at a time."""
        return self._on_files("embed", "features", images)

    def from_features(self, vectors: Vectors) -> Iterator[Probabilities]:
        """The second half of `classify`."""
        for start in range(0, len(vectors), _FEATURE_BATCH):
            batch = self._constant(vectors[start : start + _FEATURE_BATCH])
            yield from self._call("from_features", "probabilities", features=batch)

    def _on_files(
        self, signature: str, output: str, images: Iterable[tuple[Key, bytes]]
    ) -> Iterator[tuple[Sequence[Key], Vectors]]:
        def answer(batch: list[tuple[Key, bytes]]) -> tuple[Sequence[Key], Vectors]:
            keys, encoded = zip(*batch, strict=True)
            return keys, self._call(signature, output, image_bytes=self._constant(encoded))

        return machine.in_threads(answer, machine.batched(images, self._batch_size), _CALLS_AT_ONCE)

    def _call(self, signature: str, output: str, **inputs: Any) -> Vectors:
        rows: Vectors = self._loaded.signatures[signature](**inputs)[output].numpy()
        if not np.isfinite(rows).all():
            raise ShardlineError(f"Model {self.model.id} answers with NaN, and cannot be used.")
        return rows
