"""One thin KFP component per step. Each also works alone, in somebody else's pipeline."""

from shardline.components.evaluate import evaluate
from shardline.components.image import DEFAULT_IMAGE, on_image
from shardline.components.promote import promote
from shardline.components.record_ending import record_ending
from shardline.components.scan import scan
from shardline.components.shard import shard
from shardline.components.train import train

__all__ = [
    "DEFAULT_IMAGE",
    "evaluate",
    "on_image",
    "promote",
    "record_ending",
    "scan",
    "shard",
    "train",
]
