"""Keras networks as graphs whose weights are constants, and those as LiteRT or ONNX files."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from shardline.tasks.task import Tensor


class Graph(NamedTuple):
    """It has one input, of float32."""

    definition: Any
    input: Tensor
    outputs: list[Tensor]


def frozen(network: Any) -> Callable[[Tensor], Tensor]:
    """For use in `graph`. Freezing a traced function instead would take twice as long."""
    for layer in network._flatten_layers():
        # Such as `Normalization`'s mean. A graph can take in an array, but not an eager tensor.
        held = vars(layer).items()
        vars(layer).update({name: v.numpy() for name, v in held if isinstance(v, tf.Tensor)})
    kinds = network.trainable_variables, network.non_trainable_variables
    weights = [[variable.numpy() for variable in kind] for kind in kinds]

    def call(inputs: Tensor) -> Tensor:
        constants = tf.nest.map_structure(tf.constant, weights)
        return network.stateless_call(*constants, inputs, training=False)[0]

    return call


def graph(
    function: Callable[[Tensor], Mapping[str, Tensor]], name: str, shape: tuple[int | None, ...]
) -> Graph:
    """The input has this name and shape, and the outputs the names that the function gives."""
    with tf.Graph().as_default() as built:
        given = tf.compat.v1.placeholder(tf.float32, shape, name)
        with tf.name_scope("model"):
            results = function(given)
        outputs = [tf.identity(tensor, title) for title, tensor in results.items()]
    return Graph(built.as_graph_def(), given, outputs)


def to_litert(source: Graph, in_eight_bits: bool = False, for_any_runtime: bool = False) -> bytes:
    """Without `for_any_runtime` it is seconds quicker, but needs a LiteRT of 2023 or later."""
    converter = tf.compat.v1.lite.TFLiteConverter(source.definition, [source.input], source.outputs)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if in_eight_bits else []
    converter._experimental_use_buffer_offset = not for_any_runtime
    return bytes(converter.convert())


def backbone_to_litert(network: Any) -> bytes:
    """From one image's `pixels` to its `features`."""
    call, shape = frozen(network), (1, *network.input_shape[1:])
    return to_litert(graph(lambda pixels: {"features": call(pixels)}, "pixels", shape))


def to_onnx(source: Graph) -> Any:
    """An `onnx.ModelProto`."""
    from tf2onnx import convert

    names = {tensor.name: tensor.op.name for tensor in (source.input, *source.outputs)}
    first, *others = names
    model, _ = convert.from_graph_def(
        source.definition,
        input_names=[first],
        output_names=others,
        tensors_to_rename=names,
        opset=17,
        custom_op_handlers={"Erfc": (_erfc_as_erf, [])},
    )
    return model


def _erfc_as_erf(onnx_graph: Any, node: Any, name: str, _: object) -> Any:
    """GELU uses `1 - erf`, which ONNX has no operation for."""
    one = onnx_graph.make_const(f"{name}/one", np.ones((), np.float32))
    erf = onnx_graph.make_node("Erf", [node.input[0]])
    node.type = "Sub"
    onnx_graph.replace_inputs(node, [one.output[0], erf.output[0]])
    return node
