"""`decoding`'s resize as TensorFlow operations, rounding as OpenCV does.

A difference of one level would matter: the JPEG encoder that follows turns it into other artefacts.
"""

from typing import Any

import tensorflow as tf

from shardline.imaging import stored_form

_ONE = 2048
"""OpenCV's bilinear weights have eleven bits."""


def resize(pixels: Any, size: Any) -> Any:
    """Shrinks uint8 pixels to `size`, which is a height and a width."""
    ratio = tf.cast(tf.shape(pixels)[1] / size[1], tf.float64)

    def by_area() -> Any:
        return tf.saturate_cast(tf.image.resize(pixels, size, "area") + 0.5, tf.uint8)

    def by_sampling() -> Any:
        weight = tf.maximum(stored_form.blur_weight(ratio), 0)
        return _bilinear(_blurred(pixels, weight), size)

    return tf.cond(ratio > stored_form.AREA_ABOVE, by_area, by_sampling)


def _blurred(pixels: Any, weight: Any) -> Any:
    side, middle = tf.cast(weight, tf.float32), tf.cast(1 - 2 * weight, tf.float32)
    x = tf.pad(tf.cast(pixels, tf.float32), [(1, 1), (1, 1), (0, 0)], "REFLECT")
    x = middle * x[:, 1:-1] + side * (x[:, :-2] + x[:, 2:])
    return tf.cast(tf.round(middle * x[1:-1] + side * (x[:-2] + x[2:])), tf.int32)


def _bilinear(values: Any, size: Any) -> Any:
    def neighbours(values: Any, axis: int) -> list[tuple[Any, Any]]:
        length = tf.shape(values)[axis]
        centres = tf.range(size[axis], dtype=tf.float64) + 0.5
        places = tf.cast(centres * (length / size[axis]) - 0.5, tf.float32)
        before = tf.floor(places)
        shares = (1 - (places - before), places - before)
        return [
            (
                tf.gather(
                    values,
                    tf.clip_by_value(tf.cast(before, tf.int32) + step, 0, length - 1),
                    axis=axis,
                ),
                tf.reshape(
                    tf.cast(tf.round(share * _ONE), tf.int32), (-1, 1) if axis else (-1, 1, 1)
                ),
            )
            for step, share in enumerate(shares)
        ]

    across = sum(near * weight for near, weight in neighbours(values, 1)) // 16
    down = sum(near * weight // 65_536 for near, weight in neighbours(across, 0))
    return tf.cast((down + 2) // 4, tf.uint8)
