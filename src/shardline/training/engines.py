"""Starts the engine that the settings and the machine call for."""

import sys
from typing import TYPE_CHECKING

from shardline.base import machine
from shardline.base.errors import InputError
from shardline.recipes import hardware
from shardline.settings import Train

if TYPE_CHECKING:
    from shardline.training.engine import Devices


def connect(settings: Train) -> "Devices":
    """Imports Keras for the engine, and sets up the devices. Call it before Keras is imported."""
    name = hardware.engine(settings)
    hardware.prepare_environment(settings)
    with machine.importing_keras(name):
        import keras

        if keras.config.backend() != name:
            raise InputError(
                f"This process has trained with {keras.config.backend()}, and Keras cannot change "
                f"to {name}. Use one train.engine in each command."
            )
        if name == "tensorflow":
            from shardline.training import tensorflow_engine

            return tensorflow_engine.connect(settings)
        from shardline.training import jax_engine

    if tensorflow := sys.modules.get("tensorflow"):  # It only reads the data, so it gets no GPU.
        tensorflow.config.set_visible_devices([], "GPU")
    return jax_engine.connect(settings)
