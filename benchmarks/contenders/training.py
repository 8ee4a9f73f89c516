"""Steps per second on a small dense model, with the engine that KERAS_BACKEND names.

Usage: python -m ... ROOT shardline STEPS | ROOT keras STEPS JIT
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import keras

import shardline
from shardline.registry import journal
from shardline.settings import parsing
from shardline.steps.training import train

BATCH, EPOCHS = 32, 3


def dense(num_classes: int, image_size: int) -> Any:
    layers = keras.layers
    hidden = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(32, "relu")]
    return keras.Sequential(
        [keras.Input((image_size, image_size, 3)), *hidden, layers.Dense(num_classes)]
    )


def with_shardline(root: str, steps_per_execution: str) -> float:
    name = "benchmarks.contenders.training:dense"
    settings = {
        "model.name": name,
        "train.augment": "none",
        "train.epochs": EPOCHS,
        "train.batch_size": BATCH,
        "train.engine": keras.config.backend(),
        "train.steps_per_execution": steps_per_execution,
    }
    result = train(journal.start(root, "train", parsing.build(settings), force=True))
    card = json.loads(Path(root, "models", result.model, "model.json").read_text())
    first, *_, last = card["history"]["model"]
    # By the clock from the first epoch's end, so checkpoints and validation count against us.
    return float((last["step"] - first["step"]) / (last["time"] - first["time"]))


def with_keras(root: str, steps_per_execution: int, jit: bool) -> float:
    """On Shardline's own feed, so that only the loops differ."""
    info = shardline.info(root)
    model = dense(len(info["classes"]), info["image_size"])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        "adamw",
        loss,
        metrics=["accuracy"],
        steps_per_execution=steps_per_execution,
        jit_compile=jit,
    )
    ends: list[tuple[int, float]] = []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: ends.append((int(model.optimizer.iterations), time.time()))
    )
    model.fit(
        shardline.load(root, "train", BATCH, augment="none"),
        validation_data=shardline.load(root, "validation", BATCH),
        epochs=EPOCHS,
        callbacks=[clock],
        verbose=0,
    )
    return (ends[-1][0] - ends[0][0]) / (ends[-1][1] - ends[0][1])


if __name__ == "__main__":
    root, name, *options = sys.argv[1:]
    rate = (
        with_keras(root, int(options[0]), options[1] == "jit")
        if name == "keras"
        else with_shardline(root, options[0])
    )
    print(json.dumps({"rate": rate}))
