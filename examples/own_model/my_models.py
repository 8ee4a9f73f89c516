"""Your own model. From this folder:

shardline run photos/ --set model.name=my_models:small
"""

import keras
from keras import layers


def small(num_classes: int, image_size: int) -> keras.Model:
    """Takes pixels from 0 to 255, and returns logits."""
    return keras.Sequential(
        [
            keras.Input((image_size, image_size, 3)),
            layers.Resizing(8, 8),
            layers.Rescaling(1 / 255),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dense(num_classes),
        ]
    )
