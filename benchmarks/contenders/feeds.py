"""tf.data feeds of 224 px crops with flips: python -m ... NAME ROOT [SOURCE]

The ablation's feeds each add one thing to the one before.
"""

import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import shardline
from benchmarks.contenders.timing import BATCH, SIZE, report_rate, train_shards
from shardline import storage
from shardline.nn import crops

AUTO = tf.data.AUTOTUNE
FEATURES = {
    "image/encoded": tf.io.FixedLenFeature((), tf.string),
    "image/class/label": tf.io.FixedLenFeature((), tf.int64),
}


def full_decode(encoded: Any) -> Any:
    """As the tutorials do it: the whole image, as float32, resized, cropped and flipped."""
    image = tf.image.resize(tf.io.decode_jpeg(encoded, channels=3), (256, 256))
    return tf.image.random_flip_left_right(tf.image.random_crop(image, (SIZE, SIZE, 3)))


def from_records(root: str, stage: int) -> tf.data.Dataset:
    """From stage 1 prefetch, then parallel interleave, parallel map and vectorised parsing."""
    files = tf.data.Dataset.from_tensor_slices(train_shards(root)).repeat()
    if stage >= 2:
        records = files.interleave(tf.data.TFRecordDataset, num_parallel_calls=AUTO)
    else:
        records = tf.data.TFRecordDataset(files)
    records = records.shuffle(1024)
    if stage >= 4:
        records = (
            records.batch(BATCH).map(lambda batch: tf.io.parse_example(batch, FEATURES)).unbatch()
        )

    def example(record: Any) -> Any:
        parsed = record if stage >= 4 else tf.io.parse_single_example(record, FEATURES)
        return full_decode(parsed["image/encoded"]), parsed["image/class/label"]

    batches = records.map(example, AUTO if stage >= 3 else None).batch(BATCH)
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = stage >= 3
    options.experimental_optimization.inject_prefetch = False
    return (batches.prefetch(AUTO) if stage >= 1 else batches).with_options(options)


def from_files(source: str, threads: int) -> tf.data.Dataset:
    paths = [storage.join(source, file.name) for file in storage.walk(source)]
    files = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths)).repeat()
    images = files.map(lambda path: full_decode(tf.io.read_file(path)), threads or AUTO)
    options = tf.data.Options()
    options.threading.private_threadpool_size = threads
    return images.batch(BATCH).prefetch(AUTO).with_options(options)


def decode_only(root: str) -> tf.data.Dataset:
    """The limit for a feed that decodes: whole images from memory, and nothing else."""
    parsed = (
        tf.data.TFRecordDataset(train_shards(root))
        .take(1024)
        .map(lambda record: tf.io.parse_single_example(record, FEATURES)["image/encoded"])
    )
    sizes = parsed.cache().repeat().map(lambda encoded: tf.size(crops.decode(encoded)), AUTO)
    return sizes.batch(BATCH).prefetch(2)


def main(name: str, root: str, source: str = "", threads: str = "0") -> None:
    feeds: dict[str, Callable[[], tf.data.Dataset]] = {
        "files": lambda: from_files(source, int(threads)),
        "decode": lambda: decode_only(root),
    }
    if name.isdecimal():
        dataset = from_records(root, int(name))
    elif name in feeds:
        dataset = feeds[name]()
    else:
        dataset = shardline.load(root, "train", BATCH, cache=name).repeat()
    epoch = shardline.info(root)["splits"]["train"] // BATCH
    # Past the first epoch where that fills a cache, and long enough to cross epochs on a bucket.
    warm_up = epoch + 40 if name == "auto" else 20 if name != "files" else 1
    report_rate(iter(dataset), warm_up, 8 if storage.is_remote(root) else 3)


if __name__ == "__main__":
    main(*sys.argv[1:])
