"""Small networks that are trained from scratch. Each maps pixels in 0 to 255 to features."""

import math
from typing import Any

from keras import layers


def _convolution(x: Any, filters: int, kernel: int, stride: int = 1) -> Any:
    x = layers.Conv2D(filters, kernel, stride, padding="same", use_bias=False)(x)
    # Keras's momentum of 0.99 needs hundreds of steps to settle; a small dataset has fewer.
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))


def convnet(images: Any) -> Any:
    """Strided convolutions, as many as it takes to bring the image down to at most 7 × 7."""
    x = _convolution(
        layers.Rescaling(1 / 127.5, -1)(images), 32, 3, 2 if images.shape[1] > 64 else 1
    )
    for depth in range(max(1, math.ceil(math.log2(x.shape[1] / 7)))):
        x = _convolution(x, min(256, 64 << depth), 3, 2)
    x = _convolution(x, 64, 3)
    x = layers.Dense(128, use_bias=False)(layers.Flatten()(x))
    return layers.Dropout(0.3)(layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x)))


def squeezenet(images: Any) -> Any:
    """SqueezeNet 1.1 (Iandola et al., 2016), with batch norm so that it trains from scratch."""
    x = _convolution(layers.Rescaling(1 / 127.5, -1)(images), 64, 3, 2)
    for stage in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = layers.MaxPooling2D(3, 2, padding="same")(x)
        for width in stage:
            x = _convolution(x, width, 1)
            x = layers.Concatenate()([_convolution(x, 4 * width, kernel) for kernel in (1, 3)])
    return layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(x))
