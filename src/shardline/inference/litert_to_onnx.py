"""Translates a vision transformer's LiteRT graph to ONNX, with its linear layers in 8 bits.

On a CPU with AVX2 but no VNNI, LiteRT multiplies 8-bit numbers hardly faster than floats, and ONNX
Runtime nearly twice as fast. Translating the stored graph needs no TensorFlow, and no second copy
of the backbone in the root.
"""

import itertools
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnx import helper

from shardline.inference import eight_bits, litert_graph
from shardline.inference.eight_bits import Floats

_OPSET, _IR_VERSION, _MICROSOFT = 20, 9, "com.microsoft"
_DTYPES = {
    schema.TensorType.FLOAT32: np.float32,
    schema.TensorType.INT32: np.int32,
    schema.TensorType.INT64: np.int64,
}
_ELEMENTWISE = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "neg": "Neg",
    "sqrt": "Sqrt",
    "relu": "Relu",
    "logistic": "Sigmoid",
    "minimum": "Min",
}
"""The operators that only have another name in ONNX."""
_LINEAR = ("fully_connected", "conv_2d")


class _Unsupported(Exception):
    """The graph has an operator, or an option of one, that is not translated."""


def translate(content: bytes) -> bytes | None:
    """Returns a float32 LiteRT graph as an 8-bit ONNX graph, with the same input and outputs.

    Returns None if it has operators that vision transformers do not use, as convnets have.
    """
    try:
        return _Translator(litert_graph.read(content)).run()
    except _Unsupported:
        return None


def _require(is_supported: object) -> None:
    if not is_supported:
        raise _Unsupported


def _onnx_type(tensor: Any) -> int:
    _require(tensor.type in _DTYPES)
    return helper.np_dtype_to_tensor_dtype(np.dtype(_DTYPES[tensor.type]))


def _declared(tensor: Any) -> Any:
    name, shape = tensor.name.decode(), tensor.shape.tolist()
    return helper.make_tensor_value_info(name, _onnx_type(tensor), shape)


class _Translator:
    """Builds the ONNX graph, one LiteRT operator at a time.

    Apart from `run`, each public method is named after a LiteRT operator. It takes the operator's
    options and input tensors, and returns the ONNX names of its outputs. `_translate` then gives
    those the type and the shape that they have in LiteRT.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._source = model, model.subgraphs[0]
        self._onnx = helper.make_model(
            helper.make_graph([], "backbone", [], []),
            opset_imports=[helper.make_opsetid("", _OPSET), helper.make_opsetid(_MICROSOFT, 1)],
            ir_version=_IR_VERSION,
        )
        self._graph, self._numbers = self._onnx.graph, itertools.count()
        self._names: dict[Any, str] = {}
        self._embedded: set[Any] = set()
        """The tensors that have been through a linear layer, and so are no longer pixels."""
        self._quantised: dict[Any, tuple[str, str, str]] = {}
        """The tensors that are quantised already, since queries, keys and values share one."""

    def run(self) -> bytes:
        """Returns the bytes of the ONNX file."""
        tensors = self._source.tensors
        given = tensors[self._source.inputs[0]]
        self._graph.input.append(_declared(given))
        self._names[given] = given.name.decode()
        for kind, options, inputs, outputs in litert_graph.operators(self._model):
            names = self._translate(kind, options, inputs, outputs)
            self._names |= zip(outputs, names, strict=True)
            if kind in _LINEAR or not self._embedded.isdisjoint(inputs):
                self._embedded.update(outputs)
        for tensor in (tensors[number] for number in self._source.outputs):
            copy = helper.make_node("Identity", [self._names[tensor]], [tensor.name.decode()])
            self._graph.node.append(copy)
            self._graph.output.append(_declared(tensor))
        return bytes(self._onnx.SerializeToString())

    def _translate(
        self, kind: str, options: Any, inputs: list[Any], outputs: list[Any]
    ) -> list[str]:
        """Adds one operator, and returns the ONNX names of its outputs."""
        _require(not getattr(options, "fusedActivationFunction", 0))
        if kind in _ELEMENTWISE:
            return [self._node(_ELEMENTWISE[kind], *inputs)]
        _require(hasattr(self, kind))
        found, names = getattr(self, kind)(options, *inputs), []
        for tensor, name in zip(outputs, [found] if len(outputs) == 1 else found, strict=True):
            changes_type = tensor.type != inputs[0].type
            typed = self._node("Cast", name, to=_onnx_type(tensor)) if changes_type else name
            names.append(self._reshaped(typed, *tensor.shape))
        return names

    def _values(self, tensor: Any) -> npt.NDArray[Any]:
        """Returns the values of a constant tensor."""
        data = self._model.buffers[tensor.buffer].data
        _require(data is not None and tensor.type in _DTYPES)
        shape = () if tensor.shape is None else tensor.shape
        return np.reshape(data.view(_DTYPES[tensor.type]), shape)

    def _integers(self, tensor: Any) -> npt.NDArray[np.int64]:
        """Returns a constant tensor of axes, sizes or indices, in the form that ONNX takes."""
        return self._values(tensor).astype(np.int64).ravel()

    def _name(self, value: Any) -> str:
        """Returns the ONNX name of a name, a LiteRT tensor or an array. Constants are added."""
        if isinstance(value, str):
            return value
        if isinstance(value, schema.TensorT):
            if value not in self._names:
                self._names[value] = self._name(self._values(value))
            return self._names[value]
        name = f"constant_{next(self._numbers)}"
        self._graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def _node(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Adds an ONNX operator with one output, and returns the name of that."""
        name, names = f"{kind}_{next(self._numbers)}", list(map(self._name, inputs))
        self._graph.node.append(helper.make_node(kind, names, [name], **attributes))
        return name

    def _reshaped(self, value: Any, *shape: int) -> str:
        return self._node("Reshape", value, np.array(shape, np.int64))

    def _linear(self, x: Any, weights: Floats, bias: Any) -> str:
        """Applies a linear layer along the last axis. Its `weights` are outputs × inputs.

        The patch embedding stays in float32: it is little work, and would cause much of the error.
        """
        biases = self._values(bias) if bias else np.zeros(len(weights), np.float32)
        if x not in self._embedded or weights.size < eight_bits.FEWEST_WEIGHTS:
            rows = self._reshaped(x, -1, weights.shape[1])
            return self._node("Gemm", rows, weights, biases, transB=1)
        # AVX2 adds the products of two neighbouring weights in 16 bits, and clips the sum. With
        # inputs of up to 255, it never clips as long as the two integers add up to at most 128.
        pairs = weights[:, :-1:2] + weights[:, 1::2]
        integers, steps = eight_bits.rounded(weights, np.abs(pairs, out=pairs).max(1))
        if x not in self._quantised:
            self._quantised[x] = self._quantise_tokens(x, weights.shape[1])
        rows, scales, offsets = self._quantised[x]
        columns = self._node("Transpose", integers)
        products = self._node(
            "MatMulIntegerToFloat", rows, columns, scales, steps, domain=_MICROSOFT
        )
        sums = integers.sum(1, dtype=np.int32).astype(np.float32) * steps
        return self._node("Gemm", offsets, np.stack([sums, biases]), products)

    def _quantise_tokens(self, x: Any, width: int) -> tuple[str, str, str]:
        """Returns each token as integers, its scale, and its offset beside a 1 for the bias.

        A token is `integers * scale + offset`, and zero stays exact. ONNX Runtime's own
        quantisation has one scale for all tokens, so a few huge ones would erase the others.
        """
        node, rows, last = self._node, self._reshaped(x, -1, width), np.array([1])
        lowest = node("Min", node("ReduceMin", rows, last), np.float32(0))
        highest = node("Max", node("ReduceMax", rows, last), np.float32(1e-20))
        scales = node("Div", node("Sub", highest, lowest), np.float32(255))
        shifts = node("Round", node("Div", lowest, scales))
        zero_points = node("Cast", node("Neg", shifts), to=onnx.TensorProto.UINT8)
        flat = (self._reshaped(column, -1) for column in (scales, zero_points))
        offsets = node("Pad", node("Mul", shifts, scales), np.array([0, 0, 0, 1]), np.float32(1))
        return node("QuantizeLinear", rows, *flat, axis=0), scales, offsets

    def fully_connected(self, _: Any, x: Any, weights: Any, bias: Any = None) -> str:
        return self._linear(x, self._values(weights), bias)

    def conv_2d(self, options: Any, x: Any, weights: Any, bias: Any = None) -> str:
        """Translates only a patch embedding: a linear layer on squares that do not overlap."""
        (images, height, width, channels), (outputs, side, _, _) = x.shape, weights.shape
        _require(x not in self._embedded and weights.shape.tolist()[1:] == [side, side, channels])
        _require(options.strideH == options.strideW == side and height % side == width % side == 0)
        _require(options.dilationHFactor == options.dilationWFactor == 1)
        cut = self._reshaped(x, images * height // side, side, width // side, side * channels)
        patches = self._node("Transpose", cut, perm=[0, 2, 1, 3])
        return self._linear(patches, self._values(weights).reshape(outputs, -1), bias)

    def resize_bilinear(self, options: Any, x: Any, size: Any) -> str:
        _require(options.halfPixelCenters and not options.alignCorners)
        sizes = np.array([x.shape[0], *self._integers(size), x.shape[3]], np.int64)
        return self._node("Resize", x, "", "", sizes, mode="linear")

    def batch_matmul(self, options: Any, first: Any, second: Any) -> str:
        _require(not options.adjX)
        if options.adjY:
            *stacked, rows, columns = range(len(second.shape))
            second = self._node("Transpose", second, perm=[*stacked, columns, rows])
        return self._node("MatMul", first, second)

    def gelu(self, options: Any, x: Any) -> str:
        return self._node("Gelu", x, approximate="tanh" if options.approximate else "none")

    def softmax(self, options: Any, x: Any) -> str:
        _require(options.beta == 1)
        return self._node("Softmax", x)

    def layer_norm(self, _: Any, x: Any, gamma: Any, beta: Any, epsilon: Any, axes: Any) -> str:
        _require((self._integers(axes) % len(x.shape)).tolist() == [len(x.shape) - 1])
        weights = (self._values(one).ravel() for one in (gamma, beta))
        return self._node("LayerNormalization", x, *weights, epsilon=self._values(epsilon).item())

    def rsqrt(self, _: Any, x: Any) -> str:
        return self._node("Reciprocal", self._node("Sqrt", x))

    def square(self, _: Any, x: Any) -> str:
        return self._node("Mul", x, x)

    def squared_difference(self, options: Any, first: Any, second: Any) -> str:
        return self.square(options, self._node("Sub", first, second))

    def mean(self, _: Any, x: Any, axes: Any) -> str:
        return self._node("ReduceMean", x, self._integers(axes))

    def sum(self, _: Any, x: Any, axes: Any) -> str:
        return self._node("ReduceSum", x, self._integers(axes))

    def reshape(self, _: Any, x: Any, *__: Any) -> str:
        return self._name(x)

    cast = reshape

    def transpose(self, _: Any, x: Any, order: Any) -> str:
        return self._node("Transpose", x, perm=self._integers(order).tolist())

    def pad(self, _: Any, x: Any, widths: Any) -> str:
        return self._node("Pad", x, self._integers(widths).reshape(-1, 2).T.ravel())

    def concatenation(self, options: Any, *parts: Any) -> str:
        return self._node("Concat", *parts, axis=options.axis)

    def pack(self, options: Any, *parts: Any) -> str:
        widened = (self._node("Unsqueeze", part, np.array([options.axis])) for part in parts)
        return self.concatenation(options, *widened)

    def strided_slice(self, options: Any, x: Any, *bounds: Any) -> str:
        starts, ends, steps = map(self._integers, bounds)
        _require(not (options.ellipsisMask or options.newAxisMask or options.offset))
        _require((steps == 1).all())
        bits, sizes = 1 << np.arange(len(starts)), x.shape[: len(starts)]
        starts = np.where(options.beginMask & bits, 0, starts)
        ends = np.where(options.endMask & bits, sizes, ends)
        ends = np.where(options.shrinkAxisMask & bits, starts % sizes + 1, ends)
        return self._node("Slice", x, starts, ends)

    def topk_v2(self, _: Any, x: Any, count: Any) -> tuple[str, str]:
        values = self._node("TopK", x, self._integers(count))
        self._graph.node[-1].output.append(places := f"{values}_places")
        return values, places

    def one_hot(self, options: Any, places: Any, depth: Any, on: Any, off: Any) -> str:
        places = self._node("Cast", places, to=onnx.TensorProto.INT64)
        values = np.stack([self._values(off), self._values(on)])
        return self._node("OneHot", places, self._integers(depth), values, axis=options.axis)
