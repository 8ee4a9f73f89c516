"""A backbone in 8 bits, which takes half the time where the processor multiplies bytes quickly."""

import collections
import contextlib
import platform
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from shardline.registry.features import Vectors, moments

SAMPLE = 24
"""So many images show whether 8 bits are close enough."""

CLOSE_LOGITS, CLOSE_DISTANCE = 0.5, 0.06
"""About the most that 8 bits moved a logit of a photo by; and a share of its distance."""

_MOST_NOISE = 0.1
"""Of the features' spread. Everyday photos have 0.06; images that are all alike have more."""
_FLAGS = {"avx512_vnni", "avx_vnni", "asimddp"}
_FEWEST_WEIGHTS = 30_000
_VERSIONS = {schema.BuiltinOperator.FULLY_CONNECTED: 12, schema.BuiltinOperator.CONV_2D: 5}
"""From which these operations take weights with a scale for each output."""


def are_quick(system: Path = Path("/")) -> bool:
    """Whether this processor has VNNI or Arm's dot product."""
    with contextlib.suppress(OSError):
        return not _FLAGS.isdisjoint((system / "proc/cpuinfo").read_text().split())
    return (platform.system(), platform.machine()) == ("Darwin", "arm64")


def are_close(rounded: Vectors, exact: Vectors) -> bool:
    """Whether some images' features in 8 bits differ little, beside how the images differ."""
    return bool(np.sqrt(np.mean(np.square((rounded - exact) / moments(exact)[1]))) <= _MOST_NOISE)


def converted(content: bytes) -> bytes:
    """A LiteRT file with its large weights rounded. LiteRT rounds those layers' inputs itself."""
    model = schema.ModelT.InitFromPackedBuf(content)
    for buffer in model.buffers:
        if buffer.offset > 1:  # It lies behind the graph.
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    graph, has_changed = model.subgraphs[0], False
    uses = collections.Counter(tensor.buffer for tensor in graph.tensors)
    for operation in graph.operators:
        kind = model.operatorCodes[operation.opcodeIndex]
        weights = graph.tensors[operation.inputs[1]] if kind.builtinCode in _VERSIONS else None
        if weights and uses[weights.buffer] == 1 and _round(model, graph, operation):
            kind.version, has_changed = _VERSIONS[kind.builtinCode], True
            operation.builtinOptions.asymmetricQuantizeInputs = True
    builder = flatbuffers.Builder(len(content) // 3)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output()) if has_changed else content


def _round(model: Any, graph: Any, operation: Any) -> bool:
    """Whether it has weights that are worth it. A grouped convolution has no quick 8-bit form."""
    given, tensor = (graph.tensors[number] for number in operation.inputs[:2])
    buffer = model.buffers[tensor.buffer]
    if len(tensor.shape) == 4 and tensor.shape[-1] != given.shape[-1]:
        return False
    if buffer.data is None or buffer.data.size != 4 * np.prod(tensor.shape):
        return False
    weights = buffer.data.view(np.float32).reshape(tensor.shape[0], -1)
    if weights.size < _FEWEST_WEIGHTS:
        return False
    steps = np.abs(weights).max(1) / 127 + np.float32(1e-30)
    buffer = schema.BufferT(
        np.rint(weights / steps[:, None]).astype(np.int8).ravel().view(np.uint8)
    )
    model.buffers[tensor.buffer], tensor.type = buffer, schema.TensorType.INT8
    tensor.quantization = schema.QuantizationParametersT(
        scale=steps, zeroPoint=np.zeros(len(steps), np.int64)
    )
    return True
