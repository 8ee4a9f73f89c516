"""Runs ONNX graphs under ONNX Runtime, with its telemetry off."""

import os

import numpy as np
import numpy.typing as npt

from shardline.registry.features import Vectors

# Without this, the import itself stores an id for the machine and reports to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime


class Session:
    """An ONNX graph with one float32 input, on the CPU. Thread-safe."""

    def __init__(self, content: bytes, threads: int = 0) -> None:
        """Loads the graph. Each call will use `threads` threads, or by default all cores."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Several images run at once, so an idle thread that spins would take a core from another.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        self._input = self._session.get_inputs()[0].name
        self.outputs = [output.name for output in self._session.get_outputs()]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def __call__(self, one: npt.ArrayLike, *wanted: str) -> dict[str, Vectors]:
        """Returns the `wanted` outputs by name, or all, for one input without a batch axis."""
        names = wanted or self.outputs
        results = self._session.run(names, {self._input: np.asarray(one, np.float32)[None]})
        return {name: result[0] for name, result in zip(names, results, strict=True)}
