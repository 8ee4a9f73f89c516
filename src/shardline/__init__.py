"""Labelled images in; a tested, servable classifier out.

Importing this package imports neither TensorFlow nor Beam.
"""

import os
from typing import TYPE_CHECKING, Any

from shardline import released
from shardline.errors import InputError, ShardlineError

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = ["InputError", "ShardlineError", "info", "load"]

released.install()


def load(
    root: str | os.PathLike[str],
    split: str = "train",
    batch_size: int = 32,
    *,
    training: bool | None = None,
    cache: str = "auto",
    augment: str = "crop_flip",
    seed: int | None = None,
    input_context: "tf.distribute.InputContext | None" = None,
    dataset: str | None = None,
) -> "tf.data.Dataset":
    """One pass over a split, as batches of `(uint8 images, int32 labels)`.

    With several labels per image, each image's labels are a 0 or a 1 for every class.

    Args:
        root: A folder or bucket URI that `shardline shard` or `shardline run` wrote to.
        split: `train`, `validation` or `test`.
        batch_size: The global batch size.
        training: Shuffle and augment afresh on each pass, and yield only full batches. Otherwise
            every image comes once, centre-cropped. True by default for the `train` split.
        cache: `auto`, `pixels`, `bytes`, `disk` or `none`.
        augment: `none`, `crop` or `crop_flip`; applies when training.
        seed: Makes the order and the crops repeatable.
        input_context: From `distribute_datasets_from_function`. The result is then this host's
            share of the images, in per-replica batches.
        dataset: A dataset's id, or its start; the newest by default.
    """
    from shardline import storage
    from shardline.datasets.dataset import load as load_dataset
    from shardline.feed.public import one_pass

    return one_pass(
        load_dataset(storage.absolute(root), dataset),
        split,
        batch_size,
        training=split == "train" if training is None else training,
        cache=cache,
        augment=augment,
        seed=seed,
        context=input_context,
    )


def info(root: str | os.PathLike[str], *, dataset: str | None = None) -> dict[str, Any]:
    """A dataset's `id`, `classes` in label order, `image_size`, `splits` and `counts`."""
    from shardline import storage
    from shardline.datasets.dataset import load as load_dataset

    found = load_dataset(storage.absolute(root), dataset)
    return {
        **found.summary().with_full_paths(found.root).model_dump(),
        "image_size": found.preprocessing.image_size,
        "class_counts": found.manifest.class_counts,
    }
