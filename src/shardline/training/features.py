"""Sends through a backbone the images whose features the root does not yet have."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from shardline import storage
from shardline.base import machine, progress
from shardline.datasets import stored_images
from shardline.datasets.dataset import Dataset
from shardline.records.datasets import Split
from shardline.records.models import Framing, Hardware
from shardline.registry import models
from shardline.registry.features import Features, FeatureStore, Vectors, to_learn_from
from shardline.serving import feature_job
from shardline.serving.extractor import Extractor
from shardline.settings import Settings, catalog
from shardline.table import columnar
from shardline.table.columnar import Digests, Mask
from shardline.table.examples import Examples
from shardline.training import converting, crops, pooling
from shardline.training.strategies import Devices

_PER_REPLICA = {"cpu": 8, "gpu": 64, "tpu": 128}
"""Of images of the usual size."""


@dataclass(frozen=True)
class Extraction:
    """How a dataset's images go through a network. Every host must make the same calls."""

    dataset: Dataset
    framing: Framing
    devices: Devices
    settings: Settings
    threads: int = 0
    fitting_batch: int = 0
    """A global batch that is known to fit in memory, if there is one."""

    @property
    def _batch_size(self) -> int:
        if self.fitting_batch:
            return self.fitting_batch
        area = max(1, round(self.framing.side / catalog.USUAL_SIZE)) ** 2
        each = max(1, _PER_REPLICA[self.devices.kind] // area)
        if self.devices.kind == "cpu" and self.devices.cluster.hosts == 1:
            each = max(each, machine.cores())
        return each * self.devices.hardware.replicas

    def features(
        self,
        backbone: Any,
        key: str,
        splits: Sequence[Split] = ("train", "validation"),
        extractor: Extractor | None = None,
    ) -> Features:
        """`key` is `keys.of_features`. An `extractor` runs in the backbone's place, as a job."""
        store = FeatureStore(self.dataset.root, key, pooling.layout_of(backbone))

        def add(images: Examples) -> None:
            if extractor:
                feature_job.add(extractor, store, self.dataset, images, self.settings)
                return
            results = self.under_tensorflow(backbone, stored_images.read(self.dataset, images))
            with progress.Bar("Features", len(images)) as bar:
                for ids, _ in store.adding(results) if self.devices.cluster.is_chief else results:
                    bar.advance(len(ids))
            self.devices.wait_for_all_hosts()

        def on_any_host(is_missing: Mask) -> Mask:
            """Only some may have seen another job's tables."""
            if self.devices.cluster.hosts == 1:
                return is_missing
            return np.array(self.devices.maximum_over_hosts(*is_missing.astype(float)), bool)

        return store.gathered(to_learn_from(self.dataset.images(*splits)), add, on_any_host)

    def extractor(self, backbone: Any, key: str) -> Extractor | None:
        """The one that will be served, unless there is an accelerator or LiteRT cannot run it."""
        if self.devices.hardware != Hardware():
            return None
        twin, layout = models.with_backbone(self.dataset.root, key), pooling.layout_of(backbone)
        if twin and (stored := twin.find(models.BACKBONE_FILE)):
            return Extractor(storage.read(stored), self.framing, layout)
        with contextlib.suppress(converting.Unconvertible):  # Storing the model will say so.
            return Extractor(converting.backbone_to_litert(backbone), self.framing, layout)
        return None

    def outputs(self, network: Any, images: Examples) -> Vectors:
        """A network's outputs for these images, which are in order of id. Nothing is stored."""
        ids = images.digests("id")
        outputs = np.empty((len(ids), network.output_shape[-1]), np.float32)
        for done, rows in self.under_tensorflow(network, stored_images.read(self.dataset, images)):
            outputs[columnar.positions(ids, done)] = rows
        return outputs

    def under_tensorflow(
        self, network: Any, stored: Iterator[tuple[str, bytes]]
    ) -> Generator[tuple[Digests, Vectors], None, None]:
        """A network's outputs for stored images, from batches that are filled up to one size."""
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

        extract = on_replicas(network, self.devices.strategy)
        threads = min(16, self.threads or machine.cores())
        for ids, pixels in machine.in_threads(
            decoded, machine.batched(stored, batch_size), threads
        ):
            yield ids, extract(pixels).numpy()[: len(ids)]


def on_replicas(backbone: Any, strategy: Any) -> Any:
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
