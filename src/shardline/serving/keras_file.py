"""A stored model as a Keras network, for what its SavedModel cannot do."""

import keras

from shardline import storage
from shardline.errors import ShardlineError, first_line
from shardline.models import network
from shardline.registry import models
from shardline.settings import Model as ModelSettings
from shardline.settings import catalog


def load(model: models.Model) -> network.Network:
    """A user's own layers need the user's own code."""
    recipe = model.card.recipe
    if recipe.weights:
        import keras_hub  # noqa: F401 - It registers its layers.
    with storage.local_copy(model.path(models.KERAS_FILE)) as path:
        try:
            whole = keras.saving.load_model(path, compile=False)
        except (TypeError, ValueError) as error:
            if catalog.kind(recipe.model) != "user":
                raise ShardlineError(
                    f"{model.path(models.KERAS_FILE)} cannot be read: {first_line(error)}"
                ) from error
            shape = model.card.framing.side, len(model.classes)
            whole = network.build(ModelSettings(name=recipe.model), None, *shape, "float32").whole
            whole.load_weights(path)
    if recipe.mode == "scratch":
        return network.Network(whole)
    return network.Network(whole, whole.get_layer("backbone"), whole.get_layer("head"))
