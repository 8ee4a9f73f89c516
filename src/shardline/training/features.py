"""Sends through a frozen backbone the images whose features the root does not yet have."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from shardline import machine, progress, storage
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.feed import features as feature_feed
from shardline.feed.stream import FileRange
from shardline.imaging import crops
from shardline.records.datasets import SPLITS, Split
from shardline.registry.features import FeatureStore, Vectors
from shardline.sources import columnar
from shardline.sources.columnar import Digests, Mask
from shardline.sources.examples import Examples
from shardline.training.strategies import Devices

_PER_REPLICA = {"cpu": 16, "gpu": 64, "tpu": 128}


@dataclass(frozen=True)
class Features:
    """Of a dataset's training and validation images, in order of id."""

    images: Examples
    vectors: Vectors
    """Backed by a temporary file, so they need not fit in memory."""
    embedded: int
    """How many had to go through the backbone."""


def compute(dataset: Dataset, backbone: Any, devices: Devices, key: str, threads: int) -> Features:
    """Every host must call this. `key` is `keys.of_features` for the backbone."""
    images = dataset.images("train", "validation").only("id", "label", "split", "shard")
    images = images.take(columnar.sorting_order(images.digests("id")))
    ids, store = images.digests("id"), FeatureStore(dataset.root, key)
    with tempfile.TemporaryFile(prefix="shardline-") as file:
        vectors = np.memmap(file, np.float32, "w+", shape=(len(ids), backbone.output_shape[-1]))
    is_missing = ~store.fill(ids, vectors)
    if devices.cluster.hosts > 1:  # They may have seen another job's tables appear, or not.
        is_missing = np.array(devices.maximum_over_hosts(*is_missing.astype(float)), bool)
    if is_missing.any():
        batches = _embed(
            dataset, _stored_images(dataset, images, is_missing), backbone, devices, threads
        )
        with progress.Bar("Features", int(is_missing.sum())) as bar:
            for done, rows in store.adding(batches) if devices.cluster.is_chief else batches:
                vectors[columnar.positions(ids, done)] = rows
                bar.advance(len(done))
    return Features(images, vectors, int(is_missing.sum()))


def _stored_images(dataset: Dataset, images: Examples, wanted: Mask) -> Iterator[tuple[str, bytes]]:
    """Reads only the shards that hold any of them."""
    in_shard = images.coded("shard")
    needed = in_shard.counts(wanted)
    for shard in (shard for shard in dataset.shards() if shard.path in needed):
        ids = set(images.only("id").take(wanted & in_shard.where(shard.path)).values("id"))
        yield from ((r.id, r.encoded) for r in shards.read(dataset.root, shard) if r.id in ids)


def _embed(
    dataset: Dataset,
    stored: Iterator[tuple[str, bytes]],
    backbone: Any,
    devices: Devices,
    threads: int,
) -> Iterator[tuple[Digests, Vectors]]:
    size = dataset.preprocessing.image_size
    batch_size = _PER_REPLICA[devices.kind] * devices.hardware.replicas
    extract = extractor(backbone, devices.strategy)

    def to_batch(encoded: Any) -> Any:
        pixels = tf.map_fn(
            lambda one: crops.crop(crops.decode(one), size),
            encoded,
            fn_output_signature=tf.TensorSpec((size, size, 3), tf.uint8),
        )
        return tf.pad(pixels, [(0, batch_size - tf.shape(pixels)[0]), (0, 0), (0, 0), (0, 0)])

    decode = tf.function(to_batch, [tf.TensorSpec([None], tf.string)])

    def decoded(batch: list[tuple[str, bytes]]) -> tuple[Digests, Any]:
        ids, encoded = zip(*batch, strict=True)
        with tf.device("CPU"):
            return columnar.parse_ids(ids), decode(tf.constant(encoded))

    batches = iter(lambda: list(itertools.islice(stored, batch_size)), [])
    for ids, pixels in machine.in_threads(decoded, batches, threads or machine.cores()):
        yield ids, extract(pixels).numpy()[: len(ids)]


def extractor(backbone: Any, strategy: Any) -> Any:
    """A function from a global batch of pixels to its features, computed by all replicas."""

    def forward(pixels: Any) -> Any:
        return tf.cast(backbone(tf.cast(pixels, tf.float32), training=False), tf.float32)

    def extract(pixels: Any) -> Any:
        parts = tf.split(pixels, strategy.num_replicas_in_sync)
        spread = strategy.experimental_distribute_values_from_function(
            lambda context: parts[context.replica_id_in_sync_group]
        )
        return strategy.gather(strategy.run(forward, (spread,)), axis=0)

    return tf.function(extract)


def write_for_feed(
    features: Features, dataset: Dataset, devices: Devices, folder: str
) -> dict[Split, list[FileRange]]:
    """A file of labelled rows for each shard, in a folder of the root that every host can read."""
    labels, in_shard = (
        features.images.coded("label").numbered(dataset.classes),
        features.images.coded("shard"),
    )
    files: dict[Split, list[FileRange]] = {split: [] for split in SPLITS[:2]}
    for split, ranges in files.items():
        for shard in dataset.shards(split):
            path = storage.join(dataset.root, folder, f"{shards.name_of(shard)}.f32")
            ranges.append(FileRange(path, 0, shard.records))
            if devices.cluster.is_chief:
                rows = in_shard.where(shard.path)
                storage.write(path, feature_feed.encode(features.vectors[rows], labels[rows]))
    devices.wait_for_all_hosts()
    return files
