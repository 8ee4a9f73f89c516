"""The verdict on a model: against the root's champion, or as the first against guessing."""

import collections
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from shardline.base.errors import first_few
from shardline.datasets import stored_images
from shardline.datasets.dataset import Dataset
from shardline.evaluation import gate
from shardline.evaluation.assessment import Assessment
from shardline.evaluation.comparison import Bench, Comparison
from shardline.records.evaluations import Decision, Metrics, Verdict
from shardline.registry import accepted, champion
from shardline.registry.models import Model
from shardline.settings import Gate, Settings
from shardline.tasks.task import Answers, Task

Scored = tuple[Answers, Metrics]


class Contest:
    """It holds only while the champion stays the same."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._data = model, settings.data
        self._current = current = champion.current(model.root)
        self._rival = champion.model(
            model.root, current.model if current.model != model.id else None
        )
        found = accepted.find(model.root)
        self._accepted = found if found and found.guards_a_champion else None
        self._rules = settings.gate
        # With the champion's own weights, it could never be better; only its review differs.
        if self._rival and self._rival.card.key == model.card.key:
            self._rules = settings.gate.model_copy(update={"only_if_better": False})

    def compare(self, ours: Assessment, originals: Mapping[str, str]) -> list[Comparison]:
        """`originals` has the id that each known crop or mirror image is a copy of."""
        if self._rival is None or self._rival.card.task != self._model.card.task:
            return []
        known = originals if self._rules.exclude_similar else None
        dataset = self._accepted.dataset if self._accepted else None
        return Bench(ours, self._rival, dataset, known).comparisons()

    def verdict(self, ours: Assessment, comparisons: list[Comparison]) -> Verdict:
        """On the model, and on the data that it was tested on."""
        dataset, change = ours.test_set.dataset, None
        if self._accepted:
            change = accepted.Change(self._accepted, dataset.index(), dataset.task, self._data)
        if obstacle := self._obstacle(change):
            is_open = obstacle.endswith(self._overruling)
            decision = Decision(promote=False, reason=obstacle, needs_person=is_open)
        elif comparisons:
            decision = self._against_the_champion(ours, comparisons)
        else:
            decision = self._as_the_first(ours)
            decision = decision.replace(needs_person=not decision.promote)  # Nothing is served.
        return Verdict(
            **dict(decision),
            champion=self._current.model,
            champion_entry=self._current.number,
            lost_images=change.lost_images() if change else {},
        )

    @property
    def _overruling(self) -> str:
        command = shlex.join(["shardline", "promote", self._model.id, "--root", self._model.root])
        return f"`{command}` promotes it all the same."

    def _obstacle(self, change: accepted.Change | None) -> str | None:
        model, rival = self._model, self._rival
        if self._current.model == model.id:
            return "It is the champion already."
        if model.id in champion.rolled_back(model.root):
            return "It was rolled back, so only `shardline promote` can restore it."
        if rival and rival.card.task != model.card.task:
            return (
                f"The champion is for the task {rival.card.task}, so the two cannot be compared. "
                f"{self._overruling}"
            )
        if change and (found := change.suspicions()):
            return f"Its data differs from the champion's. {found[0]} {self._overruling}"
        return None

    def _against_the_champion(self, ours: Assessment, comparisons: list[Comparison]) -> Decision:
        last = champion.promotion(self._model.root)
        standing = gate.Standing(last.shortfalls, last.best)
        decision = gate.decide(ours.metrics, comparisons, self._rules, self._model.task, standing)
        if decision.promote:
            return decision
        return decision.replace(reason=f"{decision.reason} {self._overruling}")

    def _as_the_first(self, ours: Assessment) -> Decision:
        task = self._model.task
        decision = gate.decide(ours.metrics, [], self._rules, task)
        if not decision.promote:
            return decision
        tested = ours.answers, ours.metrics
        objection, warning = against_guessing(task, tested, ours.with_held_out, self._rules)
        if not objection:
            return decision.replace(warning=warning or None)
        cause = likely_cause(self._model, ours.test_set.dataset, ours.metrics, ours.answers)
        reason = f"{objection} {cause} gate.beat_guessing=false would let it pass."
        return Decision(promote=False, reason=reason)


class AgainstGuessing(NamedTuple):
    """Both are empty for a model that is clearly better."""

    objection: str = ""
    warning: str = ""


def against_guessing(task: Task, tested: Scored, pooled: Scored, gate: Gate) -> AgainstGuessing:
    """`pooled` adds the held-out images, which count unless the test images contradict them."""
    if not gate.beat_guessing:
        return AgainstGuessing()
    (answers, metrics), (_, on_test) = pooled, tested
    if metrics.headline > on_test.headline_interval[1]:
        answers, metrics = tested
    guessing, score = task.guessing(answers), metrics.headline

    def is_clear(score: float) -> bool:
        return guessing.chance_of(score) < gate.significance

    if is_clear(score):
        if names := task.classes_not_found(metrics, gate.significance):
            row = metrics.per_class[names[0]]
            return AgainstGuessing(
                f"It finds {first_few(names, 3)} less often than guessing would: its recall for "
                f"{names[0]!r} is {row.recall:.1%} on {row.count:,} images."
            )
        return AgainstGuessing()
    scores = f"its {task.headline_name} is {score:.1%}, where guessing gets {guessing.score:.1%}"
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
    """Why a model is no better than guessing, as far as the evidence goes."""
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
