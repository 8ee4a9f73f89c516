"""The data report."""

import collections
import functools
import itertools

import numpy as np

from shardline import machine, pages, storage
from shardline.data import records, shards
from shardline.data.dataset import Dataset
from shardline.data.entry import SPLITS, Entry
from shardline.data.findings import FEW_TEST_IMAGES, Findings

_ROWS = 100
"""Per table. The CSV has them all."""
_SAMPLED_CLASSES, _SAMPLES, _PAIRS = 12, 8, 8


def render(dataset: Dataset, found: Findings) -> bytes:
    # From one shard, which is mixed, so that only one receipt has to be read.
    first = dataset.shards("train")[0].path
    samples: dict[str, list[Entry]] = collections.defaultdict(list)
    for image in found.written:
        if image.shard == first and len(samples[image.label]) < _SAMPLES:
            samples[image.label].append(image)
    shown = dict(sorted(samples.items())[:_SAMPLED_CLASSES])
    pairs = found.near_duplicates[:_PAIRS]
    counts = dataset.manifest["class_counts"]
    sides = [min(image.width, image.height) for image in found.written]
    return pages.render(
        "data.html",
        dataset=dataset,
        summary=dataset.summary(),
        found=found,
        most=_ROWS,
        few=FEW_TEST_IMAGES,
        classes=list(zip(dataset.classes, *(counts[split] for split in SPLITS), strict=True)),
        samples=shown,
        pairs=pairs,
        thumbnails=_thumbnails(dataset, list(itertools.chain(*shown.values(), *pairs))),
        sizes={
            "Short side": _spread(sides),
            "Long side": _spread([max(image.width, image.height) for image in found.written]),
            "Bytes": _spread([image.size for image in found.written]),
        },
        enlarged=sum(side < dataset.preprocessing.image_size for side in sides),
    )


def _spread(values: list[int]) -> list[float]:
    return list(np.percentile(values, [0, 5, 50, 95, 100]))


def _thumbnails(dataset: Dataset, images: list[Entry]) -> dict[str, str]:
    ids = {image.id for image in images}

    @functools.cache
    def places(shard: str) -> dict[str, tuple[int, int]]:
        lines = shards.read_receipt(dataset.root, shard)
        return {line.id: (line.offset, line.size) for line in lines if line.id in ids}

    def thumbnail(job: tuple[Entry, tuple[int, int]]) -> tuple[str, str]:
        image, place = job
        framed = storage.read(storage.join(dataset.root, image.shard), *place)
        return image.id, pages.thumbnail(records.parse_framed(framed).encoded)

    jobs = ((image, places(image.shard)[image.id]) for image in images)
    return dict(machine.in_threads(thumbnail, jobs, 8))
