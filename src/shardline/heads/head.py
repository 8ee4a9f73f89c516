"""A head as it answers: a linear part, plus small networks that look at single patches."""

import io
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from shardline.records.models import FeatureLayout
from shardline.registry.features import Vectors, product

HIDDEN, QUERIES = 64, 4


class PatchNetwork(NamedTuple):
    """One layer describes each patch, and `scoring` gives it scores, which pool the patches.

    With *attention*, each score makes a weighted mean of the descriptions, and `reading` maps those
    to logits. With a *peak*, there is a score for each class, whose soft maximum times `reading`, a
    single number, is the logit.
    """

    kernel: Vectors
    bias: Vectors
    scoring: Vectors
    reading: Vectors

    @property
    def is_peak(self) -> bool:
        """Otherwise it has attention."""
        return self.reading.ndim == 0

    def described(self, patches: Vectors) -> Vectors:
        """From images × patches × channels, to the same with hidden units."""
        hidden = product(patches.reshape(-1, patches.shape[2]), self.kernel) + self.bias
        return np.asarray(np.maximum(hidden, 0).reshape(*patches.shape[:2], -1))

    def pooled(self, hidden: Vectors) -> tuple[Vectors, Vectors]:
        """Each patch's share of each score, and the logits."""
        scores = hidden @ self.scoring
        highest = scores.max(1, keepdims=True)
        odds = np.exp(scores - highest)
        total = odds.sum(1, keepdims=True)
        shares = odds / total
        if self.is_peak:
            return shares, (highest + np.log(total))[:, 0] * self.reading
        return shares, (shares.swapaxes(1, 2) @ hidden).reshape(len(hidden), -1) @ self.reading

    def evidence(self, patches: Vectors) -> Vectors:
        """For one image: what each patch adds to each logit, beyond an average one."""
        (hidden,) = described = self.described(patches[None])
        (shares,), _ = self.pooled(described)
        unusual = hidden - hidden.mean(0)
        if self.is_peak:
            return np.asarray(shares * (unusual @ self.scoring) * self.reading)
        parts = shares[:, :, None] * unusual[:, None]
        return np.asarray(parts.reshape(len(parts), -1) @ self.reading)


@dataclass(frozen=True)
class Head:
    """Its logits are the sum of its parts'. `kernel` is for the features before the patches."""

    kernel: Vectors
    bias: Vectors
    networks: tuple[PatchNetwork, ...]
    layout: FeatureLayout | None

    def logits(self, vectors: Vectors) -> Vectors:
        """For a row of features per image."""
        logits = product(vectors[:, : len(self.kernel)], self.kernel) + self.bias
        if self.networks:
            patches = np.ascontiguousarray(self._patches(vectors))  # Or each would copy them.
            for network in self.networks:
                logits += network.pooled(network.described(patches))[1]
        return np.asarray(logits, np.float32)

    def _patches(self, vectors: Vectors) -> Vectors:
        return patches_of(vectors, self.layout) if self.layout else vectors[:, None]

    def evidence(
        self, features: Vectors, grid: Vectors, places: Vectors, toward: Vectors
    ) -> Vectors:
        """What each patch of one image adds to `logits @ toward`.

        `grid` has all its patches, of which the features hold the means, and those at `places`.
        """
        weights = self.kernel @ toward
        if self.layout:  # The class tokens' part belongs to no patch.
            weights = weights.reshape(-1, 2, self.layout.channels)[:, 1].ravel()
        linear = grid[..., : len(weights)] @ weights
        evidence = (linear - linear.mean()) / linear.size
        for network in self.networks:
            evidence.flat[places] += network.evidence(self._patches(features[None])[0]) @ toward
        return np.asarray(evidence)

    def scaled(self, factor: float, offsets: Vectors | float = 0.0) -> Self:
        """The head whose logits are these times the factor, plus the offsets."""
        networks = (n._replace(reading=np.asarray(n.reading * factor)) for n in self.networks)
        bias = (self.bias * factor + offsets).astype(np.float32)
        return replace(self, kernel=self.kernel * factor, bias=bias, networks=tuple(networks))

    def __add__(self, other: "Head") -> "Head":
        """The head whose logits are the sum of both."""
        rows = max(len(self.kernel), len(other.kernel))
        first, second = (
            np.pad(k, [(0, rows - len(k)), (0, 0)]) for k in (self.kernel, other.kernel)
        )
        networks, layout = self.networks + other.networks, self.layout or other.layout
        return Head(first + second, self.bias + other.bias, networks, layout)

    def arrays(self) -> list[Vectors]:
        """All its weights."""
        return [self.kernel, self.bias, *(array for network in self.networks for array in network)]

    @classmethod
    def from_arrays(cls, arrays: list[Vectors], layout: FeatureLayout | None) -> Self:
        """The inverse of `arrays`."""
        networks = (PatchNetwork(*arrays[at : at + 4]) for at in range(2, len(arrays), 4))
        return cls(arrays[0], arrays[1], tuple(networks), layout)

    def encode(self) -> bytes:
        """The bytes of its file."""
        np.savez(file := io.BytesIO(), *self.arrays())
        return file.getvalue()

    @classmethod
    def decode(cls, data: bytes, layout: FeatureLayout | None) -> Self:
        """The inverse of `encode`."""
        return cls.from_arrays(list(np.load(io.BytesIO(data)).values()), layout)


def mean_of(heads: list[Head]) -> Head:
    """The head whose logits are the mean of theirs."""
    return sum(heads[1:], heads[0]).scaled(1 / len(heads))


def patches_of(vectors: Vectors, layout: FeatureLayout) -> Vectors:
    """Images × patches × channels."""
    return vectors[:, layout.pooled :].reshape(len(vectors), layout.patches, layout.patch_width)


def new_network(width: int, classes: int, is_peak: bool, dice: np.random.Generator) -> PatchNetwork:
    """For standardised patches of this width, before any training."""
    arrays = (
        dice.normal(0, width**-0.5, (width, HIDDEN)),
        np.zeros(HIDDEN),
        dice.normal(0, 0.1 * HIDDEN**-0.5, (HIDDEN, classes if is_peak else QUERIES)),
        np.ones(()) if is_peak else np.zeros((QUERIES * HIDDEN, classes)),
    )
    return PatchNetwork(*(array.astype(np.float32) for array in arrays))


def untrained(width: int, classes: int, layout: FeatureLayout | None) -> Head:
    """With a part of each kind, to stand in for whichever will be chosen."""
    dice, networks = np.random.default_rng(0), []
    if layout:
        width = layout.pooled
        networks = [new_network(layout.patch_width, classes, peak, dice) for peak in (False, True)]
    zeros = np.zeros((width + 1, classes), np.float32)
    return Head(zeros[:-1], zeros[-1], tuple(networks), layout)
