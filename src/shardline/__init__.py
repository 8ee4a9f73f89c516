"""Turns labelled images into a tested classifier that is ready to serve.

Importing this package imports neither TensorFlow nor Beam.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from shardline.base.errors import InputError, ShardlineError

if TYPE_CHECKING:
    import tensorflow as tf

    from shardline.base import placeholders
    from shardline.cli.from_python import SettingsLike
    from shardline.datasets.stored_images import ImageDataset
    from shardline.records.answers import Prediction
    from shardline.records.runs import RunSummary, ShardResult
    from shardline.serving.classifier import Classifier
    from shardline.serving.heat_maps import Explanation
    from shardline.steps import component_api

__all__ = [
    "Classifier",
    "Explanation",
    "ImageDataset",
    "InputError",
    "Prediction",
    "RunSummary",
    "ShardResult",
    "ShardlineError",
    "component_api",
    "info",
    "load",
    "placeholders",
    "run",
    "shard",
]

_MODULE_OF_CLASS = {
    "Classifier": "serving.classifier",
    "Explanation": "serving.heat_maps",
    "ImageDataset": "datasets.stored_images",
    "Prediction": "records.answers",
    "RunSummary": "records.runs",
    "ShardResult": "records.runs",
}
_MODULES = {"component_api": "steps.component_api", "placeholders": "base.placeholders"}


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"shardline.{_MODULES[name]}")
        if name not in _MODULE_OF_CLASS:
            raise AttributeError(f"module 'shardline' has no attribute {name!r}")
        return getattr(importlib.import_module(f"shardline.{_MODULE_OF_CLASS[name]}"), name)


def run(
    source: "str | os.PathLike[str] | Any",
    root: str | os.PathLike[str] = "./shardline-root",
    settings: "SettingsLike" = None,
    *,
    force: bool = False,
    verbose: bool = False,
) -> "RunSummary":
    """Runs the whole pipeline on this machine, as `shardline run` does.

    Args:
        source: The labelled images: a path, a gs:// or s3:// URI, or a pandas or Arrow table.
        root: Where datasets, models and history are kept.
        settings: Such as `{"train.epochs": 5}`, with dotted or nested keys; or a YAML file's path.
        force: Train afresh even if nothing has changed.
        verbose: Print the progress to stderr.

    Raises:
        InputError: For bad data or settings.
        ShardlineError: For any other failure.
    """
    from shardline.cli import from_python
    from shardline.records.runs import RunSummary

    flags = ["--force"] if force else []
    return RunSummary.model_validate(
        from_python.call("run", source, root, settings, verbose, *flags)
    )


def shard(
    source: "str | os.PathLike[str] | Any",
    root: str | os.PathLike[str] = "./shardline-root",
    settings: "SettingsLike" = None,
    *,
    verbose: bool = False,
) -> "ShardResult":
    """Scans and shards a source, as `shardline shard` does. See `run` for the arguments."""
    from shardline.cli import from_python
    from shardline.records.runs import ShardResult

    return ShardResult.model_validate(from_python.call("shard", source, root, settings, verbose))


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
    """Returns one pass over a split, as batches of `(uint8 images, int32 labels)`.

    For multi-label data, the labels are multi-hot: a 0 or a 1 for every class.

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
        dataset: A dataset's id, or a prefix of it; the newest by default.
    """
    from shardline import storage
    from shardline.datasets.dataset import load as load_dataset
    from shardline.training.feed import one_pass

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
    """Returns a dataset's `id`, `classes` in label order, `image_size`, `splits` and `counts`."""
    from shardline import storage
    from shardline.datasets.dataset import load as load_dataset

    found = load_dataset(storage.absolute(root), dataset)
    return {
        **found.summary().with_full_paths(found.root).model_dump(),
        "image_size": found.preprocessing.image_size,
        "class_counts": found.manifest.class_counts,
    }
