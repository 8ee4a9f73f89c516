"""The images of `data.unlabelled`: a dataset with no classes, which a labelled one refers to."""

import numpy as np

from shardline import storage, tasks
from shardline.base.errors import InputError, NeedsChoice
from shardline.datasets import dataset as datasets
from shardline.datasets import decisions
from shardline.datasets import listing as listings
from shardline.datasets.dataset import Dataset
from shardline.datasets.decision_log import Decisions
from shardline.datasets.listing import Listing
from shardline.settings import Data
from shardline.sources import reading
from shardline.table import columnar
from shardline.table.columnar import Coded
from shardline.table.images import Images

IN_SOURCE = "it is in the source too"


def scan(labelled: Listing, root: str, settings: Data) -> Listing:
    """Lists the images of `data.unlabelled`, all in the training split.

    Images that the labelled source also has, or that a reviewer has left out, are ignored.
    """
    path = storage.absolute(settings.unlabelled)
    if storage.exists(path):
        raise InputError(f"data.unlabelled should be a folder of images, and {path} is a file.")
    found = reading.without_labels(path, root, settings)
    examples = listings.assign_ids(found.examples, found.base, root)
    is_open = examples.where("outcome", "")
    is_known = is_open & (labelled.images.find(examples.digests("id")) >= 0)
    inner = path.removeprefix(storage.join(labelled.source, ""))
    if inner != path and is_known.any() and is_known[is_open].all():
        raise NeedsChoice(
            "data.unlabelled lies within the source, which would give its images a label.",
            {"data.exclude": [*settings.exclude, f"{inner}/"]},
        )
    examples = examples.with_outcome(np.flatnonzero(is_known), "ignored", IN_SOURCE)
    standing = Decisions(root).standing.items()
    unwanted = columnar.parse_ids([id for id, decision in standing if decision.labels is None])
    is_unwanted = is_open & ~is_known & np.isin(examples.digests("id"), unwanted)
    examples = examples.with_outcome(np.flatnonzero(is_unwanted), "ignored", decisions.LEFT_OUT)
    for column in ("split", "given_split"):
        examples = examples.with_column(column, Coded(np.zeros(len(examples), np.int8), ["train"]))
    task, images = tasks.MULTI_LABEL, Images.among(examples)
    return Listing(path, found.base, [], examples, images, "", task, None, is_for_training=False)


def of_dataset(dataset: Dataset) -> Dataset | None:
    """Returns the unlabelled dataset that was sharded with this one, or None if there is none."""
    id = dataset.manifest.unlabelled
    return datasets.read(dataset.root, id) if id else None
