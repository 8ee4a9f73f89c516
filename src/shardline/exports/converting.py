"""Converts Keras networks to frozen TensorFlow graphs, and those graphs to LiteRT or ONNX."""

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
from shardline.tasks import inspection

_TOLERANCE = 2e-3
_HEAD_OPERATIONS = [
    *("MEAN", "STRIDED_SLICE", "RESHAPE", "FULLY_CONNECTED", "SOFTMAX", "LOGISTIC"),
    *("SUB", "SQUARE", "SUM", "SQRT"),
]


class Unconvertible(ShardlineError):
    """Raised if the network has operations that LiteRT lacks, or computes differently."""


class Graph(NamedTuple):
    """A frozen TensorFlow graph, with one float32 input and named outputs."""

    definition: Any
    input: Tensor
    outputs: list[Tensor]


def freeze(network: Any) -> Callable[[Tensor], Tensor]:
    """Returns the network as a function whose weights are constants, for use in `graph`.

    Freezing a traced function instead would take twice as long.
    """
    for layer in network._flatten_layers():
        # A graph can capture an array, but not an eager tensor such as `Normalization`'s mean.
        attributes = vars(layer).items()
        vars(layer).update({name: v.numpy() for name, v in attributes if isinstance(v, tf.Tensor)})
    kinds = network.trainable_variables, network.non_trainable_variables
    weights = [[variable.numpy() for variable in kind] for kind in kinds]

    def call(inputs: Tensor) -> Tensor:
        constants = tf.nest.map_structure(tf.constant, weights)
        return network.stateless_call(*constants, inputs, training=False)[0]

    return call


def graph(
    function: Callable[[Tensor], Mapping[str, Tensor]], name: str, shape: tuple[int | None, ...]
) -> Graph:
    """Builds a graph of `function`, for an input with this name and shape.

    The outputs are named by the keys of the mapping that the function returns.
    """
    with tf.Graph().as_default() as built:
        given = tf.compat.v1.placeholder(tf.float32, shape, name)
        with tf.name_scope("model"):
            results = function(given)
        outputs = [tf.identity(tensor, title) for title, tensor in results.items()]
    return Graph(built.as_graph_def(), given, outputs)


def _converter(source: Graph) -> Any:
    return tf.compat.v1.lite.TFLiteConverter(source.definition, [source.input], source.outputs)


def to_litert(source: Graph, bits: int = 32, for_any_runtime: bool = False) -> bytes:
    """Returns the graph as a LiteRT file, with weights of 32, 16 or 8 bits.

    Without `for_any_runtime` the conversion is seconds quicker, but the file needs a LiteRT of 2023
    or later.
    """
    converter = _converter(source)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if bits < 32 else []
    converter.target_spec.supported_types = [tf.float16] if bits == 16 else []
    converter._experimental_use_buffer_offset = not for_any_runtime
    return bytes(converter.convert())


def to_integers(source: Graph, images: list[Pixels]) -> bytes:
    """Returns the graph as an integer-quantised LiteRT file that takes uint8 pixels.

    `images` calibrate the ranges of the activations. The head stays in float: it is little work,
    and 8 bits would make its probabilities imprecise.
    """
    full_range = images[0].copy()  # Spans 0 to 255, so that the input's scale is exactly 1.
    full_range[0, :2] = [[0], [255]]
    converter = _converter(source)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: (
        [np.float32(pixels[None])] for pixels in (full_range, *images)
    )
    converter._experimental_calibrate_only = True
    return bytes(
        convert.mlir_quantize(
            converter.convert(), denylisted_ops=_HEAD_OPERATIONS, input_data_type=tf.uint8
        )
    )


def _convert_and_verify(
    source: Callable[[], Graph], sample: Any, name: str, expected: Any
) -> bytes:
    """Converts a graph to LiteRT, and verifies the result on one sample input.

    Raises Unconvertible unless the first values of the output `name` are close to `expected`.
    """
    try:
        content = to_litert(source())
        output = Interpreters(content)(sample)[name][: len(expected)]
    except Exception as error:  # The converter fails in many ways.
        raise Unconvertible(f"LiteRT cannot run this network: {first_line(error)}") from error
    # The absolute term is needed because a sigmoid's probabilities may all be nearly 0.
    if not np.linalg.norm(output - expected) <= _TOLERANCE * np.linalg.norm(expected) + 1e-5:
        raise Unconvertible("LiteRT does not answer as TensorFlow does for this network.")
    return content


def _random_image(backbone: Any) -> Any:
    return np.random.default_rng(0).integers(0, 256, backbone.input_shape[1:]).astype(np.float32)


def with_inner_outputs(backbone: Any) -> Any:
    """Returns the backbone as a Keras model that also outputs what heat maps need.

    The outputs are `features` and, if the backbone has them, the `grid` of patch tokens and the
    `places` of the selected patches in that grid.
    """
    outputs = {"features": backbone.output, **pooling.heat_map_outputs(backbone)}
    return keras.Model(backbone.input, outputs)


def backbone_to_litert(backbone: Any, layout: FeatureLayout = POOLED_ONLY) -> bytes:
    """Converts a backbone to a LiteRT file that takes one image. Raises Unconvertible.

    The file has the outputs of `with_inner_outputs`.
    """
    pixels = _random_image(backbone)

    def source() -> Graph:
        return graph(freeze(with_inner_outputs(backbone)), "pixels", (1, *pixels.shape))

    # Compare only the pooled embedding: rounding may break a tie between two patches differently.
    expected = layout.pooled(np.asarray(backbone(pixels[None], training=False))[0])
    return _convert_and_verify(source, pixels, "features", expected)


def backbone_to_integers(backbone: Any, images: list[Pixels]) -> bytes:
    """Converts a backbone to an integer-quantised LiteRT file, calibrated on `images`."""
    network, shape = freeze(backbone), (1, *images[0].shape)
    return to_integers(graph(lambda pixels: {"features": network(pixels)}, "pixels", shape), images)


class Parts:
    """A trained network split into backbone and head, with its out-of-distribution model if any."""

    def __init__(
        self, network: Network, description: Description, distance_model: DistanceModel | None
    ) -> None:
        self.network, self.description, self.distance_model = network, description, distance_model
        self.backbone, self.head = network.halves(description.resize_mode.side)
        self.task = tasks.named(description.task, description.thresholds)

    def under_litert(self, backbone: bytes | None = None) -> LiteModel:
        """Returns the model as a LiteRT runtime. Raises Unconvertible.

        `backbone` is the backbone's LiteRT file, if it has been converted already.
        """
        description = self.description
        content = backbone or backbone_to_litert(self.backbone, description.layout)
        extractor = Extractor(content, description.resize_mode, description.layout)
        if self.network.backbone:
            files = {models.HEAD_WEIGHTS_FILE: self.network.ensemble().encode()}
            files |= (
                {models.DISTANCE_MODEL_FILE: self.distance_model.encode()}
                if self.distance_model
                else {}
            )
            return LiteModel(description, extractor, files)
        features = Interpreters(content)(_random_image(self.backbone))["features"]
        logits = np.asarray(self.head(features[None], training=False))
        head = _convert_and_verify(
            lambda: graph(self._head_function(), "vector", (1, len(features))),
            features,
            "probabilities",
            self.task.probabilities(logits)[0],
        )
        return LiteModel(description, extractor, {models.HEAD_FILE: head})

    def whole(self, for_litert: bool) -> Graph:
        """Returns one graph from `pixels` to `probabilities`, `distance` and `features`.

        A model with a normal class also gives `anomaly_score`.
        """
        first, second = freeze(self.backbone), self._head_function()

        def outputs(pixels: Tensor) -> dict[str, Tensor]:
            features = first(pixels)
            answer, later = second(features), {}
            if rule := self.description.inspection:
                answer["probabilities"], later["anomaly_score"] = inspection.apply(
                    rule,
                    self.description.classes,
                    answer["probabilities"],
                    answer.pop("from_good_parts"),
                    keras.ops,
                )
            answer |= {"features": self.description.layout.pooled(features), **later}
            if for_litert:  # MediaPipe refuses an output with one axis.
                answer |= {name: t[:, None] for name, t in answer.items() if len(t.shape) == 1}
            return answer

        return graph(outputs, "pixels", (1 if for_litert else None, *self.backbone.input_shape[1:]))

    def _head_function(self) -> Callable[[Tensor], dict[str, Tensor]]:
        head = freeze(self.head)

        def outputs(features: Tensor) -> dict[str, Tensor]:
            probabilities = self.task.probabilities(tf.cast(head(features), tf.float32), keras.ops)
            found = {"probabilities": probabilities, "distance": self.distance(features)}
            if self.description.inspection:
                found["from_good_parts"] = self.from_good_parts(features)
            return found

        return outputs

    def distance(self, features: Tensor) -> Tensor:
        """Returns each row's out-of-distribution score, or zeros if there is no distance model."""
        if self.distance_model is None:
            return 0 * features[:, 0]
        return self.distance_model.distances(features, keras.ops)

    def from_good_parts(self, features: Tensor) -> Tensor:
        """Returns each row's distance from the good parts, for a model with a normal class."""
        assert self.distance_model
        return self.distance_model.from_good_parts(features, self.description.layout, keras.ops)
