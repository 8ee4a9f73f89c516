"""A model's heads together: a linear head, plus any others, whose logits are summed."""

import collections
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from shardline.base.array_ops import NUMPY, Array, Ops
from shardline.base.errors import InputError
from shardline.heads.class_names import NamesHead
from shardline.heads.head import Head, dense_in_numpy
from shardline.heads.patches import AttentionHead, PatchHead, PeakHead
from shardline.recipes import user_code
from shardline.records import migrations
from shardline.records.features import EARLIER_BLOCKS, PATCHES, POOLED, POOLED_ONLY, FeatureLayout
from shardline.registry.features import Vectors

BUILT_IN_HEADS: tuple[type[PatchHead], ...] = (AttentionHead, PeakHead)
_BUILT_IN: tuple[type[Head], ...] = (*BUILT_IN_HEADS, NamesHead)
LINEAR_LAYER = "logits"

ApplyLayer = Callable[[str, tuple[Vectors, ...], Array], Array]
"""Applies a dense layer, given its name within the ensemble, its kernel and bias, and its input."""


@dataclass(frozen=True)
class Ensemble:
    """Turns rows of features into logits.

    `kernel` and `bias` are the linear head. It reads the pooled embedding, and if the kernel is
    longer than that, the earlier blocks' too.
    """

    kernel: Vectors
    bias: Vectors
    heads: tuple[Head, ...] = ()
    layout: FeatureLayout = POOLED_ONLY

    def forward(self, rows: Array, ops: Ops, apply_layer: ApplyLayer) -> Array:
        """Returns the logits, images × classes, under NumPy or Keras."""
        features = self.layout.split(rows, ops)
        inputs = features[POOLED]
        if inputs.shape[1] < len(self.kernel):
            inputs = ops.concatenate([inputs, features[EARLIER_BLOCKS]], 1)
        logits = apply_layer(LINEAR_LAYER, (self.kernel, self.bias), inputs)

        def dense(number: int, layer: str, inputs: Array) -> Array:
            arrays = self.heads[number].layers[layer]
            return apply_layer(self.layer_name(number, layer), arrays, inputs)

        if ops is NUMPY:  # Copy once here, or each head would copy its features.
            needed = {name for head in self.heads for name in head.needs}
            features = {name: np.ascontiguousarray(features[name]) for name in needed}
        for number, head in enumerate(self.heads):
            logits = logits + head.forward(features, partial(dense, number), ops)
        return logits

    def layer_name(self, number: int, layer: str) -> str:
        """Names a layer of one of `heads` within the ensemble, and so in Keras and checkpoints."""
        return f"{self.heads[number].needs[0]}{number}_{layer}"

    def logits(self, rows: Vectors) -> Vectors:
        """Returns the logits for rows of features, under NumPy."""
        logits = self.forward(rows, NUMPY, lambda _, arrays, inputs: dense_in_numpy(arrays, inputs))
        return np.asarray(logits, np.float32)

    def contributions(
        self, row: Vectors, grid: Vectors, places: Vectors, toward: Vectors
    ) -> Vectors:
        """Returns what each patch of one image adds to `logits @ toward`, as rows × columns.

        `row` has the image's features, and `grid` all its patch tokens. `places` are the indices in
        the flattened grid of the patches that are among the features.
        """
        weights = self.kernel @ toward
        if spans := self.layout.patch_means:  # A class token's part belongs to no patch.
            weights = np.concatenate([weights[start:end] for start, end in spans])
        linear = grid[..., : len(weights)] @ weights
        total = (linear - linear.mean()) / linear.size
        for head in self.heads:
            if (parts := head.patch_contributions(self.layout.split(row[None]))) is not None:
                total.flat[places] += parts @ toward
        return np.asarray(total)

    def scaled(self, factor: float, offsets: Vectors | float = 0.0) -> Self:
        """Returns the ensemble whose logits are these times the factor, plus the offsets."""
        heads = tuple(head.scaled(factor) for head in self.heads)
        bias = (self.bias * factor + offsets).astype(np.float32)
        return replace(self, kernel=self.kernel * factor, bias=bias, heads=heads)

    def __add__(self, other: "Ensemble") -> "Ensemble":
        """Returns the ensemble whose logits are the sum of both."""
        rows = max(len(self.kernel), len(other.kernel))
        first, second = (
            np.pad(kernel, [(0, rows - len(kernel)), (0, 0)])
            for kernel in (self.kernel, other.kernel)
        )
        layout = other.layout if self.layout.is_pooled_only else self.layout
        return Ensemble(first + second, self.bias + other.bias, self.heads + other.heads, layout)

    def encode(self) -> bytes:
        """Returns the bytes of `head.npz`, whose arrays are named `NUMBER/KIND/LAYER/PART`."""
        arrays: dict[str, Any] = {"kernel": self.kernel, "bias": self.bias}
        for number, head in enumerate(self.heads):
            kind = type(head)
            name = kind.name if kind in _BUILT_IN else f"{kind.__module__}:{kind.__name__}"
            for layer, parts in head.layers.items():
                arrays |= {f"{number}/{name}/{layer}/{at}": part for at, part in enumerate(parts)}
        np.savez(file := io.BytesIO(), **arrays)
        return file.getvalue()

    @classmethod
    def decode(cls, data: bytes, layout: FeatureLayout) -> Self:
        """Reads what `encode` wrote. A custom head needs the user's module to be importable."""
        arrays = migrations.head_arrays(dict(np.load(io.BytesIO(data))))
        kernel, bias = arrays.pop("kernel"), arrays.pop("bias")
        layers: dict[tuple[str, str], dict[str, tuple[Vectors, ...]]] = collections.defaultdict(
            dict
        )
        for title, array in arrays.items():
            number, kind, layer, _ = title.split("/")
            layers[number, kind][layer] = (*layers[number, kind].get(layer, ()), array)
        heads = tuple(_kind_named(kind)(weights) for (_, kind), weights in layers.items())
        return cls(kernel, bias, heads, layout)


def _kind_named(name: str) -> type[Head]:
    built_in = {kind.name: kind for kind in _BUILT_IN}
    kind = built_in.get(name) or user_code.load(name)
    if not (isinstance(kind, type) and issubclass(kind, Head)):
        raise InputError(f"{name} should be a subclass of shardline.heads.head.Head.")
    return kind


def kinds_for(layout: FeatureLayout, own: Iterable[str] = ()) -> list[type[Head]]:
    """Returns the kinds of head whose features a model has: built-in ones, and the user's `own`."""
    kinds = (*BUILT_IN_HEADS, *map(_kind_named, own))
    return [kind for kind in kinds if set(kind.needs) <= set(layout.names)]


def mean_of(ensembles: list[Ensemble]) -> Ensemble:
    """Returns the ensemble whose logits are the mean of theirs."""
    return sum(ensembles[1:], ensembles[0]).scaled(1 / len(ensembles))


def untrained(width: int, classes: int, layout: FeatureLayout) -> Ensemble:
    """Returns an untrained ensemble of the built-in heads, as a placeholder until one is fitted."""
    rng, features = np.random.default_rng(0), layout.split(np.empty((1, width), np.float32))
    heads: tuple[Head, ...] = ()
    if PATCHES in features:
        channels = features[PATCHES].shape[2]
        heads = tuple(kind.untrained(channels, classes, rng) for kind in BUILT_IN_HEADS)
    inputs = sum(features[name].shape[1] for name in (POOLED, EARLIER_BLOCKS) if name in features)
    zeros = np.zeros((inputs + 1, classes), np.float32)
    return Ensemble(zeros[:-1], zeros[-1], heads, layout)
