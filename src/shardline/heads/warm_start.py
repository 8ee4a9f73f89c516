"""What one night's choice of head leaves to the next, so that it need not begin from nothing."""

import collections
import io
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from shardline.heads.ensemble import Ensemble, mean_of
from shardline.records.features import FeatureLayout
from shardline.registry.features import Vectors
from shardline.table.columnar import Rows

NO_FOLD = -1
"""Is left out of a fit to all the images."""


class Candidate(NamedTuple):
    """One kind of head, before it is calibrated."""

    members: dict[int, Ensemble]
    """By the fold that each has never seen."""
    held_out: Vectors
    """Their logits, as `Problem.judged` orders the images."""

    @property
    def head(self) -> Ensemble:
        """The one that answers."""
        return self.members.get(NO_FOLD) or mean_of(list(self.members.values()))


@dataclass(frozen=True)
class WarmStart:
    """The linear head is only a place to start from. The others may be used as they are."""

    inverse_penalty: float
    candidates: dict[str, Candidate]
    learnt: Rows = field(default_factory=lambda: np.empty(0, np.int64))
    """`Problem.fingerprints` of the images that the others were fitted to."""
    judged: Rows = field(default_factory=lambda: np.empty(0, np.int64))
    """And of those that they have logits for."""

    def encode(self) -> bytes:
        """The bytes of its file."""
        arrays: dict[str, Any] = {"inverse_penalty": self.inverse_penalty}
        arrays |= {"learnt": self.learnt, "judged": self.judged}
        for name, (members, held_out) in self.candidates.items():
            arrays[name] = held_out
            arrays |= {f"{name} {fold}": np.void(head.encode()) for fold, head in members.items()}
        np.savez(file := io.BytesIO(), **arrays)
        return file.getvalue()

    @classmethod
    def decode(cls, data: bytes, layout: FeatureLayout) -> Self:
        """The inverse of `encode`."""
        arrays = dict(np.load(io.BytesIO(data)))
        members: dict[Any, dict[int, Ensemble]] = collections.defaultdict(dict)
        for title, array in arrays.items():
            name, _, fold = title.partition(" ")
            if fold:
                members[name][int(fold)] = Ensemble.decode(array.tobytes(), layout)
        candidates = {name: Candidate(heads, arrays[name]) for name, heads in members.items()}
        return cls(float(arrays["inverse_penalty"]), candidates, arrays["learnt"], arrays["judged"])
