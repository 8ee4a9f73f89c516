"""Builds a model's heads as Keras layers, to be fine-tuned and exported, and reads them back.

Only Keras's own layers and operations are used, so a saved model needs none of our code.
"""

from dataclasses import replace
from typing import Any

import keras

from shardline.heads.ensemble import LINEAR_LAYER, Ensemble
from shardline.nn import variables
from shardline.registry.features import Vectors


def build(ensemble: Ensemble, width: int) -> Any:
    """Returns a Keras model from rows of features of this width to the ensemble's logits."""

    def apply_layer(name: str, arrays: tuple[Vectors, ...], inputs: Any) -> Any:
        layer = keras.layers.Dense(
            arrays[0].shape[1], use_bias=len(arrays) > 1, dtype="float32", name=name
        )
        outputs = layer(inputs)
        variables.assign(layer.weights, list(arrays))
        return outputs

    rows = keras.Input((width,))
    return keras.Model(rows, ensemble.forward(rows, keras.ops, apply_layer), name="head")


def read(model: Any, built_from: Ensemble) -> Ensemble:
    """Returns the ensemble `built_from` with the current weights of its Keras model."""

    def weights(name: str) -> tuple[Vectors, ...]:
        return tuple(variables.read(model.get_layer(name).weights))

    heads = tuple(
        replace(
            head, layers={name: weights(built_from.layer_name(at, name)) for name in head.layers}
        )
        for at, head in enumerate(built_from.heads)
    )
    kernel, bias = weights(LINEAR_LAYER)
    return Ensemble(kernel, bias, heads, built_from.layout)
