"""An exported model, called as a server would call it."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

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


class Output(NamedTuple):
    """A model's word on one image."""

    probabilities: Probabilities
    review: str
    """Why it needs one, if it does."""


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


def load(model: models.Model) -> Any:
    """What `tf.saved_model.load` gives."""
    machine.prepare_tensorflow()
    import tensorflow as tf

    try:
        with _plainly_named(model) as path:
            return tf.saved_model.load(str(path))
    except Exception as error:  # A damaged SavedModel fails in protobuf, C++ or Python.
        raise ShardlineError(
            f"Model {model.id} cannot be read from {model.path(models.SAVED_MODEL)}: "
            f"{first_line(error)}"
        ) from error


class ExportedModel:
    """A stored model's SavedModel, loaded. It holds a few batches of images at a time."""

    def __init__(self, model: models.Model, batch_size: int | None = None) -> None:
        self.model, self._loaded = model, load(model)
        size = model.card.framing.side
        self._batch_size = batch_size or max(1, min(256, _BATCH_PIXELS // size**2))

    @property
    def feature_width(self) -> int:
        """Only a model whose card has `features` has this, `embed` and `from_features`."""
        return int(self._loaded.signatures["embed"].structured_outputs["features"].shape[-1])

    def classify(self, images: Iterable[tuple[Key, bytes]]) -> Iterator[tuple[Key, Output]]:
        """Each file's output, with the key that it came with."""
        for keys, answer in self._on_files("serving_default", images):
            yield from zip(keys, self._outputs(answer), strict=True)

    def embed(self, images: Iterable[tuple[Key, bytes]]) -> Iterator[tuple[Sequence[Key], Vectors]]:
        """The first half of `classify`, a batch at a time."""
        for keys, answer in self._on_files("embed", images):
            yield keys, self._finite(answer["features"])

    def from_features(self, vectors: Vectors) -> Iterator[Output]:
        """The second half of `classify`."""
        for start in range(0, len(vectors), _FEATURE_BATCH):
            batch = np.asarray(vectors[start : start + _FEATURE_BATCH])
            yield from self._outputs(self._call("from_features", features=batch))

    def _on_files(
        self, signature: str, images: Iterable[tuple[Key, bytes]]
    ) -> Iterator[tuple[Sequence[Key], Any]]:
        def answer(batch: list[tuple[Key, bytes]]) -> tuple[Sequence[Key], Any]:
            keys, encoded = zip(*batch, strict=True)
            return keys, self._call(signature, image_bytes=encoded)

        return machine.in_threads(answer, machine.batched(images, self._batch_size), _CALLS_AT_ONCE)

    def _call(self, signature: str, **inputs: Any) -> Any:
        import tensorflow as tf

        return self._loaded.signatures[signature](**{n: tf.constant(v) for n, v in inputs.items()})

    def _outputs(self, answer: Any) -> Iterator[Output]:
        rows = self._finite(answer["probabilities"])
        reasons = answer["reason"].numpy() if "reason" in answer else [b""] * len(rows)
        return map(Output, rows, map(bytes.decode, reasons))

    def _finite(self, tensor: Any) -> Vectors:
        rows: Vectors = tensor.numpy()
        if not np.isfinite(rows).all():
            raise ShardlineError(f"Model {self.model.id} answers with NaN, and cannot be used.")
        return rows
