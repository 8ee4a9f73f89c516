"""An exported model, called as a server would call it."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from shardline import storage
from shardline.errors import ShardlineError
from shardline.registry import models
from shardline.training import hardware

Key = TypeVar("Key")
Probabilities = npt.NDArray[np.float32]

_BATCH_PIXELS = 32 * 224 * 224
"""ResNet-18 on two cores measured fastest at this batch."""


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


class Served:
    def __init__(self, model: models.Model, batch_size: int | None = None) -> None:
        hardware.prepare_environment()
        import tensorflow as tf

        self.model = model
        size = model.preprocessing.image_size
        self._batch_size = batch_size or max(1, min(256, _BATCH_PIXELS // size**2))
        self._constant = tf.constant
        with self._explaining_failure(), _plainly_named(model) as path:
            self._loaded: Any = tf.saved_model.load(str(path))

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A damaged SavedModel fails in protobuf, C++ or Python.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
            raise ShardlineError(
                f"Model {self.model.id} cannot be read from {self.model.path(models.SAVED_MODEL)}: "
                f"{cause}\nRestore it. If it is the champion, `shardline promote ID` names another."
            ) from error

    def classify(self, images: Iterable[tuple[Key, bytes]]) -> Iterator[tuple[Key, Probabilities]]:
        """Holds one batch at a time."""
        serve = self._loaded.signatures["serving_default"]
        remaining = iter(images)
        while batch := list(itertools.islice(remaining, self._batch_size)):
            keys, encoded = zip(*batch, strict=True)
            probabilities = serve(image_bytes=self._constant(encoded))["probabilities"].numpy()
            if not np.isfinite(probabilities).all():
                raise ShardlineError(f"Model {self.model.id} answers with NaN, and cannot be used.")
            yield from zip(keys, probabilities, strict=True)
