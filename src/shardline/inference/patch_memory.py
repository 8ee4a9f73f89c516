"""A memory of good parts' patches, and an image's distance from it.

The method is that of PatchCore (Roth et al., 2022) and AnomalyDINO (Damm et al., 2025).
"""

from typing import NamedTuple

from shardline.base.array_ops import NUMPY, Array, Ops
from shardline.records.features import ALL_PATCHES, POOLED, FeatureLayout
from shardline.registry.features import Vectors

_FARTHEST = 3
"""The number of an image's patches whose distances are averaged."""


def patches_of(rows: Array, layout: FeatureLayout, ops: Ops = NUMPY) -> Array:
    """Returns the patches in rows of features as unit vectors: images × patches × channels.

    Where a backbone gives no patches, an image's pooled embedding is its only patch.
    """
    features = layout.split(rows, ops)
    patches = features[ALL_PATCHES] if ALL_PATCHES in layout.names else features[POOLED][:, None]
    return patches / ops.sqrt(ops.sum(ops.square(patches), 2, keepdims=True) + 1e-12)


class PatchMemory(NamedTuple):
    """Some patches of good parts, projected onto their principal axes.

    What lies outside those axes is taken to be orthogonal between any two patches. So it adds its
    whole length to a distance, and a patch of an unseen kind is not projected out of sight.
    """

    centre: Vectors
    axes: Vectors
    """Channels × axes."""
    points: Vectors
    """Axes × remembered patches."""
    half_squares: Vectors
    """Half of each remembered patch's squared distance from `centre`, over all channels."""

    def project(self, patches: Array, ops: Ops = NUMPY) -> tuple[Array, Array]:
        """Returns patches × channels in the form of `points` (transposed) and `half_squares`."""
        centred = patches - self.centre
        return ops.matmul(centred, self.axes), ops.sum(ops.square(centred), 1) / 2

    def nearest(self, points: Array, half_squares: Array, ops: Ops = NUMPY) -> Array:
        """Returns the cosine distance from each projected patch to the nearest remembered one."""
        closeness = ops.matmul(points, self.points)
        closeness -= self.half_squares
        return half_squares - ops.max(closeness, 1)

    def patch_distances(self, patches: Array, ops: Ops = NUMPY) -> Array:
        """Returns the distances of what `patches_of` returns, as images × patches."""
        _, count, channels = patches.shape
        projected = self.project(ops.reshape(patches, (-1, channels)), ops)
        return ops.reshape(self.nearest(*projected, ops), (-1, count))


def image_distances(patch_distances: Array, ops: Ops = NUMPY) -> Array:
    """Returns each image's distance from the good parts: the mean over its farthest patches."""
    return ops.mean(ops.top_k(patch_distances, min(_FARTHEST, patch_distances.shape[1]))[0], 1)
