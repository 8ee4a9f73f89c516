"""How far an image's features lie from those of the training images."""

import io
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

from shardline.base.array_ops import NUMPY, Array, Ops
from shardline.registry.features import Vectors, product

FALSE_ALARMS = 0.02
"""The share of ordinary images that lies beyond the limit."""
MOST_FITTED = 20_000

_SHRINKAGE = 0.1
"""Of the mean variance, added in every direction, so that none seems to have no spread at all."""


class DistanceModel(NamedTuple):
    """One Gaussian for all classes. It needs no labels, and beat the nearest training image."""

    mean: Vectors
    whitening: Vectors

    @classmethod
    def fit(cls, vectors: Vectors) -> Self:
        """From at most `MOST_FITTED` of them, which are in random order."""
        from scipy.linalg import lapack  # Only training needs it, and the serving install lacks it.

        sample = np.asarray(vectors[:MOST_FITTED], np.float32)
        mean = sample.mean(0, np.float64).astype(np.float32)
        centred = sample - mean
        covariance = (centred.T @ centred).astype(np.float64) / len(sample)
        floor = _SHRINKAGE * np.diag(covariance).mean() + 1e-12
        root = np.linalg.cholesky(covariance + floor * np.eye(len(covariance)))
        return cls(mean, np.ascontiguousarray(lapack.dtrtri(root.T)[0], np.float32))

    def distances(self, vectors: Array, ops: Ops = NUMPY) -> Array:
        """Returns each row's Mahalanobis distance. Features past those fitted do not count."""
        centred = vectors[:, : len(self.mean)] - self.mean
        whitened = (product if ops is NUMPY else ops.matmul)(centred, self.whitening)
        return ops.sqrt(ops.sum(ops.square(whitened), 1))

    def encode(self) -> bytes:
        """The bytes of its file. Half of the matrix is zeros."""
        np.savez_compressed(file := io.BytesIO(), mean=self.mean, whitening=self.whitening)
        return file.getvalue()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """The inverse of `encode`."""
        return cls(**np.load(io.BytesIO(data)))


def limit(distances: npt.NDArray[np.float32]) -> float:
    """From images that were held out. A few have no tail, so a log-normal one stands in for it."""
    from scipy import special  # As in `DistanceModel.fit`.

    logarithms, count = np.log(np.maximum(distances, 1e-6)), len(distances)
    deviations = special.stdtrit(count - 1, 1 - FALSE_ALARMS) * (1 + 1 / count) ** 0.5
    modelled = logarithms.mean() + deviations * logarithms.std(ddof=1)
    return float(np.exp(max(modelled, np.quantile(logarithms, 1 - FALSE_ALARMS))))
