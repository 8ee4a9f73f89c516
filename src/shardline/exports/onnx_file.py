"""Converts a frozen TensorFlow graph to ONNX, in operations that OpenCV 4 can run too."""

from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from tf2onnx import optimizer, tfonnx

from shardline.exports.converting import Graph

_OPSET = 17
_FUNCTIONS = ("Sqrt", "Exp", "Log", "Abs", "Relu", "Neg", "Reciprocal", "Clip")
_FEWEST_BYTES_SET_ASIDE = 1 << 16
_OPTIMIZERS = (
    *("optimize_transpose", "fold_constants", "reshape_optimizer"),
    *("remove_identity", "remove_back_to_back"),
)
"""Each of tf2onnx's optimizers copies the graph. The others have nothing to do here, or leave what
OpenCV 4 fails on: arithmetic on shapes, and biases that layers share."""


def convert(source: Graph) -> Any:
    """Returns the graph as an `onnx.ModelProto`. The graph loses its large matrices.

    tf2onnx copies its graph many times. So the matrices go through it as inputs, and get their
    values back at the end.
    """
    matrices = _set_matrices_aside(source.definition)
    names = {tensor.name: tensor.op.name for tensor in (source.input, *source.outputs)}
    first, *others = names
    with tf.Graph().as_default() as light:
        tf.import_graph_def(source.definition, name="")
    rewrites = {"Erfc": _erfc, "IsFinite": _is_finite, "OneHot": _one_hot}
    converted = tfonnx.process_tf_graph(
        light,
        opset=_OPSET,
        input_names=[first, *matrices],
        output_names=others,
        tensors_to_rename=names,
        custom_op_handlers={name: (rewrite, []) for name, rewrite in rewrites.items()},
    )
    wanted = {name: optimizer._get_optimizers()[name] for name in _OPTIMIZERS}
    converted = optimizer.optimize_graph(converted, False, wanted)
    _apply_functions_to_columns(converted)
    model = converted.make_model("Shardline")
    for given in [one for one in model.graph.input if one.name in matrices]:
        model.graph.input.remove(given)
        values = onnx.numpy_helper.from_array(matrices.pop(given.name), given.name)
        model.graph.initializer.append(values)
    return model


def _set_matrices_aside(definition: Any) -> dict[str, Any]:
    """Turns each large constant matrix into a placeholder, and returns the values by name."""
    matrices = {}
    for node in (node for node in definition.node if node.op == "Const"):
        tensor = node.attr["value"].tensor
        if len(tensor.tensor_shape.dim) == 2 and tensor.ByteSize() >= _FEWEST_BYTES_SET_ASIDE:
            matrices[f"{node.name}:0"] = tf.make_ndarray(tensor)
            node.op = "Placeholder"
            node.attr["shape"].shape.CopyFrom(tensor.tensor_shape)
            del node.attr["value"]
    return matrices


def _apply_functions_to_columns(graph: Any) -> None:
    """Gives a second axis to each vector that a function is applied to, as OpenCV 4 requires."""
    column, flat = (graph.make_const(f"shape/{len(s)}", np.array(s)) for s in ([-1, 1], [-1]))
    for node in list(graph.get_nodes()):
        if node.type in _FUNCTIONS and graph.get_rank(node.output[0]) == 1:
            graph.insert_new_node_on_input(node, "Reshape", [node.input[0], column.output[0]])
            result = graph.make_node("Reshape", [node.output[0], flat.output[0]])
            graph.insert_node_on_output(result, node.output[0])
            graph.set_shape(node.output[0], [-1, 1])


def _replace(graph: Any, node: Any, operation: str, *inputs: Any) -> Any:
    node.type = operation
    node.attr.clear()
    graph.replace_inputs(node, [given.output[0] for given in inputs])
    return node


def _erfc(graph: Any, node: Any, name: str, _: object) -> Any:
    """Rewrites Erfc, which GELU uses and ONNX lacks, as `1 - erf(x)`."""
    one = graph.make_const(f"{name}/one", np.ones((), np.float32))
    return _replace(graph, node, "Sub", one, graph.make_node("Erf", [node.input[0]]))


def _is_finite(graph: Any, node: Any, name: str, _: object) -> Any:
    """Rewrites IsFinite, which log-sum-exp uses, as `abs(x) < max`."""
    largest = graph.make_const(f"{name}/largest", np.array(np.finfo(np.float32).max))
    return _replace(graph, node, "Less", graph.make_node("Abs", [node.input[0]]), largest)


def _one_hot(graph: Any, node: Any, name: str, _: object) -> Any:
    """Rewrites a OneHot along the last axis as `relu(1 - abs(index - range))`."""
    depth = node.inputs[1].get_tensor_value()
    numbers = graph.make_const(f"{name}/range", np.arange(depth, dtype=np.float32))
    one = graph.make_const(f"{name}/one", np.ones((), np.float32))
    shape = graph.make_const(
        f"{name}/shape", np.array([*graph.get_shape(node.input[0]), 1], np.int64)
    )
    indices = graph.make_node("Cast", [node.input[0]], {"to": onnx.TensorProto.FLOAT})
    column = graph.make_node("Reshape", [indices.output[0], shape.output[0]])
    apart = graph.make_node(
        "Abs", graph.make_node("Sub", [column.output[0], numbers.output[0]]).output
    )
    return _replace(graph, node, "Relu", graph.make_node("Sub", [one.output[0], apart.output[0]]))
