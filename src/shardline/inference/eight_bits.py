"""Says which runtimes are faster in 8 bits on this CPU, and quantises a backbone for LiteRT."""

import collections
import contextlib
import platform
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import numpy.typing as npt
from ai_edge_litert import schema_py_generated as schema

from shardline.inference import litert_graph
from shardline.records.models import EightBitRuntime

Floats = npt.NDArray[np.float32]

_FLAGS: dict[EightBitRuntime, set[str]] = {
    "LiteRT": {"avx512_vnni", "avx_vnni", "asimddp"},
    "ONNX Runtime": {"avx2"},
}
"""The CPU features, any of which makes a runtime faster in 8 bits than LiteRT is in float32."""
MOST_CLOSE_CALLS: dict[EightBitRuntime, float] = {"LiteRT": 0.5, "ONNX Runtime": 0.2}
"""About the share of a backbone's time that 8 bits save. Repeating more answers would lose it."""
FEWEST_WEIGHTS = 30_000
"""A layer with fewer weights stays in float32, since it would gain no time."""
_VERSIONS = {schema.BuiltinOperator.FULLY_CONNECTED: 12, schema.BuiltinOperator.CONV_2D: 5}
"""The first version of each operation that supports per-channel weight scales."""


def fast_runtimes(system: Path = Path("/")) -> list[EightBitRuntime]:
    """Returns the runtimes in which 8 bits save time on this CPU, the preferred one first."""
    with contextlib.suppress(OSError):
        present = set((system / "proc/cpuinfo").read_text().split())
        return [runtime for runtime, flags in _FLAGS.items() if flags & present]
    return ["LiteRT"] if (platform.system(), platform.machine()) == ("Darwin", "arm64") else []


def rounded(weights: Floats, at_least: npt.ArrayLike = 0) -> tuple[npt.NDArray[np.int8], Floats]:
    """Returns outputs × inputs weights as integers, and the scale of each output.

    The magnitude that becomes 127 is each output's largest weight, or `at_least` if that is more.
    """
    largest = np.maximum(np.maximum(weights.max(1), -weights.min(1)), at_least)
    steps = largest / 127 + np.float32(1e-30)
    scaled = weights / steps[:, None]
    return np.rint(scaled, out=scaled).astype(np.int8), steps


def quantise_weights(content: bytes) -> bytes:
    """Returns a LiteRT file with its large weights quantised to 8 bits.

    LiteRT quantises the inputs of those layers itself, at run time.
    """
    model = litert_graph.read(content)
    graph, has_changed = model.subgraphs[0], False
    uses = collections.Counter(tensor.buffer for tensor in graph.tensors)
    for operation in graph.operators:
        kind = model.operatorCodes[operation.opcodeIndex]
        weights = graph.tensors[operation.inputs[1]] if kind.builtinCode in _VERSIONS else None
        if weights and uses[weights.buffer] == 1 and _quantise_weights(model, graph, operation):
            kind.version, has_changed = _VERSIONS[kind.builtinCode], True
            operation.builtinOptions.asymmetricQuantizeInputs = True
    builder = flatbuffers.Builder(len(content) // 3)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output()) if has_changed else content


def _quantise_weights(model: Any, graph: Any, operation: Any) -> bool:
    """Quantises an operation's weights in place if that pays off, and returns whether it did.

    Small weights are skipped. So are grouped convolutions, which have no fast 8-bit kernel.
    """
    given, tensor = (graph.tensors[number] for number in operation.inputs[:2])
    buffer = model.buffers[tensor.buffer]
    if len(tensor.shape) == 4 and tensor.shape[-1] != given.shape[-1]:
        return False
    if buffer.data is None or buffer.data.size != 4 * np.prod(tensor.shape):
        return False
    weights = buffer.data.view(np.float32).reshape(tensor.shape[0], -1)
    if weights.size < FEWEST_WEIGHTS:
        return False
    integers, steps = rounded(weights)
    buffer = schema.BufferT(integers.ravel().view(np.uint8))
    model.buffers[tensor.buffer], tensor.type = buffer, schema.TensorType.INT8
    tensor.quantization = schema.QuantizationParametersT(
        scale=steps, zeroPoint=np.zeros(len(steps), np.int64)
    )
    return True
