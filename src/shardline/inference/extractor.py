"""Runs a backbone under LiteRT, with an image to each core."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
from ai_edge_litert.interpreter import Interpreter

from shardline.base import machine
from shardline.imaging import resizing
from shardline.inference import eight_bits
from shardline.records.features import FeatureLayout
from shardline.records.models import ResizeMode
from shardline.registry.features import Vectors, as_stored

_MOST = 8
"""Each holds a copy of the weights, so further cores become threads of these."""
_FIRST_START = threading.Lock()

_PIXELS_AT_A_TIME = 224 * 224

Key = TypeVar("Key")
Result = TypeVar("Result")

Network = Callable[..., dict[str, Vectors]]
"""From one image's pixels, and the names of the wanted outputs if not all are, to those."""


class Interpreters:
    """An image to a core is faster than all cores on one image. Each starts when first needed."""

    def __init__(self, content: bytes) -> None:
        self.content, self.count = content, min(_MOST, machine.cores())
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        for _ in range(self.count):
            self._idle.put(None)
        unstarted = Interpreter(model_content=content)
        self._input = unstarted.get_input_details()[0]
        self.outputs = {one["name"]: one["index"] for one in unstarted.get_output_details()}

    def __call__(self, one: npt.ArrayLike, *wanted: str) -> dict[str, Vectors]:
        """The outputs by name, or those that are wanted, for an input with no batch axis."""
        interpreter = self._idle.get()
        try:
            interpreter = interpreter or self._started()
            interpreter.set_tensor(
                self._input["index"], np.asarray(one, self._input["dtype"])[None]
            )
            interpreter.invoke()
            return {n: interpreter.get_tensor(self.outputs[n])[0] for n in wanted or self.outputs}
        finally:
            self._idle.put(interpreter)

    def _started(self) -> Any:
        interpreter = Interpreter(
            model_content=self.content, num_threads=machine.cores() // self.count
        )
        is_first = _FIRST_START.acquire(blocking=False)
        with _muted() if is_first else contextlib.nullcontext():
            interpreter.allocate_tensors()
        return interpreter


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """The first interpreter of a process announces itself on stderr, from C++."""
    with open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


class Extractor:
    """A backbone under LiteRT. Training, evaluation and serving get features here."""

    def __init__(
        self,
        content: bytes,
        view: ResizeMode,
        layout: FeatureLayout,
        on_gpu: Network | None = None,
        read_eight_bits: Callable[[], bytes] | None = None,
    ) -> None:
        """`read_eight_bits` returns the graph with 8-bit weights, if one is stored."""
        self._read_eight_bits = read_eight_bits or partial(eight_bits.converted, content)
        self.content, self.view, self.layout = content, view, layout
        self._interpreters = Interpreters(content)
        self._backbone, self.is_on_gpu = on_gpu or self._interpreters, on_gpu is not None
        self._rounded: Extractor | None = None
        self._rounding = threading.Lock()

    @property
    def has_patches(self) -> bool:
        """Whether it gives the `grid` of them."""
        return "grid" in self._interpreters.outputs

    def in_eight_bits(self) -> "Extractor":
        """Its features differ from these by a little noise."""
        with self._rounding:
            if not self._rounded:
                self._rounded = Extractor(self._read_eight_bits(), self.view, self.layout)
        return self._rounded

    def __call__(self, stored: bytes) -> Vectors:
        """The features of one stored image."""
        return self.outputs(stored, "features")["features"]

    def outputs(self, stored: bytes, *wanted: str) -> dict[str, Vectors]:
        """`features`, and with `has_patches` also the `grid` of them, and any `places` in that."""
        outputs = self._backbone(resizing.model_input(stored, self.view), *wanted)
        return outputs | {"features": as_stored(outputs["features"], self.layout)}


def batch_size(resize_mode: ResizeMode) -> int:
    """Small images go to a thread many at a time."""
    return max(1, min(64, _PIXELS_AT_A_TIME // resize_mode.side**2))


def in_batches(
    function: Callable[[bytes], Result],
    images: Iterable[tuple[Key, bytes]],
    resize_mode: ResizeMode,
    threads: int = 0,
) -> Iterator[tuple[list[Key], list[Result]]]:
    """What a function makes of stored images, on every core, with the keys that they came with."""

    def on_batch(batch: list[tuple[Key, bytes]]) -> tuple[list[Key], list[Result]]:
        return [key for key, _ in batch], [function(stored) for _, stored in batch]

    batches = machine.batched(images, batch_size(resize_mode))
    return machine.in_threads(on_batch, batches, threads or machine.cores())
