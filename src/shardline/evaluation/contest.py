"""A model against the root's champion, and the verdict."""

import shlex
from collections.abc import Mapping

from shardline.evaluation import floor, gate
from shardline.evaluation.assessment import Assessment
from shardline.evaluation.comparison import Comparison
from shardline.evaluation.evidence import Bench
from shardline.records.evaluations import Decision, Verdict
from shardline.registry import accepted, champion
from shardline.registry.models import Model
from shardline.settings import Settings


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
            decision = Decision(promote=False, reason=obstacle)
        elif comparisons:
            decision = self._against_the_champion(ours, comparisons)
        else:
            decision = self._as_the_first(ours)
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
        objection, warning = floor.standing(task, tested, ours.with_held_out, self._rules)
        if not objection:
            return decision.replace(warning=warning or None)
        cause = floor.likely_cause(self._model, ours.test_set.dataset, ours.metrics, ours.answers)
        reason = f"{objection} {cause} gate.beat_guessing=false would let it pass."
        return Decision(promote=False, reason=reason)
