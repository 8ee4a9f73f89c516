"""Reads a LiteRT file as a graph that can be changed, or translated for another runtime."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

_KINDS = {code: name.lower() for name, code in vars(schema.BuiltinOperator).items()}


class Operator(NamedTuple):
    """One operator of a graph. Its inputs and outputs are LiteRT's tensors."""

    kind: str
    """LiteRT's name for it in lower case, or `layer_norm`."""
    options: Any
    inputs: list[Any]
    outputs: list[Any]


def read(content: bytes) -> Any:
    """Parses a LiteRT file into objects that can be changed. The weights are not copied."""
    model = schema.ModelT.InitFromPackedBuf(content)
    for buffer in model.buffers:
        if buffer.offset > 1:  # Its data is stored after the flatbuffer.
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    return model


def operators(model: Any) -> list[Operator]:
    """Returns the operators that the outputs need, in order, with each layer norm as a single one.

    LiteRT has no layer norm, and stores it as eleven elementary operators.
    """
    graph = model.subgraphs[0]
    stored = [
        Operator(
            _KINDS[model.operatorCodes[operator.opcodeIndex].builtinCode],
            operator.builtinOptions,
            [graph.tensors[number] for number in operator.inputs if number >= 0],
            [graph.tensors[number] for number in operator.outputs],
        )
        for operator in graph.operators
    ]
    makers = {tensor: operator for operator in stored for tensor in operator.outputs}
    needed, kept = {graph.tensors[number] for number in graph.outputs}, []
    for operator in reversed(stored):
        if not needed.isdisjoint(operator.outputs):
            kept.append(_layer_norm(operator, makers) or operator)
            needed.update(kept[-1].inputs)
    return kept[::-1]


def _layer_norm(last: Operator, makers: dict[Any, Operator]) -> Operator | None:
    """Returns the layer norm that ends in this operator, if one does.

    Keras computes `x * factor + (-mean * factor + beta)`, where the factor is
    `rsqrt(variance + epsilon) * gamma`. The result's inputs are x, gamma, beta, epsilon and axes.
    """

    def inputs_of(kind: str, tensor: Any) -> list[Any]:
        maker = makers[tensor]
        if maker.kind != kind or getattr(maker.options, "fusedActivationFunction", None):
            raise LookupError(kind)
        return maker.inputs

    with contextlib.suppress(LookupError):
        scaled, shift = inputs_of("add", last.outputs[0])
        x, factor = inputs_of("mul", scaled)
        inverse, gamma = inputs_of("mul", factor)
        variance, epsilon = inputs_of("add", *inputs_of("rsqrt", inverse))
        squares, axes = inputs_of("mean", variance)
        centre, beta = inputs_of("add", shift)
        negated, same_factor = inputs_of("mul", centre)
        (mean,) = inputs_of("neg", negated)
        if (
            same_factor is factor
            and inputs_of("mean", mean) == [x, axes]
            and inputs_of("squared_difference", squares) == [x, mean]
        ):
            return Operator("layer_norm", None, [x, gamma, beta, epsilon, axes], last.outputs)
    return None
