"""Computes a frozen backbone's features once per shard, and keeps them in the root.

Datasets share unchanged shards, so tomorrow's run pays only for the shards that changed.
"""

import posixpath
from typing import Any

import tensorflow as tf

from shardline import progress, storage
from shardline.data.dataset import Dataset
from shardline.data.shards import Shard
from shardline.feed import features, images
from shardline.feed.batches import PADDING
from shardline.feed.stream import Piece
from shardline.training.strategies import Devices

_PER_REPLICA = {"cpu": 32, "gpu": 64, "tpu": 128}


def compute(
    dataset: Dataset, backbone: Any, devices: Devices, key: str, parallelism: int
) -> dict[str, list[Piece]]:
    """The feature files of the training and validation splits. `key` names the backbone."""

    def path(shard: Shard) -> str:
        return storage.join(dataset.root, "features", key, posixpath.basename(shard.path) + ".f32")

    def is_whole(shard: Shard) -> bool:
        file = storage.stat(path(shard))
        width = backbone.output_shape[-1]
        return file is not None and file.size == shard.records * features.row_bytes(width)

    shards = dataset.shards("train") + dataset.shards("validation")
    lacking = devices.largest(*(not is_whole(shard) for shard in shards))
    if missing := [shard for shard, lacks in zip(shards, lacking, strict=True) if lacks]:
        extract = extractor(backbone, devices.strategy)
        batch_size = _PER_REPLICA[devices.kind] * devices.hardware.replicas
        with progress.Bar("Features", sum(shard.records for shard in missing)) as bar:
            for shard in missing:
                steps = -(-shard.records // batch_size)
                feed = images.feed(dataset, [shard], images.Options("none", "none", parallelism))
                rows = []
                for pixels, labels in feed.padded(batch_size, steps).take(steps):
                    real = labels.numpy() != PADDING
                    rows.append(
                        features.encode(extract(pixels).numpy()[real], labels.numpy()[real])
                    )
                    bar.advance(int(real.sum()))
                if devices.cluster.is_chief:
                    storage.write(path(shard), b"".join(rows))
        devices.largest(0)  # No host reads a file before the chief has written it.
    return {
        split: [Piece(path(shard), 0, shard.records) for shard in dataset.shards(split)]
        for split in ("train", "validation")
    }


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
