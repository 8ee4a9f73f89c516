"""Sends through a backbone the images whose features the root does not yet have."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from shardline import machine, progress, storage
from shardline.datasets import shards, stored_images
from shardline.datasets.dataset import Dataset
from shardline.feed import features as feature_feed
from shardline.feed.stream import FileRange
from shardline.imaging import crops
from shardline.records.datasets import SPLITS, Split
from shardline.records.models import Framing
from shardline.registry.features import FeatureStore, FeatureTable, Vectors
from shardline.sources import columnar
from shardline.sources.columnar import Digests, Mask
from shardline.sources.examples import Examples
from shardline.training import litert
from shardline.training.strategies import Devices

_PER_REPLICA = {"cpu": 8, "gpu": 64, "tpu": 128}


@dataclass(frozen=True)
class Features:
    """Of a dataset's training and validation images, in order of id."""

    images: Examples
    vectors: Vectors
    """Backed by a temporary file, so they need not fit in memory."""
    embedded: int
    """How many had to go through the backbone."""
    runtime: str
    converted: bytes | None = None
    """The backbone for LiteRT, if it is at hand."""


@dataclass(frozen=True)
class Extraction:
    """How a dataset's images go through a network. Every host must make the same calls."""

    dataset: Dataset
    framing: Framing
    devices: Devices
    threads: int = 0
    fitting_batch: int = 0
    """A global batch that is known to fit in memory, if there is one."""

    @property
    def _batch_size(self) -> int:
        if self.fitting_batch:
            return self.fitting_batch
        each = _PER_REPLICA[self.devices.kind]
        return self.devices.hardware.replicas * max(
            each,
            machine.cores()
            if self.devices.kind == "cpu" and self.devices.cluster.hosts == 1
            else 0,
        )

    def features(self, backbone: Any, key: str, under_litert: bool = False) -> Features:
        """`key` is `keys.of_features`. No timing decides what computes them."""
        images = (
            self.dataset.images("train", "validation")
            .only("id", "label", "group", "split", "shard")
            .by_id()
        )
        table, store = FeatureTable(images.digests("id")), FeatureStore(self.dataset.root, key)
        is_missing = ~table.take_in(store.parts())
        if self.devices.cluster.hosts > 1:  # Only some may have seen another job's tables appear.
            is_missing = np.array(self.devices.maximum_over_hosts(*is_missing.astype(float)), bool)
        content, lite = litert.at_hand(store.root, key), None
        if under_litert:
            lite = litert.Backbone(content) if content else litert.converted(backbone)
        if count := int(is_missing.sum()):
            batches = self._batches(images, is_missing)
            results = lite.stream(batches) if lite else self._under_tensorflow(backbone, batches)
            stored = store.adding(results) if self.devices.cluster.is_chief else results
            with progress.Bar("Features", count) as bar:
                table.take_in(bar.track(stored, lambda batch: len(batch[0])))
        if lite:
            return Features(images, table.vectors, count, "LiteRT", lite.interpreters.content)
        return Features(images, table.vectors, count, "TensorFlow", content)

    def outputs(self, network: Any, images: Examples) -> Vectors:
        """A network's outputs for these images, which are in order of id. Nothing is stored."""
        ids = images.digests("id")
        outputs = np.empty((len(ids), network.output_shape[-1]), np.float32)
        batches = self._batches(images, np.ones(len(ids), bool))
        for done, rows in self._under_tensorflow(network, batches):
            outputs[columnar.positions(ids, done)] = rows
        return outputs

    def _under_tensorflow(
        self, network: Any, batches: Iterator[tuple[Digests, Any]]
    ) -> Iterator[tuple[Digests, Vectors]]:
        extract = extractor(network, self.devices.strategy)
        return ((ids, extract(pixels).numpy()[: len(ids)]) for ids, pixels in batches)

    def _batches(self, images: Examples, wanted: Mask) -> Iterator[tuple[Digests, Any]]:
        """Ids, and their pixels filled up to a whole batch."""
        side, batch_size = self.framing.side, self._batch_size

        def to_batch(encoded: Any) -> Any:
            pixels = tf.map_fn(
                lambda one: crops.framed(crops.decode(one), self.framing),
                encoded,
                fn_output_signature=tf.TensorSpec((side, side, 3), tf.uint8),
            )
            return tf.pad(pixels, [(0, batch_size - tf.shape(pixels)[0]), (0, 0), (0, 0), (0, 0)])

        decode = tf.function(to_batch, [tf.TensorSpec([None], tf.string)], autograph=False)

        def decoded(batch: list[tuple[str, bytes]]) -> tuple[Digests, Any]:
            ids, encoded = zip(*batch, strict=True)
            with tf.device("CPU"):
                return columnar.parse_ids(ids), decode(tf.constant(encoded))

        stored = stored_images.read(self.dataset, images.only("id", "shard").take(wanted))
        batches = machine.batched(stored, batch_size)
        return machine.in_threads(decoded, batches, min(16, self.threads or machine.cores()))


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
        dataset.targets(features.images),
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
