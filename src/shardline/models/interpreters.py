"""A LiteRT file that many threads can call at once. It needs no TensorFlow."""

import contextlib
import os
import queue
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
from ai_edge_litert.interpreter import Interpreter

from shardline import machine
from shardline.registry.features import Vectors

_MOST = 8
"""Each holds a copy of the weights, so further cores become threads of these."""
_FIRST_START = threading.Lock()


class Interpreters:
    """An image to a core is faster than all cores on one image. Each starts when first needed."""

    def __init__(self, content: bytes) -> None:
        self.content, self.count = content, min(_MOST, machine.cores())
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        for _ in range(self.count - 1):
            self._idle.put(None)
        self._idle.put(first := self._started())
        self._input = first.get_input_details()[0]["index"]
        self._outputs = {detail["name"]: detail["index"] for detail in first.get_output_details()}

    def __call__(self, one: npt.ArrayLike) -> dict[str, Vectors]:
        """The outputs by name, for an input with no batch axis."""
        interpreter = self._idle.get()
        try:
            interpreter = interpreter or self._started()
            interpreter.set_tensor(self._input, np.asarray(one, np.float32)[None])
            interpreter.invoke()
            return {name: interpreter.get_tensor(at)[0] for name, at in self._outputs.items()}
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
