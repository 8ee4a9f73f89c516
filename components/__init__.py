"""One thin KFP component per step. Each also works alone, in somebody else's pipeline."""

from shardline.components.drift import drift
from shardline.components.evaluate import evaluate
from shardline.components.image import DEFAULT_IMAGE, on_image
from shardline.components.predict import predict
from shardline.components.promote import promote
from shardline.components.record_ending import record_ending
from shardline.components.scan import scan
from shardline.components.shard import shard
from shardline.components.train import train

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
