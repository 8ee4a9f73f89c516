"""The data report."""

import collections
import functools
import itertools

import numpy as np

from shardline import machine, pages, storage
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.datasets.findings import FEW_TEST_IMAGES, Findings
from shardline.records.datasets import SPLITS
from shardline.sources.example import Example
from shardline.sources.examples import Examples
from shardline.storage import tfrecord

_ROWS = 100
"""Per table. The CSV has them all."""
_SAMPLED_CLASSES, _SAMPLES, _PAIRS = 12, 8, 8


def render(dataset: Dataset, index: Examples, found: Findings) -> bytes:
    """One self-contained page."""
    # From one shard, which is mixed, so that only one receipt has to be read.
    samples: dict[str, list[Example]] = collections.defaultdict(list)
    for image in index.take(index.where("shard", dataset.shards("train")[0].path)):
        for name in dataset.task.names(image.label):
            if len(samples[name]) < _SAMPLES:
                samples[name].append(image)
    shown = dict(sorted(samples.items())[:_SAMPLED_CLASSES])
    pairs = found.near_duplicates[:_PAIRS]
    counts, is_written = dataset.manifest.class_counts, index.where("outcome", "written")
    width, height, size = (index.numbers(name)[is_written] for name in ("width", "height", "size"))
    short_side = np.minimum(width, height)
    sizes = {"Short side": short_side, "Long side": np.maximum(width, height), "Bytes": size}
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
        sizes={name: np.percentile(values, [0, 5, 50, 95, 100]) for name, values in sizes.items()},
        enlarged=int((short_side < dataset.preprocessing.image_size).sum()),
    )


def _thumbnails(dataset: Dataset, images: list[Example]) -> dict[str, str]:
    ids = {image.id for image in images}

    @functools.cache
    def places(shard: str) -> dict[str, tuple[int, int]]:
        receipt = shards.read_receipt(dataset.root, shard)
        rows = zip(*(receipt[name].to_pylist() for name in ("id", "offset", "size")), strict=True)
        return {id: (offset, size) for id, offset, size in rows if id in ids}

    def thumbnail(job: tuple[Example, tuple[int, int]]) -> tuple[str, str]:
        image, place = job
        framed = storage.read(storage.join(dataset.root, image.shard), *place)
        return image.id, pages.thumbnail(tfrecord.parse_framed(framed).encoded)

    jobs = ((image, places(image.shard)[image.id]) for image in images)
    return dict(machine.in_threads(thumbnail, jobs, 8))
