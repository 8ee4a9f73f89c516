"""Decides whether a challenger may replace the champion, and says why in one sentence.

Small regressions cannot add up, because each score is measured from the best level that earlier
champions have shown. If that level were simply the best score so far, it would rise with every
champion that did well by chance, until no model could reach it. So it rises only by the part of a
gain that sampling error cannot explain, and it is never lowered.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from shardline import tasks
from shardline.base.errors import first_few
from shardline.evaluation import comparison, weaknesses
from shardline.evaluation.comparison import TOLERATED_ANSWERS, Comparison
from shardline.records.evaluations import (
    CumulativeRegression,
    Decision,
    Evidence,
    InspectionScore,
    Metrics,
    ScoreKey,
)
from shardline.settings import Gate
from shardline.tasks.inspection import ANOMALY
from shardline.tasks.paired import Difference
from shardline.tasks.task import Task

_PART_MARGIN = 0.03
"""The margin for a class or a slice. Equally good models draw class borders differently."""
_NEW_CLASS_MARGIN, _NEW_CLASS_PART_MARGIN = 0.03, 0.1
"""Wider margins for a model with new classes, which always take a few answers from old ones."""
_ROUNDING = 1e-9
_INSPECTED = {True: "share of defects held up", False: "share of good parts passed"}

IMAGES: dict[Evidence, str] = {
    "test": "test images",
    "accepted": "test images that the champion was accepted on",
    "held_out": "test and held-out images",
    "seen": "images that it may have learnt from",
}


class ScoreDrop(NamedTuple):
    """One score of the champion (`before`) and of the challenger (`after`) on the same images."""

    key: ScoreKey
    score_name: str
    images: int
    before: float
    after: float
    tolerance: float
    earlier: float
    """The champion's own cumulative regression."""

    @property
    def total(self) -> float:
        """The drop from the best earlier level, or from the champion's score if that is higher."""
        return self.before - self.after + max(0.0, self.earlier)

    @property
    def is_too_far(self) -> bool:
        """Whether the total drop exceeds the tolerance. Never true if level with the champion."""
        return self.before - self.after > _ROUNDING and self.total > self.tolerance + _ROUNDING

    @property
    def cumulative(self) -> CumulativeRegression:
        """The cumulative regression that the challenger carries forward if it is promoted."""
        share = max(self.earlier + self.before - self.after, -self.tolerance)
        return CumulativeRegression(score=self.key, share=round(share, 12), images=self.images)


class _Score(NamedTuple):
    key: ScoreKey
    name: str
    images: int
    before: float
    after: float
    step: float
    sampling_error: float


def _score_drops(
    comparison: Comparison,
    earlier: Mapping[ScoreKey, CumulativeRegression],
    gate: Gate,
    task: Task,
    inspection: InspectionScore | None,
) -> Iterator[ScoreDrop]:
    """Yields the drop in the overall score, then in each class, their mean, and each slice.

    A model with a normal class may hold up as many good parts as its target says, even if the
    champion happened to hold up fewer.
    """
    if not comparison.overall.images:
        return

    overall = ScoreKey(
        evidence=comparison.evidence, with_new_classes=bool(comparison.new_classes), part="overall"
    )

    def score(name: str, tally: Difference, key: ScoreKey) -> _Score:
        before, sampling_error = tally.champion, tally.sampling_error(comparison.overall)
        if inspection and key.part != "slice" and key.name == inspection.normal:
            before = min(before, max(tally.challenger, 1 - inspection.target))
        return _Score(key, name, tally.images, before, tally.challenger, tally.step, sampling_error)

    classes = [
        score(f"{task.class_score_name} for {name!r}", t, overall.replace(part="class", name=name))
        for name, t in comparison.paired.by_class.items()
    ]
    slices = [
        score(
            f"{task.score_name} where {part}",
            tally,
            overall.replace(part="slice", column=part.column, name=part.value),
        )
        for part, tally in comparison.by_slice.items()
    ]
    margin, part_margin = gate.margin, _PART_MARGIN
    if comparison.new_classes:
        margin, part_margin = margin + _NEW_CLASS_MARGIN, _NEW_CLASS_PART_MARGIN
    families = [
        ([score(task.score_name, comparison.overall, overall)], margin),
        (classes, part_margin),
    ]
    if task.headline_name != task.score_name:
        mean = _mean(overall.replace(part="class_mean"), task.headline_name, classes)
        families.append(([mean], max(margin, _PART_MARGIN)))
    if slices and gate.slices is not False:
        families.append((slices, part_margin))
    if comparison.is_inspection:
        shares = [
            score(_INSPECTED[name == ANOMALY], t, overall.replace(part="inspection", name=name))
            for name, t in comparison.paired.by_class.items()
        ]
        families = [(shares, part_margin)]
    elif inspection:  # Most images are good parts, so this would count the false rejects again.
        del families[0]

    for scores, least in families:
        for key, name, images, before, after, step, sampling_error in scores:
            risk = gate.significance / (len(scores) * len(families))
            deviations = float(special.ndtri(1 - risk))
            tolerance = max(least, TOLERATED_ANSWERS * step, step + deviations * sampling_error)
            if not least:
                tolerance = 0.0
            yield ScoreDrop(
                key,
                name,
                images,
                before,
                after,
                tolerance,
                _carried_regression(earlier.get(key), images),
            )


def _mean(key: ScoreKey, name: str, classes: list[_Score]) -> _Score:
    _, _, images, before, after, steps, sampling_errors = zip(*classes, strict=True)
    step, sampling_error = max(steps) / len(classes), math.hypot(*sampling_errors) / len(classes)
    return _Score(
        key, name, sum(images), float(np.mean(before)), float(np.mean(after)), step, sampling_error
    )


def _carried_regression(regression: CumulativeRegression | None, images: int) -> float:
    """Returns the champion's cumulative regression, scaled down if there are more images now.

    More images mean less sampling error and a smaller tolerance. So a regression that was accepted
    as sampling error shrinks by the same factor.
    """
    if regression is None:
        return 0.0
    return regression.share * math.sqrt(min(1.0, regression.images / images))


class Standing(NamedTuple):
    """What the champion's promotion carried forward.

    `regressions` are its cumulative regressions, and `best` is the id of an earlier champion that
    scored higher, if there is one.
    """

    regressions: Sequence[CumulativeRegression] = ()
    best: str | None = None


def decide(
    metrics: Metrics,
    comparisons: list[Comparison],
    gate: Gate,
    task: Task = tasks.SINGLE_LABEL,
    standing: Standing = Standing(),  # noqa: B008 - It cannot be changed.
) -> Decision:
    """Decides whether the challenger with these metrics passes the gate.

    The first of `comparisons` is on the current test split. A root's first model has none.
    """
    if objection := next(_below_floors(metrics, gate, task), None):
        return Decision(promote=False, reason=objection)
    if not comparisons and (counted := weaknesses.escapes_and_rejects(metrics)):
        return Decision(promote=True, reason=f"It is the first model, and {counted}.")
    if not comparisons:
        few = "only " if metrics.count < gate.min_images else ""
        more = metrics.scored_on_held_out
        return Decision(
            promote=True,
            reason=f"It is the first model, and its {task.headline_name} is "
            f"{metrics.headline:.1%} on {few}{metrics.count:,} test images"
            + (f", and on held-out images of {first_few(more, 3)}." if more else "."),
        )

    current = comparisons[0]
    old_classes = [name for name in metrics.per_class if name not in current.new_classes]
    old_classes = [] if current.is_inspection else old_classes
    lacking = comparison.not_compared(set(old_classes) - {*current.removed_classes}, comparisons)
    earlier = {regression.score: regression for regression in standing.regressions}
    measured = [
        (compared.evidence, drop)
        for compared in comparisons
        for drop in _score_drops(compared, earlier, gate, task, metrics.inspection)
    ]
    if objection := next(_objections(metrics, current, lacking, measured, gate, task), None):
        is_open = current.overall.images < gate.min_images or _wholly_left_out(
            metrics, current, lacking
        )
        return Decision(
            promote=False, reason=objection, not_compared=lacking, needs_person=bool(is_open)
        )

    carried = earlier | {drop.key: drop.cumulative for _, drop in measured}
    whole = measured[0][1]
    return Decision(
        promote=True,
        reason=_why_it_passes(metrics, current, lacking, task),
        best=(standing.best or current.champion) if whole.cumulative.share > _ROUNDING else None,
        cumulative_regressions=[regression for regression in carried.values() if regression.share],
        not_compared=lacking,
    )


def _why_it_passes(metrics: Metrics, current: Comparison, lacking: list[str], task: Task) -> str:
    """Returns the reason for a promotion. It quotes the headline metric, a mean over classes."""
    which = "no class that could be compared" if lacking else "no class"
    tallies = [*current.paired.by_class.values()] or [current.overall]
    ours, theirs = np.mean([(tally.challenger, tally.champion) for tally in tallies], 0)
    scores = _scores(task.headline_name, ours, theirs, current.overall.images)
    parts = [f"{scores}, and {which} fell by more than sampling error explains"]
    if counted := weaknesses.escapes_and_rejects(metrics):
        parts = [f"On the test images {counted}, and no score fell by more than sampling error"]
    if lacking:
        parts.append(f"too few unseen images leave {first_few(lacking)} not compared")
    if current.new_classes:
        parts.append(f"it adds {first_few(current.new_classes, 3)}")
    if current.removed_classes:
        parts.append(f"it drops {first_few(current.removed_classes, 3)}")
    return "; ".join(parts) + "."


def _scores(measure: str, ours: float, theirs: float, images: int) -> str:
    return (
        f"On the {images:,} test images that both models can be compared on, its {measure} is "
        f"{ours:.1%} against the champion's {theirs:.1%}"
    )


def _below_floors(metrics: Metrics, gate: Gate, task: Task) -> Iterator[str]:
    if metrics.score < gate.min_accuracy:
        score = f"Its {task.score_name} is {metrics.score:.1%}"
        yield f"{score}, below gate.min_accuracy={gate.min_accuracy}."
    for recall_target in (metrics.review and metrics.review.recall_targets) or ():
        if recall_target.p_value < gate.significance:
            yield (
                f"It finds {recall_target.found:,} of {recall_target.images:,} test images of "
                f"{first_few(recall_target.classes, 3)}, clearly fewer than "
                f"review.recall={recall_target.recall}."
            )
    for name, row in metrics.per_class.items():
        tested = row if row.count else row.best_estimate
        if tested.count and tested.recall < gate.min_recall:
            yield (
                f"Its recall of {tested.recall:.1%} for {name!r} is below "
                f"gate.min_recall={gate.min_recall}."
            )


def _objections(
    metrics: Metrics,
    current: Comparison,
    lacking: list[str],
    measured: Sequence[tuple[Evidence, ScoreDrop]],
    gate: Gate,
    task: Task,
) -> Iterator[str]:
    overall = current.overall
    if overall.images < gate.min_images:
        yield (
            f"Only {overall.images:,} test images are of classes that both models know and new to "
            f"both, fewer than gate.min_images={gate.min_images}, so the champion stays."
        )
    if names := _wholly_left_out(metrics, current, lacking):
        yield (
            f"Every test image of {first_few(names)} was left out, as one that a model has seen or "
            "a copy of one, so that was not compared and does not count as safe."
        )
    too_far = [(evidence, drop) for evidence, drop in measured if drop.is_too_far]
    if too_far:
        evidence, worst = max(too_far, key=lambda item: item[1].before - item[1].after)
        yield _describe_drop(worst, evidence, current.new_classes)
    for name, tally in current.paired.by_class.items():
        if -tally.difference > gate.max_recall_drop + _ROUNDING:
            yield (
                f"Its {task.class_score_name} for {name!r} fell from {tally.champion:.1%} to "
                f"{tally.challenger:.1%}, by more than "
                f"gate.max_recall_drop={gate.max_recall_drop}."
            )
    p_value = overall.p_value
    if gate.only_if_better and not (overall.difference > 0 and p_value < gate.significance):
        scores = _scores(task.score_name, overall.challenger, overall.champion, overall.images)
        yield f"{scores}, which is not significantly better (p = {p_value:.2g})."


def _wholly_left_out(metrics: Metrics, current: Comparison, lacking: list[str]) -> list[str]:
    """Returns the shared classes whose test images were all left out of the comparison.

    A class with only one or two test images is excused if it was compared on other images.
    """
    if current.is_inspection:
        return []
    return [
        name
        for name, row in metrics.per_class.items()
        if name not in (*current.paired.by_class, *current.new_classes, *current.removed_classes)
        and row.count > (0 if name in lacking else comparison.TOLERATED_ANSWERS)
    ]


def _describe_drop(drop: ScoreDrop, evidence: Evidence, new_classes: list[str]) -> str:
    sentence = (
        f"Its {drop.score_name} fell from {drop.before:.1%} to {drop.after:.1%} on "
        f"{drop.images:,} {IMAGES[evidence]}"
    )
    if new_classes:
        sentence += f", now that it can also answer {first_few(new_classes, 3)}"
    tolerance = f"where gate.margin and sampling error allow {100 * drop.tolerance:.1f} points"
    if drop.earlier > _ROUNDING:
        return (
            f"{sentence}, and by {100 * drop.total:.1f} with earlier champions' drops, {tolerance}."
        )
    return f"{sentence}, {tolerance}."
