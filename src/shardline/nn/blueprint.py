"""Builds a training's network again, in another precision or in another process."""

from typing import NamedTuple

import keras

from shardline.heads.ensemble import Ensemble
from shardline.nn import networks, variables
from shardline.nn.networks import LocalWeights, Network
from shardline.nn.variables import Arrays
from shardline.settings import Model


class Blueprint(NamedTuple):
    """Everything that a network is built from. Unlike a Keras model, it can always be pickled."""

    root: str
    model: Model
    side: int
    classes: int
    all_patches: bool
    seed: int

    def build(self, weights: LocalWeights, policy: str) -> Network:
        """Builds the seeded network under a Keras dtype policy."""
        # tf.data cannot take a tensor for a seed while the global seed is 0.
        keras.utils.set_random_seed(self.seed + 1)
        shape = self.side, self.classes
        return networks.build(self.model, weights, *shape, policy, self.all_patches)

    def initial_weights(self) -> Arrays:
        """Returns the weights that training starts from."""
        return variables.read(self._in_float32().whole.weights)

    def with_weights(self, heads: Ensemble | None, arrays: Arrays) -> Network:
        """Returns the network in float32 on one device, with what `weights_of` returned."""
        built = self._in_float32()
        built = networks.with_head(built.backbone, heads) if heads else built
        variables.assign(built.whole.weights, arrays)
        return built

    def _in_float32(self) -> Network:
        with networks.local_copies(networks.fetch_weights(self.root, self.model)) as local:
            return self.build(local, "float32")


def weights_of(network: Network) -> tuple[Ensemble | None, Arrays]:
    """Returns a network's heads, if it has a pretrained backbone, and all its weights."""
    return network.ensemble() if network.backbone else None, variables.read(network.whole.weights)
