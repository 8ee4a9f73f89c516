"""What every way of running a model offers. Images come in their stored form."""

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from shardline import machine, tasks
from shardline.errors import ShardlineError
from shardline.records.exports import Description
from shardline.records.models import Framing
from shardline.registry.features import Vectors
from shardline.tasks.task import Probabilities

Key = TypeVar("Key")
Result = TypeVar("Result")

_PIXELS_AT_A_TIME = 224 * 224


class Output(NamedTuple):
    """A model's word on one image."""

    probabilities: Probabilities
    review: str
    """Why it needs one, if it does."""


def batch_size(framing: Framing) -> int:
    """Small images go to a thread many at a time."""
    return max(1, min(64, _PIXELS_AT_A_TIME // framing.side**2))


def in_batches(
    function: Callable[[bytes], Result], images: Iterable[tuple[Key, bytes]], framing: Framing
) -> Iterator[tuple[list[Key], list[Result]]]:
    """What a function makes of stored images, on every core, with the keys that they came with."""

    def on_batch(batch: list[tuple[Key, bytes]]) -> tuple[list[Key], list[Result]]:
        return [key for key, _ in batch], [function(stored) for _, stored in batch]

    batches = machine.batched(images, batch_size(framing))
    return machine.in_threads(on_batch, batches, machine.cores())


class Runtime(abc.ABC):
    """A loaded model. Any number of threads may call it."""

    prefers_batches = False
    """Whether one call of `classify` is much quicker than many of `answer`."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self.task = tasks.named(description.task, description.thresholds)

    @abc.abstractmethod
    def answer(self, stored: bytes) -> Output:
        """For one image."""

    @abc.abstractmethod
    def features(self, stored: bytes) -> Vectors:
        """Of one image."""

    def classify(self, images: Iterable[tuple[Key, bytes]]) -> Iterator[tuple[Key, Output]]:
        """Each image's output, with the key that it came with."""
        for keys, outputs in in_batches(self.answer, images, self.description.framing):
            yield from zip(keys, outputs, strict=True)

    def embed(self, images: Iterable[tuple[Key, bytes]]) -> Iterator[tuple[Sequence[Key], Vectors]]:
        """Their features, a batch at a time."""
        batches = in_batches(self.features, images, self.description.framing)
        return ((keys, np.stack(rows)) for keys, rows in batches)

    def _output(self, outputs: dict[str, Vectors]) -> Output:
        """From those of a converted graph."""
        probabilities = self._finite(outputs["probabilities"])
        confidence = float(self.task.confidence(probabilities[None])[0])
        reason = self.description.reason_for_review(confidence, float(outputs["distance"]))
        return Output(probabilities, reason)

    def _finite(self, values: Vectors) -> Vectors:
        if not np.isfinite(values).all():
            model = self.description.model
            raise ShardlineError(f"Model {model} answers with NaN, and cannot be used.")
        return values


class InHalves(Runtime):
    """A runtime that can go on from stored features."""

    @abc.abstractmethod
    def from_features(self, vectors: Vectors) -> Iterator[Output]:
        """The second half of `classify`."""
