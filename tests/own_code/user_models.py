"""Models as a user would write them. They lie outside `tests`, all of which would be hashed."""

import os
import signal
import types

import keras
import tensorflow as tf
from keras import layers


def linear(num_classes, image_size, *extra):
    """No batch norm and no dropout, so the number of replicas cannot matter."""
    return keras.Sequential(
        [
            keras.Input((image_size, image_size, 3)),
            layers.Rescaling(1 / 255),
            layers.Flatten(),
            *extra,
            layers.Dense(num_classes, kernel_regularizer="l2"),
        ]
    )


def with_dropout(num_classes, image_size):
    return linear(num_classes, image_size, layers.BatchNormalization(), layers.Dropout(0.5))


def fragile(num_classes, image_size):
    """`with_dropout`, but it signals its own process at the step that STOP="signal step" names."""
    model = with_dropout(num_classes, image_size)
    name, step = os.environ.get("STOP", "SIGTERM 0").split()
    steps, dropout = [], model.layers[3]
    call = dropout.call

    def count():
        steps.append(1)
        if len(steps) == int(step):
            os.kill(os.getpid(), signal.Signals[name])

    def counting(inputs, training=False):
        if training:
            tf.py_function(count, [], [])
        return call(inputs, training=training)

    dropout.call = counting
    return model


def exploding(num_classes, image_size):
    return linear(num_classes, image_size, layers.Rescaling(float("inf")))


def with_softmax(num_classes, image_size):
    return keras.Sequential([linear(num_classes, image_size), layers.Softmax()])


def wrong_width(num_classes, image_size):
    return linear(num_classes + 1, image_size)


def sorting(num_classes, image_size):
    """Its features are each colour's levels in order, which a crop or a mirror hardly changes."""
    images = keras.Input((image_size, image_size, 3))
    levels = layers.Reshape((-1, 3))(layers.Rescaling(1 / 32, -4)(images))
    features = layers.Flatten()(keras.ops.sort(levels, axis=1)[:, 18::36])
    return keras.Model(images, layers.Dense(num_classes, kernel_initializer="zeros")(features))


class WithoutConfig(keras.Model):
    def __init__(self, num_classes, image_size):
        super().__init__()
        self.inner = linear(num_classes, image_size)

    def call(self, images):
        return self.inner(images)


class Subclassed(WithoutConfig):
    def get_config(self):
        return {}


def with_closure(num_classes, image_size):
    options = types.SimpleNamespace(scale=2.0)
    return linear(num_classes, image_size, layers.Lambda(lambda x: x * options.scale))


def lopsided(num_classes, image_size):
    """One huge and useless input leaves 8 bits no room for the others."""
    images = keras.Input((image_size, image_size, 3))
    pixels = layers.Flatten()(layers.Normalization(mean=0.0, variance=255.0**2)(images))
    with_giant = keras.ops.concatenate([pixels, pixels[:, :1] + 1e5], 1)
    passing = layers.Dense(pixels.shape[1], kernel_initializer="identity", trainable=False)
    return keras.Model(images, layers.Dense(num_classes)(passing(with_giant)))


def centred(num_classes, image_size):
    """A linear model that starts from nothing, and learns in a few steps."""
    return keras.Sequential(
        [
            keras.Input((image_size, image_size, 3)),
            layers.Rescaling(1 / 127.5, -1),
            layers.Flatten(),
            layers.Dense(num_classes, kernel_initializer="zeros"),
        ]
    )


def beyond_litert(num_classes, image_size):
    """LiteRT has no inverse error function."""
    images = keras.Input((image_size, image_size, 3))
    pixels = keras.ops.erfinv(layers.Flatten()(layers.Rescaling(1 / 160, -0.8)(images)))
    return keras.Model(images, layers.Dense(num_classes)(pixels))
