"""`shardline.load`: the feed for people who bring their own training code."""

from typing import cast, get_args

import tensorflow as tf

from shardline.datasets.dataset import Dataset
from shardline.errors import InputError
from shardline.feed import images
from shardline.records.datasets import SPLITS, Split
from shardline.settings import Augment, Cache


def one_pass(
    dataset: Dataset,
    split: str,
    batch_size: int,
    *,
    training: bool,
    cache: str,
    augment: str,
    seed: int | None,
    context: tf.distribute.InputContext | None,
) -> tf.data.Dataset:
    """Checks the arguments of `shardline.load`, which describes them."""
    for name, value, allowed in (
        ("split", split, SPLITS),
        ("cache", cache, get_args(Cache)),
        ("augment", augment, get_args(Augment)),
    ):
        if value not in allowed:
            raise InputError(f"`{name}` should be one of {', '.join(allowed)}; got {value!r}.")
    context = context or tf.distribute.InputContext()
    replicas = context.num_replicas_in_sync
    if batch_size < 1 or batch_size % replicas:
        raise InputError(
            f"`batch_size` should be a positive multiple of {replicas}; got {batch_size}."
        )
    count = dataset.count(split := cast(Split, split))
    if count < (batch_size if training else 1):
        raise InputError(
            f"The {split} split has {count} images: too few for a batch of {batch_size}."
        )

    hosts = context.num_input_pipelines
    options = images.Options(
        cache, augment if training else "none", host=context.input_pipeline_id, hosts=hosts
    )
    feed = images.feed(dataset, dataset.shards(split), options)
    if not training:
        return feed.in_order(batch_size // replicas)
    return feed.one_epoch(batch_size // replicas, count // batch_size * (replicas // hosts), seed)
