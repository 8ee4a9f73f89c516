"""A model's thresholds for review, as the settings ask for them. Others take no new training."""

import numpy as np

from shardline.datasets.dataset import Dataset
from shardline.records.thresholds import Review, Watch
from shardline.registry.features import Vectors
from shardline.settings import schema
from shardline.table import columnar
from shardline.table.columnar import Digests
from shardline.table.images import lots
from shardline.tasks import recall, statistics

HeldOutAnswers = tuple[Digests, Vectors] | None
"""The ids of the images that training held out, and the model's probabilities for them."""


def aimed(
    review: Review, wanted: schema.Review, dataset: Dataset, answers: HeldOutAnswers
) -> Review:
    """For a model of this dataset."""
    targets = recall.targets(wanted, dataset.classes, dataset.task).items()
    watches = [_watch(names, target, dataset, answers) for names, target in targets]
    return statistics.review_aimed_at(review, wanted.precision).replace(watches=watches or None)


def _watch(
    names: tuple[str, ...], target: float, dataset: Dataset, answers: HeldOutAnswers
) -> Watch:
    if answers is None:
        return recall.fitted(names, target, np.empty(0, np.float32), np.empty(0, int))
    (ids, chances), images = answers, dataset.images("train", "validation").by_id()
    images = images.take(columnar.positions(images.digests("id"), ids))
    is_watched = np.isin(dataset.classes, names)
    is_true = dataset.task.marks(dataset.targets(images), len(is_watched))[:, is_watched].any(1)
    return recall.fitted(
        names, target, chances[is_true][:, is_watched].sum(1), lots(images)[is_true]
    )
