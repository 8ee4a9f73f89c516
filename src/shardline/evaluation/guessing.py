"""Judges a root's first model against guessing, since there is no champion to compare it with."""

import collections
from typing import NamedTuple

from shardline.base.errors import first_few
from shardline.datasets import stored_images
from shardline.datasets.dataset import Dataset
from shardline.records.evaluations import Metrics
from shardline.registry.models import Model
from shardline.settings import Gate
from shardline.tasks.answers import Answers
from shardline.tasks.task import Task

Scored = tuple[Answers, Metrics]

_LEAST_GAIN = 0.2
"""The share of the gap between guessing and a perfect score that a first model must close.

This is Cohen's kappa, for which agreement below 0.2 is conventionally called slight.
"""
_WEAK_SCORE = 0.5


class AgainstGuessing(NamedTuple):
    """The result of comparing a model with guessing. Both texts are empty if it clearly wins."""

    objection: str = ""
    warning: str = ""


def against_guessing(task: Task, tested: Scored, pooled: Scored, gate: Gate) -> AgainstGuessing:
    """Returns an objection to a model that is not well above guessing, or a warning if in doubt.

    `pooled` adds the held-out images, which count unless the test images contradict them.
    """
    if not gate.beat_guessing:
        return AgainstGuessing()
    (answers, metrics), (_, on_test) = pooled, tested
    if metrics.headline > on_test.headline_interval[1]:
        answers, metrics = tested
    guessing, score = task.guessing(answers), metrics.headline

    def is_clear(score: float) -> bool:
        return guessing.chance_of(score) < gate.significance

    scores = f"its {task.headline_name} is {score:.1%}, where guessing gets {guessing.score:.1%}"
    if is_clear(score):
        if score - guessing.score < _LEAST_GAIN * (1 - guessing.score):
            return AgainstGuessing(f"It is hardly better than guessing: {scores}.")
        if names := task.classes_not_found(metrics, gate.significance):
            row = metrics.per_class[names[0]]
            return AgainstGuessing(
                f"It finds {first_few(names, 3)} less often than guessing would: its recall for "
                f"{names[0]!r} is {row.recall:.1%} on {row.count:,} images."
            )
        if score < _WEAK_SCORE:
            return AgainstGuessing(
                warning=f"It is a weak model: {scores}. Check in the data report that the classes "
                "are the ones that you meant."
            )
        return AgainstGuessing()
    half_its_errors = (1 + guessing.score) / 2
    if metrics.count < gate.min_images or (
        score > guessing.score and not is_clear(half_its_errors)
    ):
        return AgainstGuessing(
            warning=f"{on_test.count:,} test images are too few to tell whether it beats guessing: "
            f"{scores}. Add images, or raise data.test."
        )
    return AgainstGuessing(f"It is not clearly better than guessing: {scores}.")


def likely_cause(model: Model, dataset: Dataset, metrics: Metrics, answers: Answers) -> str:
    """Returns a message with the likeliest reason why a model is no better than guessing."""
    card, training = model.card, model.card.training
    trained = dict(zip(dataset.classes, dataset.manifest.class_counts["train"], strict=True))
    untrained = {
        n: row.count for n, row in metrics.per_class.items() if row.count and not trained.get(n)
    }
    if 3 * sum(untrained.values()) > metrics.count:
        return f"It had no training images of {first_few(untrained, 3)}, so check the splits."
    if blank := stored_images.blankness_note(dataset):
        return blank
    held_out = training.validation_accuracy or 0
    if held_out > (1 + (metrics.guessing or 0)) / 2 > metrics.accuracy:
        return (
            f"It got {held_out:.1%} of its validation images right, so the test images are "
            "probably labelled differently, or come from elsewhere."
        )
    said = collections.Counter(answer.predicted for answer in answers.by_id.values())
    (commonest, count), *_ = said.most_common(1)
    habit = ""
    if count > 0.95 * metrics.count:
        habit = f"It answers {model.task.shown(commonest)!r} nearly always. "
    if card.recipe.mode == "scratch":
        return (
            f"{habit}It was trained from scratch, for {training.steps:,} steps: it may need more "
            "train.epochs or a pretrained model, or the labels may not match the images."
        )
    return (
        f"{habit}The labels may not match the images: look at the samples in the data report, and "
        "at where the labels came from."
    )
