"""What the loop does on two logical CPUs, each of which is given a batch of its own.

Usage: python -m tests.training.two_replicas
"""

import dataclasses
import json
import tempfile

import keras
import numpy as np
import tensorflow as tf

from shardline import tasks
from shardline.settings import Train
from shardline.training import tensorflow_engine
from shardline.training.checkpoints import Checkpoints
from shardline.training.fit import Fit, Inputs, Phase
from shardline.training.step import Objective, Step
from shardline.training.streams import Feed, FileRange, Stream

DEVICES = tensorflow_engine.connect(Train(accelerator="cpu", replicas=2))
STRATEGY = DEVICES.strategy


def half_precision():
    return [keras.layers.Dense(2, kernel_initializer="zeros", dtype="mixed_float16")]


def loop_of(layers, kind="cpu", batch_size=2):
    with STRATEGY.scope():
        model = keras.Sequential([keras.Input([32]), *layers()])
    devices = dataclasses.replace(DEVICES, kind=kind)
    return devices.compile(Step(model, Objective(tasks.SINGLE_LABEL, batch_size, 100, 0.01)))


def step(loop, first, second):
    rows = tf.data.Dataset.from_tensor_slices((np.float32([[first] * 32, [second] * 32]), [0, 1]))
    batches = STRATEGY.distribute_datasets_from_function(lambda _: rows.batch(1, True).repeat())
    loop.train(iter(batches), 1)


def on_each(variable):
    return [part.numpy().tolist() for part in STRATEGY.experimental_local_results(variable.value)]


def overflow():
    """Only the second replica's gradients are too large for float16, once the loss is scaled."""
    loop = loop_of(half_precision, "gpu")
    step(loop, 0.1, 1000)
    skipped = on_each(loop.step.model.layers[0].kernel)
    step(loop, 0.1, 0.1)
    return {
        "largest after overflow": float(np.abs(skipped).max()),
        "scales": on_each(loop.optimizer.dynamic_scale),
        "updates": int(loop.optimizer.iterations.numpy()),
    }


def underflow():
    """A loss so small that float16 rounds its gradients to zero unless it is scaled."""
    loop = loop_of(half_precision, "gpu", batch_size=2 * 10**8)
    step(loop, 1, -1)
    return float(np.abs(loop.step.model.get_weights()[0]).max())


def dropout_masks():
    loop = loop_of(lambda: [keras.layers.Dropout(0.5), keras.layers.Dense(2)])
    dropout = loop.step.model.layers[0]
    draw = tf.function(lambda: STRATEGY.run(lambda: dropout(tf.ones((1, 32)), training=True)))
    return [
        mask.numpy().tolist()
        for _ in range(2)
        for mask in STRATEGY.experimental_local_results(draw())
    ]


def batch_norm_means():
    """After a fit of one step, in which the replicas saw 1 and 5."""
    loop = loop_of(lambda: [keras.layers.BatchNormalization(momentum=0.0), keras.layers.Dense(2)])
    rows = tf.data.Dataset.from_tensor_slices((np.float32([[1] * 32, [5] * 32]), [0, 1]))
    feed = Feed(
        Stream([FileRange("", 0, 2)], lambda _: rows, lambda r: r, lambda r: r, 128, None),
        None,
        None,
        128,
    )
    with tempfile.TemporaryDirectory() as root:
        checkpoints = Checkpoints(root, f"checkpoints/{'0' * 16}/model", True)
        inputs = Inputs(lambda *_: feed, 2, 0, 2, 0)
        Fit(Phase("Fit", loop, inputs, 1, checkpoints, lambda _: None), DEVICES, Train()).run()
        saved = checkpoints.newest()
    (mean,) = (a for n, a in zip(saved.names, saved.arrays, strict=True) if "moving_mean" in n)
    return [float(mean[0]), *(own[0] for own in on_each(loop.step.model.layers[0].moving_mean))]


if __name__ == "__main__":
    print(
        json.dumps(
            {f.__name__: f() for f in (overflow, underflow, dropout_masks, batch_norm_means)}
        )
    )
