"""Builds the memory of good parts' patches, and measures held-out images' distances from it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from shardline.base import machine, progress
from shardline.base.errors import InputError
from shardline.datasets import decisions
from shardline.datasets.dataset import Dataset
from shardline.datasets.decision_log import Decisions
from shardline.inference import patch_memory
from shardline.inference.patch_memory import PatchMemory
from shardline.records.features import ALL_PATCHES
from shardline.records.models import NormalClass
from shardline.registry.features import Features, Vectors, principal_axes
from shardline.table import columnar
from shardline.table.columnar import Digests, Mask, Rows
from shardline.table.images import fold_hashes
from shardline.tasks import inspection, statistics

_FEWEST_IMAGES = 5
_MEMORY_PATCHES, _AXES = 4096, 128
"""The size of the memory. A search then takes about a tenth of DINOv2's time in 8 bits."""
_MOST_IMAGES, _MOST_CANDIDATES = 512, 1 << 18
"""The limits on the images, and on their patches, that the memory is chosen from."""
_PATCHES_FOR_AXES = 16_384
_REVIEWED_WEIGHT = 8
"""How many times the usual number of patches an image gets that a person has confirmed as good.
Those are mostly false rejects, so they show what the memory lacks."""

Projected = tuple[Vectors, Vectors]
"""One image's patches, as `PatchMemory.project` returns them."""


class _Coreset(NamedTuple):
    memory: PatchMemory
    groups: Rows
    """The group of the image that each remembered patch is from."""
    rows: Rows
    """That image's row among the features."""

    def distance(self, image: Projected, group: int) -> float:
        """Returns an image's distance from the patches of all groups but its own."""
        others = np.where(self.groups == group, np.float32(4), self.memory.half_squares)
        distances = self.memory._replace(half_squares=others).nearest(*image)
        return float(patch_memory.image_distances(distances[None])[0])


def fit(
    dataset: Dataset, features: Features, normal: NormalClass, held_out: Rows
) -> tuple[PatchMemory, Digests, Vectors] | None:
    """Returns the memory, the id of each patch's image, and the distance of each row of `held_out`.

    Returns None if too few good parts are held out to set a threshold, or all are in one group.
    If there is nothing else to learn from, that raises InputError.
    """
    images, groups = features.images, fold_hashes(features.images)
    is_good = images.where("label", normal.name)
    if is_good[held_out].sum() < _FEWEST_IMAGES or len(np.unique(groups[is_good])) < 2:
        problem = (
            f"A threshold for good parts takes {_FEWEST_IMAGES} held-out images of "
            f"{normal.name!r} in two groups or more. There are {is_good[held_out].sum():,}, in "
            f"{len(np.unique(groups[is_good])):,}"
        )
        if normal.is_alone:
            raise InputError(f"{problem}. Add images of other good parts.")
        progress.say(f"{'Note':<10}{problem}, so this model gives no anomaly score.")
        return None
    progress.begin("solve")
    with threadpool_limits(1):
        coreset = _build(features, is_good, _is_confirmed(dataset, features), groups)

        def distance(image: tuple[int, Vectors]) -> tuple[int, float]:
            row, patches = image
            return row, coreset.distance(coreset.memory.project(patches), groups[row])

        found = dict(machine.in_threads(distance, _patches(features, held_out), machine.cores()))
    distances = np.array([found[row] for row in held_out.tolist()], np.float32)
    return coreset.memory, images.digests("id")[coreset.rows], distances


def _is_confirmed(dataset: Dataset, features: Features) -> Mask:
    """Marks the images whose label a person has given in review."""
    log = Decisions(dataset.root)
    ids = list(filter(log.is_by_person, decisions.decisions_in_effect(log, dataset)))
    return np.isin(features.images.digests("id"), columnar.parse_ids(ids))


def _patches(features: Features, rows: Rows) -> Iterator[tuple[int, Vectors]]:
    """Yields each of these rows with its image's patches × channels, in no particular order."""
    ids, layout = features.images.digests("id"), features.store.layout
    names = [name for name in layout.names if name == ALL_PATCHES] or layout.names[:1]
    for found, vectors in features.store.stream(ids[np.sort(rows)], names):
        places = columnar.positions(ids, found).tolist()
        yield from zip(places, patch_memory.patches_of(vectors, layout), strict=True)


def _build(features: Features, is_good: Mask, is_confirmed: Mask, groups: Rows) -> _Coreset:
    """Chooses the memory from a sample of the good parts, and again without any that stand out."""
    each = features.store.layout.shapes.get(ALL_PATCHES, (1,))[0]
    count = min(_MOST_IMAGES, max(2 * _FEWEST_IMAGES, _MOST_CANDIDATES // each))
    confirmed = np.flatnonzero(is_good & is_confirmed)[: count // 2]
    others = np.setdiff1d(np.flatnonzero(is_good), confirmed)
    rows = np.r_[others[: count - len(confirmed)], confirmed]
    patches = dict(_patches(features, rows))
    step = max(1, len(rows) * each // _PATCHES_FOR_AXES)
    sample = np.concatenate([patches[row][row % step :: step] for row in rows.tolist()])
    centre = sample.mean(0)
    axes = principal_axes(sample - centre, _AXES)[1]
    empty = PatchMemory(centre, axes, axes.T[:, :0], centre[:0])
    images = [empty.project(patches.pop(row)) for row in rows.tolist()]

    weights = np.where(is_confirmed[rows], _REVIEWED_WEIGHT, 1)
    first = _choose_patches(empty, images, weights, rows, groups)
    pairs = zip(images, groups[rows], strict=True)
    distances = list(machine.in_threads(lambda pair: first.distance(*pair), pairs, machine.cores()))
    logarithms = inspection.log_distances(np.array(distances))
    median, deviation = statistics.robust_moments(logarithms)
    is_kept = is_confirmed[rows] | (logarithms <= median + inspection.DOUBTFUL * deviation)
    if is_kept.all() or len(np.unique(groups[rows][is_kept])) < 2:
        return first
    return _choose_patches(empty, images, weights * is_kept, rows, groups)


def _choose_patches(
    empty: PatchMemory, images: list[Projected], weights: Rows, rows: Rows, groups: Rows
) -> _Coreset:
    """Lets each image in turn add its patches that lie farthest from those chosen so far.

    An image's share of the memory is in proportion to its weight. This comes close to a greedy
    k-centre coreset, in a small part of the time.
    """
    points = np.zeros((_MEMORY_PATCHES, empty.axes.shape[1]), np.float32)
    half_squares, owners = np.zeros(_MEMORY_PATCHES, np.float32), np.zeros(_MEMORY_PATCHES, int)
    size = 0

    def so_far() -> PatchMemory:
        return empty._replace(points=points[:size].T, half_squares=half_squares[:size])

    quotas = np.diff(_MEMORY_PATCHES * np.cumsum(weights) // weights.sum(), prepend=0)
    for (own, squares), quota, row in zip(images, quotas.tolist(), rows, strict=True):
        if not quota:
            continue
        distances = so_far().nearest(own, squares) if size else squares.copy()
        for _ in range(min(quota, len(own))):
            at = int(distances.argmax())
            points[size], half_squares[size], owners[size] = own[at], squares[at], row
            distances = np.minimum(distances, squares + squares[at] - own @ own[at])
            distances[at], size = -1, size + 1
    memory = so_far()._replace(points=points[:size].T.copy())
    return _Coreset(memory, groups[owners[:size]], owners[:size])
