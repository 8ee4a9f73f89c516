"""A model against the root's champion: whom it must face, and the verdict."""

from collections.abc import Mapping

from shardline.evaluation import comparison, floor, gate
from shardline.evaluation.assessment import Assessment
from shardline.evaluation.comparison import Comparison
from shardline.records.evaluations import Decision, Verdict
from shardline.registry import champion
from shardline.registry.models import Model
from shardline.settings import Settings


class Contest:
    """The rivals are the champion, and then the best recent one."""

    def __init__(self, model: Model, settings: Settings) -> None:
        root, self._model = model.root, model
        self._current = current = champion.current(root)
        ids = [] if current.model == model.id else [current.model, champion.best_recent(root)]
        self._rivals = [r for id in ids if id != model.id and (r := champion.model(root, id))]
        rules = settings.gate
        # With the champion's own weights, it could never be better; only its review differs.
        is_copy = any(rival.card.key == model.card.key for rival in self._rivals[:1])
        resolved = {
            "slices": bool(settings.data.slices) if rules.slices == "auto" else rules.slices,
            "only_if_better": rules.only_if_better and not is_copy,
        }
        self._rules = rules.model_copy(update=resolved)

    @property
    def subsets(self) -> list[list[str]]:
        """For each rival, the classes that it shares with the model."""
        return [comparison.shared_classes(self._model, rival) for rival in self._rivals]

    def compare(self, ours: Assessment, originals: Mapping[str, str]) -> list[Comparison]:
        """`originals` has the id that each known crop or mirror image is a copy of."""
        known = originals if self._rules.exclude_similar else None
        return [comparison.against(r, ours, at, known) for at, r in enumerate(self._rivals)]

    def verdict(self, ours: Assessment, comparisons: list[Comparison]) -> Verdict:
        """It holds only while the champion stays the same."""
        if obstacle := self._obstacle():
            decision = Decision(promote=False, reason=obstacle)
        else:
            decision = gate.decide(ours.metrics, comparisons, self._rules, self._model.task)
        if decision.promote and not comparisons:
            decision = self._on_the_floor(ours, decision)
        current = self._current
        return Verdict(**dict(decision), champion=current.model, champion_entry=current.number)

    def _obstacle(self) -> str | None:
        model, rivals = self._model, self._rivals
        if self._current.model == model.id:
            return "It is the champion already."
        if model.id in champion.rolled_back(model.root):
            return "It was rolled back, so only `shardline promote` can restore it."
        if rivals and rivals[0].card.task != model.card.task:
            return (
                f"The champion is for the task {rivals[0].card.task}, so the two cannot be "
                f"compared. `shardline promote {model.id}` replaces it."
            )
        return None

    def _on_the_floor(self, ours: Assessment, passed: Decision) -> Decision:
        objection, warning = floor.standing(ours.metrics, ours.guessing, self._rules)
        if not objection:
            return passed.replace(warning=warning or None)
        cause = floor.likely_cause(self._model, ours.holdout.dataset, ours.metrics, ours.answers)
        reason = f"{objection} {cause} gate.beat_guessing=false would let it pass."
        return Decision(promote=False, reason=reason)
