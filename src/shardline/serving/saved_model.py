"""A SavedModel, called as TensorFlow Serving would call it."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tensorflow as tf
from typing_extensions import override

from shardline import machine, storage
from shardline.errors import ShardlineError, first_line
from shardline.records.exports import Description
from shardline.registry.features import Vectors
from shardline.serving.runtime import InHalves, Key, Output, batch_size

_IMAGES_PER_CALL = 8
"""At 224 px. On two cores, larger batches are no faster for a transformer."""
_CALLS_AT_ONCE = 2
"""One call leaves cores idle while it decodes, and between its operations."""
_FEATURE_BATCH = 1024


def _load(folder: str) -> Any:
    try:
        with storage.local_copy(folder) as path, TemporaryDirectory() as scratch:
            # TensorFlow takes the path of a model's variables for a pattern, so `[v2]` would fail.
            (link := Path(scratch, "model")).symlink_to(path)
            return tf.saved_model.load(str(link))
    except Exception as error:  # A damaged SavedModel fails in protobuf, C++ or Python.
        raise ShardlineError(f"The model {folder} cannot be read: {first_line(error)}") from error


class SavedModel(InHalves):
    """Only one whose card has `features` can give and take those."""

    prefers_batches = True

    def __init__(self, folder: str, description: Description, images_per_call: int = 0) -> None:
        super().__init__(description)
        self._loaded = _load(folder)
        usual = min(256, _IMAGES_PER_CALL * batch_size(description.framing))
        self._images_per_call = images_per_call or usual

    @override
    def answer(self, stored: bytes) -> Output:
        return next(self._outputs(self._call("serving_default", image_bytes=[stored])))

    @override
    def features(self, stored: bytes) -> Vectors:
        return self._finite(self._call("embed", image_bytes=[stored])["features"].numpy()[0])

    @override
    def classify(self, images: Iterable[tuple[Key, bytes]]) -> Iterator[tuple[Key, Output]]:
        for keys, answer in self._on_files("serving_default", images):
            yield from zip(keys, self._outputs(answer), strict=True)

    @override
    def embed(self, images: Iterable[tuple[Key, bytes]]) -> Iterator[tuple[Sequence[Key], Vectors]]:
        for keys, answer in self._on_files("embed", images):
            yield keys, self._finite(answer["features"].numpy())

    @override
    def from_features(self, vectors: Vectors) -> Iterator[Output]:
        for start in range(0, len(vectors), _FEATURE_BATCH):
            batch = np.asarray(vectors[start : start + _FEATURE_BATCH])
            yield from self._outputs(self._call("from_features", features=batch))

    def _on_files(
        self, signature: str, images: Iterable[tuple[Key, bytes]]
    ) -> Iterator[tuple[Sequence[Key], Any]]:
        def answer(batch: list[tuple[Key, bytes]]) -> tuple[Sequence[Key], Any]:
            keys, encoded = zip(*batch, strict=True)
            return keys, self._call(signature, image_bytes=encoded)

        batches = machine.batched(images, self._images_per_call)
        return machine.in_threads(answer, batches, _CALLS_AT_ONCE)

    def _call(self, signature: str, **inputs: Any) -> Any:
        return self._loaded.signatures[signature](**{n: tf.constant(v) for n, v in inputs.items()})

    def _outputs(self, answer: Any) -> Iterator[Output]:
        rows = self._finite(answer["probabilities"].numpy())
        reasons = answer["reason"].numpy() if "reason" in answer else [b""] * len(rows)
        return map(Output, rows, map(bytes.decode, reasons))
