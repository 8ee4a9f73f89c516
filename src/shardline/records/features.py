"""The names and shapes of the features that a model's backbones give for an image."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

from shardline.records.base import Record

if TYPE_CHECKING:  # Records are also read by processes that need no NumPy.
    from shardline.base.array_ops import Array, Ops

POOLED = "pooled"
"""The pooled embedding, which every backbone has. All comparisons between images use it."""
EARLIER_BLOCKS = "earlier_blocks"
"""The pooled embeddings of some of a vision transformer's earlier blocks, concatenated."""
PATCHES = "patches"
"""The tokens of an image's most unusual patches: patches × channels."""
TEXT_ALIGNED = "text_aligned"
"""A unit vector whose cosine with a text's embedding says how well the text fits the image."""
ALL_PATCHES = "all_patches"
"""One block's tokens of every patch, row by row: patches × channels. Only a model with a normal
class has them, to compare them with the good parts'. They come last, and no head reads them."""

NamedFeatures = dict[str, "Array"]
"""Feature arrays by name. The first axis of each is the images."""


class FeatureLayout(Record):
    """The position of each named feature in an image's row of features.

    Graphs and the feature store hold one flat row per image, in which the features follow each
    other in the order of `shapes`. `POOLED` comes first. With no `shapes`, it is the whole row.
    """

    shapes: dict[str, tuple[int, ...]] = {}
    patch_means: tuple[tuple[int, int], ...] | None = None
    """The spans of the row that, concatenated, are the mean of the backbone's grid of patches. Heat
    maps need them. None if that mean is the whole row."""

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

    @property
    def for_heads(self) -> tuple[str, ...]:
        """The names of the features that heads may read."""
        return tuple(name for name in self.names if name != ALL_PATCHES)

    def end_of(self, names: Collection[str]) -> int | None:
        """Returns the column after the last of these features; None if there are no `shapes`."""
        last = max(at for at, name in enumerate(self.names) if name in names)
        return sum(map(math.prod, list(self.shapes.values())[: last + 1])) or None

    def pooled(self, rows: "Array") -> "Array":
        """Returns the pooled embedding of each row, or of a single one."""
        return rows if self.is_pooled_only else rows[..., : self.shapes[POOLED][0]]

    def split(self, rows: "Array", ops: "Ops" = None) -> NamedFeatures:
        """Splits rows into their named features. Features beyond the rows' end are omitted.

        Rows that are a tensor need their `ops`.
        """
        if self.is_pooled_only:
            return {POOLED: rows}
        features, start = {}, 0
        for name, shape in self.shapes.items():
            if (end := start + math.prod(shape)) <= rows.shape[1]:
                part, reshape = rows[:, start:end], ops.reshape if ops else type(rows).reshape
                features[name] = reshape(part, (-1, *shape)) if shape[1:] else part
            start = end
        return features


POOLED_ONLY = FeatureLayout()
