"""Out-of-distribution scores: how far an image's features lie from the training images'."""

import io
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

from shardline.base.array_ops import NUMPY, Array, Ops
from shardline.registry.features import Vectors, product

FALSE_ALARMS = 0.02
"""The share of in-distribution images whose distance exceeds the limit."""
MOST_FITTED = 20_000

_SHRINKAGE = 0.1
"""The share of the mean variance that is added in every direction, so that no variance is zero."""


class DistanceModel(NamedTuple):
    """The out-of-distribution model: one Gaussian over the features of all classes.

    It needs no labels, and did better than the distance to the nearest training image.
    """

    mean: Vectors
    whitening: Vectors

    @classmethod
    def fit(cls, vectors: Vectors) -> Self:
        """Fits the Gaussian to the first `MOST_FITTED` vectors, which must be in random order."""
        from scipy.linalg import lapack  # Only training needs it, and the serving install lacks it.

        sample = np.asarray(vectors[:MOST_FITTED], np.float32)
        mean = sample.mean(0, np.float64).astype(np.float32)
        centred = sample - mean
        covariance = (centred.T @ centred).astype(np.float64) / len(sample)
        floor = _SHRINKAGE * np.diag(covariance).mean() + 1e-12
        root = np.linalg.cholesky(covariance + floor * np.eye(len(covariance)))
        return cls(mean, np.ascontiguousarray(lapack.dtrtri(root.T)[0], np.float32))

    def distances(self, vectors: Array, ops: Ops = NUMPY) -> Array:
        """Returns each row's Mahalanobis distance. Columns beyond the fitted ones are ignored."""
        centred = vectors[:, : len(self.mean)] - self.mean
        whitened = (product if ops is NUMPY else ops.matmul)(centred, self.whitening)
        return ops.sqrt(ops.sum(ops.square(whitened), 1))

    def encode(self) -> bytes:
        """Returns the bytes of an `.npz` file. It is compressed, as half of the matrix is zeros."""
        np.savez_compressed(file := io.BytesIO(), mean=self.mean, whitening=self.whitening)
        return file.getvalue()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Reads what `encode` wrote."""
        return cls(**np.load(io.BytesIO(data)))


def limit(distances: npt.NDArray[np.float32]) -> float:
    """Returns the distance above which an image is unfamiliar, given held-out images' distances.

    A small sample says little about the tail, so the limit is at least that of a fitted log-normal
    distribution.
    """
    from scipy import special  # As in `DistanceModel.fit`.

    logarithms, count = np.log(np.maximum(distances, 1e-6)), len(distances)
    deviations = special.stdtrit(count - 1, 1 - FALSE_ALARMS) * (1 + 1 / count) ** 0.5
    modelled = logarithms.mean() + deviations * logarithms.std(ddof=1)
    return float(np.exp(max(modelled, np.quantile(logarithms, 1 - FALSE_ALARMS))))
