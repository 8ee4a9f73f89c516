"""The names and shapes of the features that a model's backbones give for an image."""

import math

from shardline.base.array_ops import NUMPY, Array, Ops
from shardline.records.base import Record

POOLED = "pooled"
"""The pooled embedding, which every backbone has. Whatever compares images goes by this one."""
EARLIER_BLOCKS = "earlier_blocks"
"""The pooled embeddings of some of a vision transformer's earlier blocks, side by side."""
PATCHES = "patches"
"""The tokens of an image's most unusual patches: patches × channels."""

NamedFeatures = dict[str, Array]
"""By name, an array whose first axis is the images."""


class FeatureLayout(Record):
    """Says where each named feature lies in an image's row of features.

    Graphs and the feature store hold one flat row per image, in which the features follow each
    other in the order of `shapes`. `POOLED` comes first. With no `shapes`, the whole row is that.
    """

    shapes: dict[str, tuple[int, ...]] = {}
    patch_means: tuple[tuple[int, int], ...] | None = None
    """The spans of the row that, side by side, are the mean of the backbone's grid of patches. A
    heat map needs them. None if that is the whole row."""

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the features, in order."""
        return tuple(self.shapes) or (POOLED,)

    @property
    def is_pooled_only(self) -> bool:
        """Whether the row holds nothing but the pooled embedding."""
        return self.names == (POOLED,)

    @property
    def width(self) -> int:
        """The length of a row; 0 if there are no `shapes`."""
        return sum(map(math.prod, self.shapes.values()))

    def pooled(self, rows: Array) -> Array:
        """Returns the pooled embedding of each row, or of a single one."""
        return rows if self.is_pooled_only else rows[..., : self.shapes[POOLED][0]]

    def split(self, rows: Array, ops: Ops = NUMPY) -> NamedFeatures:
        """Cuts rows into their named features. A row may end after any of them."""
        if self.is_pooled_only:
            return {POOLED: rows}
        features, start = {}, 0
        for name, shape in self.shapes.items():
            if (end := start + math.prod(shape)) <= rows.shape[1]:
                part = rows[:, start:end]
                features[name] = ops.reshape(part, (-1, *shape)) if shape[1:] else part
            start = end
        return features


POOLED_ONLY = FeatureLayout()
