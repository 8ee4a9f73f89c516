"""Runs a backbone on the CPU, with one image per core."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import numpy.typing as npt
from ai_edge_litert.interpreter import Interpreter

from shardline.base import machine
from shardline.imaging import resizing
from shardline.inference import eight_bits
from shardline.records.features import FeatureLayout
from shardline.records.models import EightBitRuntime, ResizeMode
from shardline.registry.features import Vectors, as_stored

if TYPE_CHECKING:
    from shardline.inference.onnx_sessions import Session

_MOST_INTERPRETERS = 8
"""Each interpreter holds a copy of the weights, so any further cores become their threads."""
_FIRST_START = threading.Lock()

_PIXELS_AT_A_TIME = 224 * 224

Key = TypeVar("Key")
Result = TypeVar("Result")

Network = Callable[..., dict[str, Vectors]]
"""Maps one image's pixels to outputs by name. Further arguments name the outputs wanted."""


def _threads_per_image() -> int:
    return max(1, machine.cores() // _MOST_INTERPRETERS)


def is_litert(content: bytes) -> bool:
    """Returns whether these are the bytes of a LiteRT file."""
    return content[4:8] == b"TFL3"


class Interpreters:
    """A thread-safe pool of LiteRT interpreters for one model. Each starts when first needed.

    One image per core is faster than all cores on one image.
    """

    def __init__(self, content: bytes) -> None:
        self.content = content
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        for _ in range(min(_MOST_INTERPRETERS, machine.cores())):
            self._idle.put(None)
        unstarted = Interpreter(model_content=content)
        self._input = unstarted.get_input_details()[0]
        self.outputs = {one["name"]: one["index"] for one in unstarted.get_output_details()}

    def __call__(self, one: npt.ArrayLike, *wanted: str) -> dict[str, Vectors]:
        """Returns the `wanted` outputs by name, or all, for one input without a batch axis."""
        interpreter = self._idle.get()
        try:
            interpreter = interpreter or self._start_interpreter()
            interpreter.set_tensor(
                self._input["index"], np.asarray(one, self._input["dtype"])[None]
            )
            interpreter.invoke()
            return {n: interpreter.get_tensor(self.outputs[n])[0] for n in wanted or self.outputs}
        finally:
            self._idle.put(interpreter)

    def _start_interpreter(self) -> Any:
        interpreter = Interpreter(model_content=self.content, num_threads=_threads_per_image())
        is_first = _FIRST_START.acquire(blocking=False)
        with _mute_stderr() if is_first else contextlib.nullcontext():
            interpreter.allocate_tensors()
        return interpreter


@contextlib.contextmanager
def _mute_stderr() -> Iterator[None]:
    """Silences stderr, where the first interpreter of a process logs a message from C++."""
    with open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


def _load(content: bytes) -> "Interpreters | Session":
    """Loads a LiteRT or an ONNX graph under its own runtime."""
    if is_litert(content):
        return Interpreters(content)
    from shardline.inference.onnx_sessions import Session

    return Session(content, _threads_per_image())


class Extractor:
    """Computes features with a converted backbone, for training, evaluation and serving."""

    def __init__(
        self,
        content: bytes,
        resize_mode: ResizeMode,
        layout: FeatureLayout,
        on_gpu: Network | None = None,
    ) -> None:
        """Loads the graph `content`. If `on_gpu` is given, that runs the backbone instead."""
        self.content, self.resize_mode, self.layout = content, resize_mode, layout
        self._on_cpu = _load(content)
        self._backbone, self.is_on_gpu = on_gpu or self._on_cpu, on_gpu is not None
        self._quantised: dict[EightBitRuntime, Extractor | None] = {}
        self._quantising = threading.Lock()

    @property
    def has_patches(self) -> bool:
        """Whether the backbone outputs its `grid` of patch tokens."""
        return "grid" in self._on_cpu.outputs

    def in_eight_bits(self, runtime: EightBitRuntime) -> "Extractor | None":
        """Returns the extractor with 8-bit weights, whose features differ by a little noise.

        Returns None if that runtime cannot take this backbone. LiteRT takes all.
        """
        with self._quantising:
            if runtime not in self._quantised:
                self._quantised[runtime] = self._quantise(runtime)
        return self._quantised[runtime]

    def _quantise(self, runtime: EightBitRuntime) -> "Extractor | None":
        content: bytes | None
        if runtime == "LiteRT":
            content = eight_bits.quantise_weights(self.content)
        else:
            from shardline.inference import litert_to_onnx

            content = litert_to_onnx.translate(self.content)
        return Extractor(content, self.resize_mode, self.layout) if content else None

    def __call__(self, stored: bytes) -> Vectors:
        """Returns the features of one stored image."""
        return self.outputs(stored, "features")["features"]

    def outputs(self, stored: bytes, *wanted: str) -> dict[str, Vectors]:
        """Returns the `wanted` outputs for one stored image, or all of them.

        They are `features` and, with `has_patches`, the `grid` of patch tokens and perhaps the
        `places` of the selected patches in it.
        """
        outputs = self._backbone(resizing.model_input(stored, self.resize_mode), *wanted)
        return outputs | {"features": as_stored(outputs["features"], self.layout)}


def batch_size(resize_mode: ResizeMode) -> int:
    """Returns how many images a thread takes at a time. Small images come in larger batches."""
    return max(1, min(64, _PIXELS_AT_A_TIME // resize_mode.side**2))


def in_batches(
    function: Callable[[bytes], Result],
    images: Iterable[tuple[Key, bytes]],
    resize_mode: ResizeMode,
    threads: int = 0,
) -> Iterator[tuple[list[Key], list[Result]]]:
    """Applies a function to stored images on all cores, and yields batches of keys and results."""

    def on_batch(batch: list[tuple[Key, bytes]]) -> tuple[list[Key], list[Result]]:
        return [key for key, _ in batch], [function(stored) for _, stored in batch]

    batches = machine.batched(images, batch_size(resize_mode))
    return machine.in_threads(on_batch, batches, threads or machine.cores())
