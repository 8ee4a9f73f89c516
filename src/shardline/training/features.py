"""Computes backbone features for the images whose features are not yet stored in the root."""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from shardline.base import machine, progress
from shardline.datasets import stored_images
from shardline.datasets.dataset import Dataset
from shardline.exports import converting
from shardline.inference import feature_job, stored_backbone
from shardline.inference.extractor import Extractor
from shardline.nn import crops
from shardline.nn.networks import Network
from shardline.records.datasets import Split
from shardline.records.models import Hardware, ResizeMode
from shardline.registry import models
from shardline.registry.features import Batch, Features, FeatureStore, Vectors, for_training
from shardline.settings import Settings, catalog
from shardline.table import columnar
from shardline.table.columnar import Digests, Mask
from shardline.table.examples import Examples
from shardline.training.engine import Devices

_PER_REPLICA = {"cpu": 8, "gpu": 64, "tpu": 128}
"""The batch size per replica, for images of the usual size."""


@dataclass(frozen=True)
class Extraction:
    """Runs a dataset's images through a network. Every host must make the same calls."""

    dataset: Dataset
    resize_mode: ResizeMode
    devices: Devices
    settings: Settings
    threads: int = 0
    fitting_batch: int = 0
    """A global batch that is known to fit in memory, if there is one."""

    @property
    def _batch_size(self) -> int:
        if self.fitting_batch:
            return self.fitting_batch
        area = max(1, round(self.resize_mode.side / catalog.USUAL_SIZE)) ** 2
        each = max(1, _PER_REPLICA[self.devices.kind] // area)
        if self.devices.kind == "cpu" and self.devices.cluster.hosts == 1:
            each = max(each, machine.cores())
        return each * self.devices.hardware.replicas

    def features(
        self,
        network: Network,
        key: str,
        splits: Sequence[Split] = ("train", "validation"),
        extractor: Extractor | None = None,
    ) -> Features:
        """Returns the features of some splits, and computes those missing from the store `key`.

        If an `extractor` is given, it computes them as a job, instead of the network's backbone.
        """
        store = FeatureStore(self.dataset.root, key, network.layout)
        backbone = network.halves(self.resize_mode.side)[0]

        def compute(images: Examples) -> Iterable[Batch]:
            if extractor:
                return feature_job.add(extractor, key, self.dataset, images, self.settings)
            results = self.on_devices(backbone, stored_images.read(self.dataset, images))
            with progress.Bar("Features", len(images)) as bar:
                for ids, _ in store.saving(results) if self.devices.cluster.is_chief else results:
                    bar.advance(len(ids))
            self.devices.wait_for_all_hosts()
            return ()

        def on_any_host(is_missing: Mask) -> Mask:
            """Marks the images that any host lacks. Only some may have seen another job's files."""
            if self.devices.cluster.hosts == 1:
                return is_missing
            return np.array(self.devices.maximum_over_hosts(*is_missing.astype(float)), bool)

        return for_training(store, self.dataset.images(*splits), compute, on_any_host)

    def extractor(self, network: Network, key: str) -> Extractor | None:
        """Returns the backbone under LiteRT, as it will be served.

        Returns None with JAX, an accelerator or several replicas, or if LiteRT cannot run it.
        """
        if self.devices.hardware != Hardware() or self.devices.engine == "jax":
            return None
        model = models.with_backbone(self.dataset.root, key)
        if model and model.find(models.BACKBONE_FILE):
            return stored_backbone.extractor_of(model)
        backbone = network.halves(self.resize_mode.side)[0]
        with contextlib.suppress(converting.Unconvertible):  # Reported when the model is stored.
            content = converting.backbone_to_litert(backbone, network.layout)
            return Extractor(content, self.resize_mode, network.layout)
        return None

    def outputs(self, network: Any, images: Examples) -> Vectors:
        """Returns a network's outputs for images that are sorted by id. Nothing is stored."""
        ids = images.digests("id")
        outputs = np.empty((len(ids), network.output_shape[-1]), np.float32)
        for done, rows in self.on_devices(network, stored_images.read(self.dataset, images)):
            outputs[columnar.positions(ids, done)] = rows
        return outputs

    def on_devices(
        self, network: Any, stored: Iterator[tuple[str, bytes]]
    ) -> Generator[tuple[Digests, Vectors], None, None]:
        """Yields batches of ids and a network's outputs for stored images.

        Batches are padded to one size for the network, and the padding is removed from the outputs.
        """
        side, batch_size = self.resize_mode.side, self._batch_size

        def to_batch(encoded: Any) -> Any:
            pixels = tf.map_fn(
                lambda one: crops.model_input(crops.decode(one), self.resize_mode),
                encoded,
                fn_output_signature=tf.TensorSpec((side, side, 3), tf.uint8),
            )
            return tf.pad(pixels, [(0, batch_size - tf.shape(pixels)[0]), (0, 0), (0, 0), (0, 0)])

        decode = tf.function(to_batch, [tf.TensorSpec([None], tf.string)], autograph=False)

        def decode_batch(batch: list[tuple[str, bytes]]) -> tuple[Digests, Any]:
            ids, encoded = zip(*batch, strict=True)
            with tf.device("CPU"):
                return columnar.parse_ids(ids), decode(tf.constant(encoded))

        extract = self.devices.compile_forward(network)
        threads = min(16, self.threads or machine.cores())
        for ids, pixels in machine.in_threads(
            decode_batch, machine.batched(stored, batch_size), threads
        ):
            yield ids, extract(pixels)[: len(ids)]
