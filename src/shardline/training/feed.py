"""Builds the tf.data input pipeline of a dataset, for training and for `shardline.load`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast, get_args

import tensorflow as tf

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError
from shardline.datasets.dataset import Dataset
from shardline.nn import crops
from shardline.records.datasets import SPLITS, Shard, Split
from shardline.records.models import ResizeMode
from shardline.settings import Augment, Cache
from shardline.tasks.answers import PADDING
from shardline.tasks.task import Task
from shardline.training import streams
from shardline.training.streams import Feed, FileRange, Stream, as_written

_FEATURES = {
    "image/encoded": tf.io.FixedLenFeature((), tf.string),
    "image/height": tf.io.FixedLenFeature((), tf.int64),
    "image/width": tf.io.FixedLenFeature((), tf.int64),
}
_LABELS = {"image/class/label": tf.io.VarLenFeature(tf.int64)}
_ID = {"image/id": tf.io.FixedLenFeature((), tf.string)}
_PARSE_BYTES = 1 << 20


@dataclass(frozen=True)
class Options:
    """How images are read, and which host's share of them."""

    cache: str = "auto"
    augment: str = "none"
    parallelism: int = 0
    """The number of images decoded at once. 0 chooses it from the number of cores."""
    host: int = 0
    hosts: int = 1
    resize_mode: ResizeMode | None = None
    """How an image becomes the input. The default is a centre crop at the dataset's image size."""
    only: Sequence[str] = ()
    """If given, only the images with these ids are read. Each one's label is its index here."""


def cache_sizes(
    dataset: Dataset, hosts: int, side: int = 0, train_images: int = 0
) -> streams.CacheSizes:
    """Estimates one host's cache sizes for the training and validation splits together.

    Both caches exist at the same time. `train_images` is the number of training images, if
    unlabelled images make it larger than the dataset's.
    """
    pixels = encoded = 0.0
    growth = max(1.0, side / dataset.preprocessing.image_size) ** 2  # For a larger model input.
    for split in SPLITS[:2]:
        overhead = streams.ELEMENT_OVERHEAD * dataset.count(split)
        pixels += overhead + 3 * growth * dataset.manifest.pixels[split]
        encoded += overhead + sum(shard.bytes for shard in dataset.shards(split))
    share = max(1.0, train_images / max(1, dataset.count("train"))) / hosts
    return streams.CacheSizes(share * pixels, share * encoded, storage.is_remote(dataset.root))


def _targets(task: Task, numbers: Any, classes: int) -> Any:
    """Returns `Task.targets` in int32, from a sparse batch of the records' class numbers."""
    if not task.target_shape(classes):
        return tf.cast(numbers.values, tf.int32)
    places = tf.stack([numbers.indices[:, 0], numbers.values], 1)
    ones = tf.ones_like(numbers.values, tf.int32)
    multi_hot = tf.scatter_nd(places, ones, (numbers.dense_shape[0], classes))
    return tf.ensure_shape(multi_hot, (None, classes))


def _parser(dataset: Dataset, only: Sequence[str], record_bytes: float) -> streams.Stage:
    """Returns a stage that parses the wanted records into (bytes, height, width, label)."""
    records_per_batch = max(1, min(256, int(_PARSE_BYTES / record_bytes)))
    features = _FEATURES | (_ID if only else _LABELS)
    if only:
        pairs = tf.lookup.KeyValueTensorInitializer(tf.constant(only), tf.range(len(only)))
        places = tf.lookup.StaticHashTable(pairs, PADDING, experimental_is_anonymous=True)

    def parse(records: Any) -> tuple[Any, ...]:
        encoded, *sides, last = map(tf.io.parse_example(records, features).get, features)
        labels = places.lookup(last) if only else _targets(dataset.task, last, len(dataset.classes))
        return encoded, *(tf.cast(side, tf.int32) for side in sides), labels

    def parsed(records: tf.data.Dataset) -> tf.data.Dataset:
        every = records.batch(records_per_batch).map(as_written(parse)).unbatch()
        return every.filter(as_written(lambda *element: element[-1] != PADDING)) if only else every

    return parsed


def image_feed(dataset: Dataset, shards: list[Shard], options: Options) -> Feed:
    """Returns the input pipeline for these shards of a dataset."""
    resize_mode = options.resize_mode or ResizeMode(
        view="centre", side=dataset.preprocessing.image_size
    )
    size = resize_mode.side
    sizes = cache_sizes(dataset, options.hosts, size, len(options.only))
    mode = streams.resolve_cache(options.cache, sizes)
    record_bytes = max((shard.bytes / shard.records for shard in shards), default=1)
    # Results keep their order, so with one call per core a slow image would leave cores idle.
    threads = options.parallelism or 2 * machine.cores()

    def from_bytes(encoded: Any, height: Any, width: Any, label: Any, draw: Any = None) -> Any:
        if resize_mode.view == "whole":
            return from_pixels(crops.decode(encoded), label, draw)
        return crops.decode_and_crop(encoded, height, width, size, draw), label

    def from_pixels(pixels: Any, label: Any, draw: Any) -> Any:
        return crops.model_input(pixels, resize_mode, draw), label

    def whole(encoded: Any, _height: Any, _width: Any, label: Any) -> Any:
        return crops.at_least(crops.decode(encoded), size), label

    def augmented(element: Any, draw: Any) -> Any:
        convert: Any = from_pixels if mode == "pixels" else from_bytes
        image, label = convert(*element, draw)
        return crops.flip(image, draw) if options.augment == "crop_flip" else image, label

    def prepare(parsed: tf.data.Dataset) -> tf.data.Dataset:
        if mode != "pixels":
            return parsed
        # Without augmentation the crop never changes, so it is what we cache.
        return parsed.map(as_written(from_bytes if options.augment == "none" else whole), threads)

    pieces = [
        FileRange(storage.join(dataset.root, shard.path), 0, shard.records) for shard in shards
    ]
    source = Stream(
        streams.share_of_host(pieces, options.host, options.hosts),
        streams.tfrecord_opener(dataset.root, record_bytes),
        _parser(dataset, options.only, record_bytes),
        prepare,
        record_bytes + streams.ELEMENT_OVERHEAD,
        streams.cache_location(mode),
        is_whole=not options.only,
    )
    plain = None if mode == "pixels" else from_bytes
    return Feed(
        source, plain, None if options.augment == "none" else augmented, 3 * size**2, threads
    )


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
    """Returns one pass over a split, for `shardline.load`, which documents the arguments."""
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
    options = Options(
        cache, augment if training else "none", host=context.input_pipeline_id, hosts=hosts
    )
    feed = image_feed(dataset, dataset.shards(split), options)
    if not training:
        return feed.in_order(batch_size // replicas)
    return feed.one_epoch(batch_size // replicas, count // batch_size * (replicas // hosts), seed)
