"""Sends through a backbone the images whose features the root does not yet have."""

import statistics
import time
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
_BATCHES_BEFORE_RACE = 4
"""The first traces; the others give TensorFlow's time."""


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
    """The backbone for LiteRT in float32, if it was made on the way."""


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

    def features(self, backbone: Any, key: str, eight_bit_key: str | None) -> Features:
        """The keys are `keys.of_features`. With the second, LiteRT may do the work."""
        images = (
            self.dataset.images("train", "validation")
            .only("id", "label", "group", "split", "shard")
            .by_id()
        )
        table, root = FeatureTable(images.digests("id")), self.dataset.root
        exact, rough = FeatureStore(root, key), FeatureStore(root, eight_bit_key or "")
        is_rough = table.take_in(rough.parts() if eight_bit_key else ())
        is_exact = table.take_in(exact.parts())
        is_missing, has_rough = ~is_exact & ~is_rough, bool((is_rough & ~is_exact).any())
        runtime = litert.NAMES[True] if has_rough else "TensorFlow"
        if self.devices.cluster.hosts > 1:  # Only some may have seen another job's tables appear.
            is_missing = np.array(self.devices.maximum_over_hosts(*is_missing.astype(float)), bool)
        converted = None
        if count := int(is_missing.sum()):
            batches, extract = self._batches(images, is_missing), self._extractor(backbone)
            with progress.Bar("Features", count) as bar:

                def run(store: FeatureStore, results: Iterator[tuple[Digests, Vectors]]) -> None:
                    stored = store.adding(results) if self.devices.cluster.is_chief else results
                    table.take_in(bar.track(stored, lambda batch: len(batch[0])))

                race = _Race(backbone, extract, count / self._batch_size if eight_bit_key else 0)
                run(exact, race.exact(batches))
                if faster := race.winner:
                    run(rough if faster.in_eight_bits else exact, faster.stream(batches))
                    runtime = litert.NAMES[has_rough or faster.in_eight_bits]
                    converted = None if faster.in_eight_bits else faster.interpreters.content
        return Features(images, table.vectors, count, runtime, converted)

    def outputs(self, network: Any, images: Examples) -> Vectors:
        """A network's outputs for these images, which are in order of id. Nothing is stored."""
        ids, extract = images.digests("id"), self._extractor(network)
        outputs = np.empty((len(ids), network.output_shape[-1]), np.float32)
        for done, pixels in self._batches(images, np.ones(len(ids), bool)):
            outputs[columnar.positions(ids, done)] = extract(pixels).numpy()[: len(done)]
        return outputs

    def _extractor(self, network: Any) -> Any:
        return extractor(network, self.devices.strategy)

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


@dataclass
class _Race:
    """Goes through batches with TensorFlow, until LiteRT has proved faster, if it does."""

    backbone: Any
    extract: Any
    batches_ahead: float
    winner: litert.Backbone | None = None

    def exact(self, batches: Iterator[tuple[Digests, Any]]) -> Iterator[tuple[Digests, Vectors]]:
        times = []
        for number, (ids, pixels) in enumerate(batches, 1):
            started = time.monotonic()
            rows = self.extract(pixels).numpy()
            times.append(time.monotonic() - started)
            yield ids, rows[: len(ids)]
            if number == _BATCHES_BEFORE_RACE:
                timing = statistics.median(times[1:]), self.batches_ahead - number
                self.winner = litert.if_faster(
                    self.backbone, litert.multiplies_bytes(), pixels, rows, *timing
                )
                if self.winner:
                    return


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
