"""Keras networks as graphs whose weights are constants, and those as LiteRT or ONNX files."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow.lite.python import convert

from shardline import tasks
from shardline.base.errors import ShardlineError, first_line
from shardline.imaging.colour import Pixels
from shardline.inference.extractor import Extractor, Interpreters
from shardline.inference.out_of_distribution import DistanceModel
from shardline.inference.runtimes import LiteModel
from shardline.nn import pooling
from shardline.nn.losses import Tensor
from shardline.nn.networks import Network
from shardline.records.features import POOLED_ONLY, FeatureLayout
from shardline.records.models import Description
from shardline.registry import models

_TOLERANCE = 2e-3
_OF_THE_HEAD = [
    *("MEAN", "STRIDED_SLICE", "RESHAPE", "FULLY_CONNECTED", "SOFTMAX", "LOGISTIC"),
    *("SUB", "SQUARE", "SUM", "SQRT"),
]


class Unconvertible(ShardlineError):
    """The network has operations that LiteRT lacks, or does otherwise."""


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


def _converter(source: Graph) -> Any:
    return tf.compat.v1.lite.TFLiteConverter(source.definition, [source.input], source.outputs)


def to_litert(source: Graph, bits: int = 32, for_any_runtime: bool = False) -> bytes:
    """Without `for_any_runtime` it is seconds quicker, but needs a LiteRT of 2023 or later."""
    converter = _converter(source)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if bits < 32 else []
    converter.target_spec.supported_types = [tf.float16] if bits == 16 else []
    converter._experimental_use_buffer_offset = not for_any_runtime
    return bytes(converter.convert())


def to_integers(source: Graph, images: list[Pixels]) -> bytes:
    """For LiteRT, from uint8 pixels on, with ranges that suit these images.

    The head stays in float. It is little work, and 8 bits would blur its probabilities.
    """
    spanning = images[0].copy()  # So that one step of the input is one level.
    spanning[0, :2] = [[0], [255]]
    converter = _converter(source)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: (
        [np.float32(pixels[None])] for pixels in (spanning, *images)
    )
    converter._experimental_calibrate_only = True
    return bytes(
        convert.mlir_quantize(
            converter.convert(), denylisted_ops=_OF_THE_HEAD, input_data_type=tf.uint8
        )
    )


def _checked(source: Callable[[], Graph], sample: Any, name: str, expected: Any) -> bytes:
    """A graph for LiteRT, if its output of this name for the sample starts as expected."""
    try:
        content = to_litert(source())
        output = Interpreters(content)(sample)[name][: len(expected)]
    except Exception as error:  # The converter fails in many ways.
        raise Unconvertible(f"LiteRT cannot run this network: {first_line(error)}") from error
    # A sigmoid's probabilities may all be nearly 0.
    if not np.linalg.norm(output - expected) <= _TOLERANCE * np.linalg.norm(expected) + 1e-5:
        raise Unconvertible("LiteRT does not answer as TensorFlow does for this network.")
    return content


def _noise(backbone: Any) -> Any:
    return np.random.default_rng(0).integers(0, 256, backbone.input_shape[1:]).astype(np.float32)


def with_inner_outputs(backbone: Any) -> Any:
    """From pixels to their `features`, and to the `grid` of patches and any `places` in that."""
    outputs = {"features": backbone.output, **pooling.heat_map_outputs(backbone)}
    return keras.Model(backbone.input, outputs)


def backbone_to_litert(backbone: Any, layout: FeatureLayout = POOLED_ONLY) -> bytes:
    """`with_inner_outputs`, for one image. Raises Unconvertible."""
    pixels = _noise(backbone)

    def source() -> Graph:
        return graph(frozen(with_inner_outputs(backbone)), "pixels", (1, *pixels.shape))

    # Rounding may decide between two patches that are equally unusual.
    expected = layout.pooled(np.asarray(backbone(pixels[None], training=False))[0])
    return _checked(source, pixels, "features", expected)


def backbone_to_integers(backbone: Any, images: list[Pixels]) -> bytes:
    """`to_integers`, from pixels to `features`."""
    network, shape = frozen(backbone), (1, *images[0].shape)
    return to_integers(graph(lambda pixels: {"features": network(pixels)}, "pixels", shape), images)


class Parts:
    """A trained network's two halves, and the spread of its features if it has one."""

    def __init__(
        self, network: Network, description: Description, distance_model: DistanceModel | None
    ) -> None:
        self.network, self.description, self.distance_model = network, description, distance_model
        self.backbone, self.head = network.halves(description.resize_mode.side)
        self.task = tasks.named(description.task, description.thresholds)

    def under_litert(self, backbone: bytes | None = None) -> LiteModel:
        """`backbone` may have been converted already. Raises Unconvertible."""
        about = self.description
        content = backbone or backbone_to_litert(self.backbone, about.layout)
        extractor = Extractor(content, about.resize_mode, about.layout)
        if self.network.backbone:
            files = {models.HEAD_WEIGHTS_FILE: self.network.ensemble().encode()}
            files |= (
                {models.DISTANCE_MODEL_FILE: self.distance_model.encode()}
                if self.distance_model
                else {}
            )
            return LiteModel(about, extractor, files)
        features = Interpreters(content)(_noise(self.backbone))["features"]
        logits = np.asarray(self.head(features[None], training=False))
        head = _checked(
            lambda: graph(self._second_half(), "vector", (1, len(features))),
            features,
            "probabilities",
            self.task.probabilities(logits)[0],
        )
        return LiteModel(about, extractor, {models.HEAD_FILE: head})

    def whole(self, for_litert: bool) -> Graph:
        """From `pixels` to `probabilities`, `distance` and `features`."""
        first, second = frozen(self.backbone), self._second_half()

        def outputs(pixels: Tensor) -> dict[str, Tensor]:
            features = first(pixels)
            answer = second(features)
            if for_litert:  # MediaPipe refuses an output with one axis.
                answer["distance"] = answer["distance"][:, None]
            return answer | {"features": self.description.layout.pooled(features)}

        return graph(outputs, "pixels", (1 if for_litert else None, *self.backbone.input_shape[1:]))

    def _second_half(self) -> Callable[[Tensor], dict[str, Tensor]]:
        head = frozen(self.head)

        def outputs(features: Tensor) -> dict[str, Tensor]:
            chances = self.task.probabilities(tf.cast(head(features), tf.float32), keras.ops)
            return {"probabilities": chances, "distance": self.distance(features)}

        return outputs

    def distance(self, features: Tensor) -> Tensor:
        """Of each row, from the training images."""
        if self.distance_model is None:
            return 0 * features[:, 0]
        return self.distance_model.distances(features, keras.ops)


def to_onnx(source: Graph) -> Any:
    """An `onnx.ModelProto`."""
    from tf2onnx.convert import from_graph_def

    names = {tensor.name: tensor.op.name for tensor in (source.input, *source.outputs)}
    first, *others = names
    model, _ = from_graph_def(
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
