"""Trains a small model on made-up images, to compare devices. It needs no TensorFlow with JAX."""

import time
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from shardline import tasks
from shardline.training.engine import Batches, Devices, Loop
from shardline.training.step import Objective, Step

STEPS = 40
_SIDE, _CLASSES, _BATCHES = 64, 8, 10
_TIMED_SECONDS = 1.0


class Measured(NamedTuple):
    """The loss of each step and, if they were timed, the rates in images per second."""

    losses: list[float]
    with_input: float = 0.0
    without_input: float = 0.0


def _model() -> Any:
    """Returns a model with neither dropout nor batch norm, whose results depend on the devices."""
    convolutions = [layers.Conv2D(width, 3, 2, activation="relu") for width in (16, 32, 64)]
    return keras.Sequential(
        [
            keras.Input((_SIDE, _SIDE, 3)),
            layers.Rescaling(1 / 127.5, -1),
            *convolutions,
            layers.GlobalAveragePooling2D(),
            layers.Dense(_CLASSES, dtype="float32"),
        ]
    )


def _own_images(devices: Devices, batch_size: int) -> Batches:
    """Returns this host's part of some batches of noise, in which each class has its own tint."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, _CLASSES, (_BATCHES, batch_size), np.int32)
    tints = rng.integers(0, 128, (_CLASSES, 1, 1, 3), np.uint8)
    images = rng.integers(0, 128, (*labels.shape, _SIDE, _SIDE, 3), np.uint8) + tints[labels]
    host = devices.cluster
    return devices.cycle(*(np.split(all, host.hosts, 1)[host.index] for all in (images, labels)))


def _steps_per_second(devices: Devices, loop: Loop, batches: Batches) -> float:
    loop.train(batches, _BATCHES)
    started, steps, seconds = time.monotonic(), 0, 0.0
    while seconds < _TIMED_SECONDS:
        loop.train(batches, count := max(_BATCHES, steps))
        steps += count
        (seconds,) = devices.maximum_over_hosts(time.monotonic() - started)
    return steps / seconds


def measure(devices: Devices, batch_size: int, is_timed: bool) -> Measured:
    """Trains from fixed weights on fixed images, in the devices' own precision."""
    keras.utils.set_random_seed(1)
    keras.config.set_dtype_policy(devices.policy)
    try:
        with devices.scope():
            model = _model()
    finally:
        keras.config.set_dtype_policy("float32")
    loop = devices.compile(Step(model, Objective(tasks.SINGLE_LABEL, batch_size, STEPS, 5e-3)))
    batches = _own_images(devices, batch_size)
    losses = [loop.train(batches, 1).loss / batch_size for _ in range(STEPS)]
    if not is_timed:
        return Measured(losses)
    sources = batches, devices.without_input_cost(batches)
    return Measured(losses, *(batch_size * _steps_per_second(devices, loop, s) for s in sources))
