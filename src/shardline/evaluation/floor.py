"""The floor under the gate: a first model must do better than not looking at the images."""

import collections
from typing import NamedTuple

from shardline.datasets import blankness
from shardline.datasets.dataset import Dataset
from shardline.errors import first_few
from shardline.records.evaluations import Metrics
from shardline.registry.models import Model
from shardline.settings import Gate
from shardline.tasks.task import Answers, Task

Scored = tuple[Answers, Metrics]


class Standing(NamedTuple):
    """Against guessing. Both are empty for a model that is clearly better."""

    objection: str = ""
    warning: str = ""


def standing(task: Task, tested: Scored, pooled: Scored, gate: Gate) -> Standing:
    """`pooled` adds the held-out images, which count unless the test images contradict them."""
    if not gate.beat_guessing:
        return Standing()
    (answers, metrics), (_, on_test) = pooled, tested
    if metrics.headline > on_test.headline_interval[1]:
        answers, metrics = tested
    guessing, score = task.guessing(answers), metrics.headline

    def is_clear(score: float) -> bool:
        return guessing.chance_of(score) < gate.significance

    if is_clear(score):
        if names := task.classes_not_found(metrics, gate.significance):
            row = metrics.per_class[names[0]]
            return Standing(
                f"It finds {first_few(names, 3)} less often than guessing would: its recall for "
                f"{names[0]!r} is {row.recall:.1%} on {row.count:,} images."
            )
        return Standing()
    scores = f"its {task.headline_name} is {score:.1%}, where guessing gets {guessing.score:.1%}"
    half_its_errors = (1 + guessing.score) / 2
    if metrics.count < gate.min_images or (
        score > guessing.score and not is_clear(half_its_errors)
    ):
        return Standing(
            warning=f"{on_test.count:,} test images are too few to tell whether it beats guessing: "
            f"{scores}. Add images, or raise data.test."
        )
    return Standing(f"It is not clearly better than guessing: {scores}.")


def likely_cause(model: Model, dataset: Dataset, metrics: Metrics, answers: Answers) -> str:
    """Why a model is no better than guessing, as far as the evidence goes."""
    card, training = model.card, model.card.training
    trained = dict(zip(dataset.classes, dataset.manifest.class_counts["train"], strict=True))
    untrained = {
        n: row.count for n, row in metrics.per_class.items() if row.count and not trained.get(n)
    }
    if 3 * sum(untrained.values()) > metrics.count:
        return f"It had no training images of {first_few(untrained, 3)}, so check the splits."
    if blank := blankness.note(dataset):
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
