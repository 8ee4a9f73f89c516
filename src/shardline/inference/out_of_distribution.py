"""Out-of-distribution scores: how far an image's features lie from the training images'."""

import io
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from shardline.base.array_ops import NUMPY, Array, Ops
from shardline.inference import patch_memory
from shardline.inference.patch_memory import PatchMemory
from shardline.records.features import FeatureLayout
from shardline.registry.features import Vectors, principal_axes, product
from shardline.table.columnar import Digests, Rows

FALSE_ALARMS = 0.04
"""The share of in-distribution images whose distance exceeds the limit."""
MOST_FITTED = 20_000

_AXES = 128
"""The number of principal axes that get a variance of their own. All other directions share one."""
_SHRINKAGE = 0.1
"""The share of the mean variance that is added in every direction, so that no variance is zero."""
_FEWEST_PER_CLASS = 3
_MEMORY_PREFIX = "memory_"


class DistanceModel(NamedTuple):
    """The out-of-distribution model: a Gaussian for each class, all with the same covariance.

    An image is unfamiliar if its Mahalanobis distance to the nearest class is large. It also is if
    it lies between the classes, as a new kind of photo often does. That shows in the angle between
    the image and its nearest class, seen from the mean of the classes.
    """

    mean: Vectors
    axes: Vectors | None = None
    """Features × principal axes, scaled so that whitening subtracts `centred @ axes @ axes.T`."""
    whitening: Vectors | None = None
    """The whole whitening matrix, in a stored model that has no `axes`."""
    class_means: Vectors | None = None
    """Classes × features, whitened. None if all images are taken for one class."""
    angle_scale: Vectors | None = None
    """The intercept and the slope that turn the angle's cosine into a log distance."""
    memory: PatchMemory | None = None
    """The good parts' patches, if the model has a normal class."""
    memory_owners: Digests | None = None
    """The id of the image that each of those patches is from, so that it can be erased."""

    @classmethod
    def fit(cls, vectors: Vectors, labels: Rows | None = None) -> Self:
        """Fits the Gaussians to the first `MOST_FITTED` vectors, which must be in random order.

        `labels` has a number for each vector. Rare labels are treated as one class.
        """
        sample = np.asarray(vectors[:MOST_FITTED], np.float32)
        numbers = np.zeros(len(sample), int) if labels is None else labels[:MOST_FITTED]
        numbers = np.where(np.bincount(numbers)[numbers] < _FEWEST_PER_CLASS, -1, numbers)
        kinds, numbers = np.unique(numbers, return_inverse=True)
        means = np.stack([sample[numbers == kind].mean(0) for kind in range(len(kinds))])
        centred = sample - means[numbers]
        variances, axes = principal_axes(centred, _AXES)
        width = sample.shape[1]
        total = float(np.einsum("rc,rc->", centred, centred, dtype=np.float64)) / len(sample)
        floor = _SHRINKAGE * total / width + 1e-12
        rest = max(0.0, total - variances.sum()) / max(1, width - len(variances)) + floor
        removed = 1 - np.sqrt(rest / np.maximum(variances + floor, rest))
        model = cls(means.mean(0), (axes * np.sqrt(removed)).astype(np.float32))
        return model._replace(class_means=model._whitened(means)) if len(kinds) > 1 else model

    def with_angle_scale(self, held_out: Vectors) -> Self:
        """Returns the model in which the angle counts as much as the distance, on these vectors."""
        if self.class_means is None:
            return self
        distances, cosines = self._to_nearest_class(self._whitened(held_out), self.class_means)
        logarithms = np.log(distances + 1e-6)
        slope = -logarithms.std() / (cosines.std() + 1e-2)
        intercept = logarithms.mean() - slope * cosines.mean()
        return self._replace(angle_scale=np.array([intercept, slope], np.float32))

    def distances(self, vectors: Array, ops: Ops = NUMPY) -> Array:
        """Returns each row's out-of-distribution score. Columns beyond the fitted are ignored."""
        whitened = self._whitened(vectors, ops)
        if self.class_means is None:
            return _lengths(whitened, ops)
        distances, cosines = self._to_nearest_class(whitened, self.class_means, ops)
        if self.angle_scale is None:
            return distances
        intercept, slope = self.angle_scale.tolist()
        return ops.maximum(distances, ops.exp(ops.minimum(intercept + slope * cosines, 30.0)))

    def from_good_parts(self, rows: Array, layout: FeatureLayout, ops: Ops = NUMPY) -> Array:
        """Returns each row's distance from the good parts. The model must have a `memory`."""
        assert self.memory
        patches = patch_memory.patches_of(rows, layout, ops)
        return patch_memory.image_distances(self.memory.patch_distances(patches, ops), ops)

    def _whitened(self, vectors: Array, ops: Ops = NUMPY) -> Array:
        multiply = product if ops is NUMPY else ops.matmul
        centred = vectors[:, : len(self.mean)] - self.mean
        if self.axes is None:
            assert self.whitening is not None
            return multiply(centred, self.whitening)
        return centred - multiply(multiply(centred, self.axes), self.axes.T)

    @staticmethod
    def _to_nearest_class(whitened: Array, means: Vectors, ops: Ops = NUMPY) -> tuple[Array, Array]:
        """Returns each row's distance to the nearest class's mean, and its cosine with that."""
        multiply = product if ops is NUMPY else ops.matmul
        products = multiply(whitened, means.T)
        closeness = products - np.einsum("kc,kc->k", means, means) / 2
        # Keras's `argmax` has operations that LiteRT and ONNX lack.
        is_nearest = ops.cast(closeness >= ops.max(closeness, 1, keepdims=True), "float32")
        nearest = multiply(is_nearest / ops.sum(is_nearest, 1, keepdims=True), means)
        lengths = _lengths(whitened, ops) * _lengths(nearest, ops) + 1e-12
        return _lengths(whitened - nearest, ops), ops.sum(whitened * nearest, 1) / lengths

    def encode(self) -> bytes:
        """Returns the bytes of an `.npz` file."""
        arrays: dict[str, Any] = self._asdict()
        if memory := arrays.pop("memory"):
            arrays |= {_MEMORY_PREFIX + name: array for name, array in memory._asdict().items()}
        np.savez(file := io.BytesIO(), **{n: a for n, a in arrays.items() if a is not None})
        return file.getvalue()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Reads what `encode` wrote."""
        arrays = dict(np.load(io.BytesIO(data)))
        names = arrays.keys() - cls._fields
        memory = {name.removeprefix(_MEMORY_PREFIX): arrays.pop(name) for name in names}
        return cls(**arrays, memory=PatchMemory(**memory) if memory else None)


def _lengths(rows: Array, ops: Ops) -> Array:
    return ops.sqrt(ops.sum(ops.square(rows), 1))


def limit(distances: npt.NDArray[np.float32]) -> float:
    """Returns the distance above which an image is unfamiliar, given held-out images' distances.

    A small sample says little about the tail, so the limit is at least that of a fitted log-normal
    distribution.
    """
    from shardline.tasks import statistics  # It imports SciPy, which the serving install lacks.

    logarithms = np.log(np.maximum(distances, 1e-6))
    modelled = statistics.prediction_limit(logarithms, FALSE_ALARMS)
    return float(np.exp(max(modelled, np.quantile(logarithms, 1 - FALSE_ALARMS))))
