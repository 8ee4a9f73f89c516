"""Array operations under the names that `keras.ops` has, so that a formula is written only once.

A function that takes `ops` runs on NumPy arrays when it is given `NUMPY`, and on tensors when it is
given `keras.ops`. Serving can then do without TensorFlow, and still agree with every export.
"""

from typing import Any

import numpy as np

Ops = Any
"""`NUMPY`, or `keras.ops`."""
Array = Any
"""A NumPy array or a tensor, whichever the `Ops` in use works on."""


class _NumPyOps:
    """NumPy's own functions, and those few of `keras.ops` that it lacks."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def cast(x: Array, dtype: str) -> Array:
        return np.asarray(x, dtype)

    @staticmethod
    def relu(x: Array) -> Array:
        return np.maximum(x, 0)

    @staticmethod
    def gelu(x: Array, approximate: bool) -> Array:
        if approximate:
            return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))) / 2
        from scipy.special import ndtr

        return x * ndtr(x)

    @staticmethod
    def sigmoid(x: Array) -> Array:
        return (1 + np.tanh(x / 2)) / 2

    @staticmethod
    def softmax(x: Array) -> Array:
        odds = np.exp(x - x.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    @staticmethod
    def top_k(x: Array, k: int) -> tuple[Array, Array]:
        indices = np.argsort(-x, -1)[..., :k]
        return np.take_along_axis(x, indices, -1), indices

    @staticmethod
    def logsumexp(x: Array, axis: int, keepdims: bool = False) -> Array:
        highest = x.max(axis, keepdims=True)
        total = highest + np.log(np.exp(x - highest).sum(axis, keepdims=True))
        return total if keepdims else total.squeeze(axis)


NUMPY: Ops = _NumPyOps()
