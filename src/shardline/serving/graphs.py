"""A trained network, converted to run without TensorFlow."""

import sys
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from shardline import storage, tasks
from shardline.errors import ShardlineError, first_line
from shardline.models import converting
from shardline.models.network import Network
from shardline.models.novelty import Spread
from shardline.records.exports import Description
from shardline.registry import models
from shardline.serving import keras_file
from shardline.serving.lite import LiteModel
from shardline.tasks.task import Tensor

_TOLERANCE = 2e-3


class Unconvertible(ShardlineError):
    """The network has operations that the other runtime lacks, or does otherwise."""


class Parts:
    """A network's two halves, and the spread of its features if it has one."""

    def __init__(self, network: Network, description: Description, spread: Spread | None) -> None:
        self.description, self._spread = description, spread
        self._backbone, self._head = network.halves(description.framing.side)

    @classmethod
    def of(cls, model: models.Model) -> "Parts":
        """From a stored model's files."""
        file = model.path(models.SPREAD_FILE)
        spread = Spread.decode(storage.read(file)) if model.card.review else None
        return cls(keras_file.load(model), model.description, spread)

    def in_halves(self, backbone: bytes | None = None) -> LiteModel:
        """Checked against the network. `backbone` may have been converted already."""
        shape = (1, self._backbone.output_shape[-1])
        pixels = np.random.default_rng(0).integers(0, 256, self._backbone.input_shape[1:])
        try:
            head = converting.to_litert(converting.graph(self._second_half(), "vector", shape))
            backbone = backbone or converting.backbone_to_litert(self._backbone)
            converted = LiteModel(self.description, backbone, head)
            features = converted.backbone(pixels)["features"]
        except Exception as error:  # The converter fails in many ways.
            raise Unconvertible(f"LiteRT cannot run this network: {first_line(error)}") from error
        expected = np.asarray(self._backbone(np.float32(pixels[None]), training=False))
        logits = np.asarray(self._head(expected, training=False))
        probabilities = converted.head(expected[0])["probabilities"]
        is_alike = np.linalg.norm(features - expected) <= _TOLERANCE * np.linalg.norm(expected)
        gaps = np.abs(probabilities - converted.task.probabilities(logits))
        if not (is_alike and gaps.max() <= _TOLERANCE):
            raise Unconvertible("LiteRT does not answer as TensorFlow does for this network.")
        return converted

    def whole(self, batch_size: int | None) -> converting.Graph:
        """From `pixels` to `probabilities`, `distance` and `features`."""
        first, second = converting.frozen(self._backbone), self._second_half()

        def outputs(pixels: Tensor) -> dict[str, Tensor]:
            features = first(pixels)
            return second(features) | {"features": features}

        return converting.graph(outputs, "pixels", (batch_size, *self._backbone.input_shape[1:]))

    def _second_half(self) -> Callable[[Tensor], dict[str, Tensor]]:
        head, task = converting.frozen(self._head), tasks.named(self.description.task)

        def outputs(features: Tensor) -> dict[str, Tensor]:
            probabilities = task.outputs(head(features), self.description.classes)["probabilities"]
            if self._spread is None:
                return {"probabilities": probabilities, "distance": 0 * features[:, 0]}
            whitened = (features - self._spread.mean) @ self._spread.whitening
            distance = tf.sqrt(tf.reduce_sum(whitened * whitened, 1))
            return {"probabilities": probabilities, "distance": distance}

        return outputs


if __name__ == "__main__":  # See `steps.deploying`.
    stored = models.read(*sys.argv[1:])
    Parts.of(stored).in_halves().write(stored.path(models.SAVED_MODEL))
