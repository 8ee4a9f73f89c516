"""Fits a model's review thresholds to the settings' targets. Changing them needs no training."""

import itertools

import numpy as np

from shardline import tasks
from shardline.datasets.dataset import Dataset
from shardline.records.models import ModelCard
from shardline.records.thresholds import RecallTarget, Review
from shardline.registry.features import Vectors
from shardline.settings import schema
from shardline.table import columnar
from shardline.table.columnar import Digests
from shardline.table.images import fold_hashes
from shardline.tasks import recall, statistics

HeldOutAnswers = tuple[Digests, Vectors] | None
"""The ids of the images that training held out, and the model's probabilities for them."""


def review_rule_for(
    card: ModelCard, wanted: schema.Review, dataset: Dataset, answers: HeldOutAnswers
) -> Review:
    """Returns the review rule that the settings ask for, for a model of this dataset."""
    review, task = card.review, tasks.named(card.task, card.thresholds)
    images = dataset.images("train", "validation").by_id()
    ids, chances = answers or (np.empty(0, "S16"), np.empty((0, len(card.classes)), np.float32))
    images = images.take(columnar.positions(images.digests("id"), ids))
    truth = task.multi_hot(dataset.targets(images), len(dataset.classes))
    if len(images):
        is_right = (task.decided(chances) == truth).all(1)
        balanced = statistics.balanced_coverage(
            task.confidence(chances), is_right, images.values("label"), review.worth_each
        )
        review = review.replace(balanced=balanced)

    def recall_target(names: tuple[str, ...], target: float) -> RecallTarget:
        is_targeted = np.isin(dataset.classes, names)
        is_true = np.asarray(truth[:, is_targeted].any(1))
        summed = chances[is_true][:, is_targeted].sum(1)
        return recall.fit_threshold(names, target, summed, fold_hashes(images.take(is_true)))

    recall_targets = list(
        itertools.starmap(recall_target, recall.targets(wanted, dataset.classes, task).items())
    )
    return statistics.review_aimed_at(review, wanted.precision).replace(
        recall_targets=recall_targets or None
    )
