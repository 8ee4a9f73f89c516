"""One thin KFP component per step. Each also works on its own, in any other pipeline."""

from shardline.components.image import DEFAULT_IMAGE, on_image
from shardline.components.production import drift, predict
from shardline.components.steps import evaluate, promote, record_ending, scan, shard, train

__all__ = [
    "DEFAULT_IMAGE",
    "drift",
    "evaluate",
    "on_image",
    "predict",
    "promote",
    "record_ending",
    "scan",
    "shard",
    "train",
]
