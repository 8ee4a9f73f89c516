"""Train your own Keras model on Shardline's shards.

shardline shard photos/
python examples/keras_fit.py shardline-root
"""

import sys

import keras
from keras import layers

import shardline


def main(root: str, epochs: int = 5) -> float:
    info = shardline.info(root)
    model = keras.Sequential(
        [
            keras.Input((info["image_size"], info["image_size"], 3)),
            layers.Rescaling(1 / 127.5, -1),  # Batches are uint8, from 0 to 255.
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.Conv2D(64, 3, strides=2, activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(len(info["classes"])),
        ]
    )
    model.compile(
        "adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
    )
    model.fit(
        shardline.load(root, "train", batch_size=32),
        validation_data=shardline.load(root, "validation", batch_size=32),
        epochs=epochs,
        shuffle=False,  # The feed shuffles.
    )
    _, accuracy = model.evaluate(shardline.load(root, "test", batch_size=32))
    return float(accuracy)


if __name__ == "__main__":
    print(f"Test accuracy: {main(sys.argv[1]):.1%}")
