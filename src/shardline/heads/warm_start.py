"""The heads that one run saves, so that the next run need not fit its own from scratch."""

import collections
import io
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from shardline.heads.ensemble import Ensemble, mean_of
from shardline.records.features import FeatureLayout
from shardline.registry.features import Vectors
from shardline.table.columnar import Rows

FILE = "cache/heads"

NO_FOLD = -1
"""The fold number that means that no fold is held out, so a head is fitted to all images."""


class Candidate(NamedTuple):
    """The cross-validated fits of one kind of head, before calibration."""

    members: dict[int, Ensemble]
    """The fitted heads, by the fold that each was trained without."""
    held_out: Vectors
    """The out-of-fold logits, in the order of `Problem.judged`."""

    @property
    def head(self) -> Ensemble:
        """The head that predicts: the one fitted to all images, or else the mean of the folds'."""
        return self.members.get(NO_FOLD) or mean_of(list(self.members.values()))


@dataclass(frozen=True)
class WarmStart:
    """The heads of an earlier run.

    The linear head is only a starting point for the solver. The other heads may be reused
    unchanged.
    """

    inverse_penalty: float
    candidates: dict[str, Candidate]
    learnt: Rows = field(default_factory=lambda: np.empty(0, np.int64))
    """`Problem.fingerprints` of the images that the other heads were fitted to."""
    judged: Rows = field(default_factory=lambda: np.empty(0, np.int64))
    """`Problem.fingerprints` of the images that the candidates have held-out logits for."""

    def encode(self) -> bytes:
        """Returns the warm start as the bytes of an `.npz` file."""
        arrays: dict[str, Any] = {"inverse_penalty": self.inverse_penalty}
        arrays |= {"learnt": self.learnt, "judged": self.judged}
        for name, (members, held_out) in self.candidates.items():
            arrays[name] = held_out
            arrays |= {f"{name} {fold}": np.void(head.encode()) for fold, head in members.items()}
        np.savez(file := io.BytesIO(), **arrays)
        return file.getvalue()

    @classmethod
    def decode(cls, data: bytes, layout: FeatureLayout) -> Self:
        """Reads what `encode` wrote."""
        arrays = dict(np.load(io.BytesIO(data)))
        members: dict[Any, dict[int, Ensemble]] = collections.defaultdict(dict)
        for title, array in arrays.items():
            name, _, fold = title.partition(" ")
            if fold:
                members[name][int(fold)] = Ensemble.decode(array.tobytes(), layout)
        candidates = {name: Candidate(heads, arrays[name]) for name, heads in members.items()}
        return cls(float(arrays["inverse_penalty"]), candidates, arrays["learnt"], arrays["judged"])
