"""A head made from the words for each class, which serves as a prior when labels are few."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from typing_extensions import override

from shardline.base.array_ops import Array, Ops
from shardline.heads.head import Dense, Head, TrainingSet
from shardline.records.features import TEXT_ALIGNED, NamedFeatures
from shardline.registry.features import Vectors

_LOGITS_PER_COSINE = 100
_FEW_IMAGES = 5
"""A class with this many images counts half as much as a large one."""


@dataclass(frozen=True)
class NamesHead(Head):
    """Its logits are the cosines between an image's embedding and each class's text embedding."""

    name = "names"
    needs = (TEXT_ALIGNED,)

    @classmethod
    def from_texts(cls, texts: Vectors) -> Self:
        """Returns the head for these unit vectors, classes × channels."""
        return cls({"cosines": (np.ascontiguousarray(_LOGITS_PER_COSINE * texts.T, np.float32),)})

    def texts(self) -> Vectors:
        """Returns the unit vectors that `from_texts` was given."""
        return np.asarray(self.layers["cosines"][0].T / _LOGITS_PER_COSINE, np.float32)

    @override
    def forward(self, features: NamedFeatures, dense: Dense, ops: Ops) -> Array:
        return dense("cosines", features[TEXT_ALIGNED])

    def logits(self, embeddings: Vectors) -> Vectors:
        """Returns the logits for images' `TEXT_ALIGNED` features."""
        return self.dense("cosines", embeddings)

    @classmethod
    @override
    def fit(cls, data: TrainingSet, weights: Vectors, seed: int) -> tuple[Self, Vectors]:
        assert data.texts is not None
        head = cls.from_texts(data.texts)
        logits = head.logits(data.features[TEXT_ALIGNED][data.rows])
        return head, -np.average(logits, 0, weights).astype(np.float32)


def offsets(logits: Vectors) -> Vectors:
    """Returns what to add to each class's logit, judging by unlabelled images' `NamesHead` logits.

    Some words fit every image of a folder better than others do. The mean logit over the folder
    would measure that only if all classes were equally common there: in a folder of roses, it would
    cancel "rose". So each predicted class counts about equally in the mean, and the correction
    fades to nothing as fewer of the classes are predicted.
    """
    predicted, classes = logits.argmax(1), logits.shape[1]
    weights = 1 / (np.bincount(predicted)[predicted] + _FEW_IMAGES)
    strength = max(0, weights.sum() - 1) / (classes - 1)
    return np.asarray(-strength * np.average(logits, 0, weights), np.float32)
