"""The interface of a head, which turns some of a backbone's named features into logits."""

import abc
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from shardline.base.array_ops import Array, Ops
from shardline.heads.loss import Loss
from shardline.records.features import NamedFeatures
from shardline.registry.features import Vectors, moments, product
from shardline.table.columnar import Rows
from shardline.tasks.answers import Targets

Dense = Callable[[str, Array], Array]
"""Applies the head's dense layer of this name along the last axis of an array."""

_STD_SAMPLE = 256


@dataclass(frozen=True)
class TrainingSet:
    """The images that heads are fitted to. Many threads may fit heads to it at once."""

    features: NamedFeatures
    rows: Rows
    """The rows of the features that are to be learnt from."""
    labels: Targets
    """One for each of `rows`."""
    classes: int
    loss: Loss
    texts: Vectors | None = None
    """Each class's text embedding, for a head that needs `TEXT_ALIGNED`."""
    _standardised: dict[str, tuple[Vectors, Vectors, Vectors]] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def standardised(self, name: str) -> tuple[Vectors, Vectors, Vectors]:
        """Returns a feature of `rows` with standardised channels, and their mean and deviation."""
        with self._lock:
            if name not in self._standardised:
                values = self.features[name][self.rows]
                mean, std = moments(values[:_STD_SAMPLE].reshape(-1, values.shape[-1]))
                values -= mean
                values /= std
                self._standardised[name] = values, mean, std
        return self._standardised[name]


@dataclass(frozen=True)
class Head(abc.ABC):
    """A head whose weights are dense layers. Subclass it to add a kind of head.

    `forward` is written once. It answers under NumPy, and it builds the Keras layers that are
    fine-tuned and exported.
    """

    name: ClassVar[str]
    needs: ClassVar[tuple[str, ...]]
    """The features that it reads. It is tried on any backbone that has them."""

    layers: dict[str, tuple[Vectors, ...]]
    """By name, each layer's kernel and perhaps its bias. The logits are linear in the last one."""

    @abc.abstractmethod
    def forward(self, features: NamedFeatures, dense: Dense, ops: Ops) -> Array:
        """Returns the logits, images × classes, using only `dense` and the functions of `ops`."""

    @classmethod
    @abc.abstractmethod
    def fit(cls, data: TrainingSet, weights: Vectors, seed: int) -> tuple[Self, Vectors]:
        """Fits a head, and returns it with a bias for each class.

        `weights` says how much each of `data.rows` counts. Those with 0 are held out.
        """

    def patch_contributions(self, features: NamedFeatures) -> Vectors | None:
        """Returns what each of one image's `patches` adds to each logit, if it reads those."""
        return None

    def dense(self, layer: str, inputs: Vectors) -> Vectors:
        """Applies one of its layers under NumPy."""
        return dense_in_numpy(self.layers[layer], inputs)

    def scaled(self, factor: float) -> Self:
        """Returns the head whose logits are these times a factor."""
        *_, last = self.layers
        arrays = tuple(np.asarray(array * factor, np.float32) for array in self.layers[last])
        return replace(self, layers=self.layers | {last: arrays})


def dense_in_numpy(arrays: tuple[Vectors, ...], inputs: Vectors) -> Vectors:
    """Applies a kernel, and a bias if there is one, along the last axis of some images' array."""
    kernel, *bias = arrays
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = product(rows, kernel) if len(inputs) == 1 else rows @ kernel
    return np.asarray(sum(bias, outputs).reshape(*inputs.shape[:-1], kernel.shape[1]))
