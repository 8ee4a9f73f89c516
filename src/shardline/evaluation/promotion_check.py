"""Decides on a model's promotion: against the champion or, for a first model, against guessing."""

import collections
import contextlib
import shlex
from collections.abc import Mapping
from functools import cached_property

from shardline.base.errors import DamagedError
from shardline.datasets import decisions
from shardline.datasets.dataset import Dataset
from shardline.datasets.decision_log import Decisions
from shardline.evaluation import escapes, gate, guessing, production, rollbacks
from shardline.evaluation.assessment import Assessment
from shardline.evaluation.comparison import Comparator, Comparison
from shardline.records.datasets import SPLITS
from shardline.records.evaluations import Decision, Verdict
from shardline.registry import accepted, champion, models
from shardline.registry.models import Model
from shardline.settings import Settings

_FEWEST_DEFECTS = 10
"""With fewer, a first model with a normal class cannot be judged on defects, and is not."""


class PromotionCheck:
    """Compares one model with the current champion. Its verdict holds only for that champion."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._data = model, settings.data
        self._current = current = champion.current(model.root)
        self._champion = champion.model(
            model.root, current.model if current.model != model.id else None
        )
        found = accepted.find(model.root)
        self._accepted = found if found and found.guards_a_champion else None
        self._rules = settings.gate
        # A model with the champion's weights can never be better: only its review rule differs.
        if self._champion and self._champion.card.key == model.card.key:
            self._rules = settings.gate.model_copy(update={"only_if_better": False})

    @cached_property
    def _log(self) -> Decisions:
        return Decisions(self._model.root)

    def compare(self, ours: Assessment, originals: Mapping[str, str]) -> list[Comparison]:
        """Compares the two models on each set of labelled images that they can be compared on.

        `originals` has the id that each known crop or mirror image is a copy of.
        """
        if self._champion is None or self._champion.card.task != self._model.card.task:
            return []
        known = originals if self._rules.exclude_similar else None
        dataset = self._accepted.dataset if self._accepted else None
        return Comparator(ours, self._champion, dataset, known).comparisons()

    def compare_in_production(self, ours: Assessment) -> list[production.Compared]:
        """Compares the model with the champion on served images.

        It is also compared with the last champion that had no unchecked feedback, so that wrong
        labels cannot add up over many promotions, a few at a time.
        """
        model, earlier = self._model, [self._champion] if self._champion else []
        if earlier and (id := champion.promotion(model.root).before_feedback):
            with contextlib.suppress(DamagedError):
                earlier.append(models.read(model.root, id).require_whole())
        others = [
            e for e in earlier if e.card.task == model.card.task and e.card.key != model.card.key
        ]
        return production.compare(model, others, ours.test_set, self._log, self._rules.significance)

    def verdict(
        self, ours: Assessment, comparisons: list[Comparison], served: list[production.Compared]
    ) -> Verdict:
        """Judges the model, and the data that it was tested on."""
        dataset, change = ours.test_set.dataset, None
        if self._accepted:
            change = accepted.Change(self._accepted, dataset.index(), dataset.task, self._data)
        if obstacle := self._obstacle(change, dataset):
            decision = obstacle
        elif comparisons:
            decision = self._decide_against_champion(ours, comparisons, served)
        else:
            decision = self._decide_on_first_model(ours)
            decision = decision.replace(needs_person=not decision.promote)  # Nothing is served.
        return Verdict(
            **dict(decision),
            champion=self._current.model,
            champion_entry=self._current.number,
            lost_images=change.lost_images() if change else {},
        )

    def _command(self, *words: str) -> str:
        return f"`{shlex.join(['shardline', *words, '--root', self._model.root])}`"

    def _refusal(self, reason: str, dataset: Dataset, needs_person: bool) -> Decision:
        """Returns a refusal with this reason, followed by what a person can do about it."""
        advice = [f"{self._command('promote', self._model.id)} promotes it all the same."]
        if senders := self._new_feedback(dataset):
            ((sender, count),) = senders.most_common(1)
            withdrawing = self._command("review", f"--withdraw={sender}")
            advice.append(
                f"It learnt from {senders.total():,} new feedback labels, {count:,} of them by "
                f"{sender!r}; if those are wrong, {withdrawing} takes them back."
            )
        return Decision(
            promote=False, reason=" ".join([reason, *advice]), needs_person=needs_person
        )

    def _feedback_in(self, dataset: Dataset) -> dict[str, str]:
        """Returns the sender of each of the dataset's images whose label is feedback."""
        if not (senders := self._log.feedback()):
            return {}
        images = dataset.images(*SPLITS)
        added = images.take(decisions.is_added(images)).values("id")
        return {id: senders[id] for id in added if id in senders}

    def _new_feedback(self, dataset: Dataset) -> collections.Counter[str]:
        """Counts by sender the feedback labels that the champion's data did not have."""
        known = self._feedback_in(self._accepted.dataset) if self._accepted else {}
        senders = self._feedback_in(dataset).items()
        return collections.Counter(who for id, who in senders if id not in known)

    def _obstacle(self, change: accepted.Change | None, dataset: Dataset) -> Decision | None:
        """Returns a refusal if the model cannot be promoted whatever its scores are, else None."""
        model, current = self._model, self._champion
        if self._current.model == model.id:
            return Decision(promote=False, reason="It is the champion already.")
        if champion.was_rolled_back(model):
            reason = "It was rolled back, so only `shardline promote` can restore it."
            return Decision(promote=False, reason=reason)
        if current and current.card.task != model.card.task:
            objection: str | None = (
                f"The champion is for the task {current.card.task}, so the two cannot be compared."
            )
        elif change and (found := change.suspicions()):
            objection = f"Its data differs from the champion's. {found[0]}"
        else:
            objection = rollbacks.objection(model, current, self._log) if current else None
        return self._refusal(objection, dataset, needs_person=True) if objection else None

    def _decide_against_champion(
        self, ours: Assessment, comparisons: list[Comparison], served: list[production.Compared]
    ) -> Decision:
        last, dataset = champion.promotion(self._model.root), ours.test_set.dataset
        standing = gate.Standing(last.cumulative_regressions, last.best)
        decision = gate.decide(ours.metrics, comparisons, self._rules, self._model.task, standing)
        objections = [] if decision.promote else [decision.reason]
        if overturning := production.objection(served, str(self._current.model)):
            objections.append(overturning)
        if objections:
            needs_person = decision.needs_person or bool(overturning)
            refusal = self._refusal(" ".join(objections), dataset, needs_person)
            return refusal.replace(not_compared=decision.not_compared)
        if last.before_feedback and self._feedback_in(dataset):
            return decision.replace(before_feedback=last.before_feedback)
        if self._new_feedback(dataset):
            return decision.replace(before_feedback=self._current.model)
        return decision

    def _decide_on_first_model(self, ours: Assessment) -> Decision:
        task = self._model.task
        decision = gate.decide(ours.metrics, [], self._rules, task)
        if not decision.promote:
            return decision
        tested, pooled = (ours.answers, ours.metrics), ours.with_held_out
        if rule := self._model.card.review.inspection:
            answers = ours.answers.by_id
            on_test, both = (
                escapes.passed_or_held(some, rule.normal, rule.threshold)
                for some in (answers, {**answers, **ours.reviewed_held_out})
            )
            if sum(a.image.label != rule.normal for a in both.by_id.values()) < _FEWEST_DEFECTS:
                return decision  # The summary says that they are too few to promise anything.
            tested, pooled = ((some, task.metrics(some, some.classes)) for some in (on_test, both))
        objection, warning = guessing.against_guessing(task, tested, pooled, self._rules)
        if not objection:
            return decision.replace(warning=warning or None)
        cause = guessing.likely_cause(
            self._model, ours.test_set.dataset, ours.metrics, ours.answers
        )
        reason = f"{objection} {cause} gate.beat_guessing=false would let it pass."
        return Decision(promote=False, reason=reason)
