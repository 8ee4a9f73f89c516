"""Decides whether a challenger may replace the champion, and says why in one sentence."""

from collections.abc import Iterator

from shardline import tasks
from shardline.errors import first_few
from shardline.evaluation.comparison import Comparison, with_p_values
from shardline.records.evaluations import Decision, Metrics
from shardline.settings import Gate
from shardline.tasks.task import Task

_ROUNDING = 1e-9


def decide(
    metrics: Metrics, comparisons: list[Comparison], gate: Gate, task: Task = tasks.SINGLE_LABEL
) -> Decision:
    """The first comparison is with the champion; a second is with the best recent one."""
    if objection := next(_objections(metrics, comparisons, gate, task), None):
        return Decision(promote=False, reason=objection)
    if not comparisons:
        few = "only " if metrics.count < gate.min_images else ""
        return Decision(
            promote=True,
            reason=f"It is the first model, and scores {metrics.score:.1%} on "
            f"{few}{metrics.count:,} test images.",
        )
    against = comparisons[0]
    changes = [
        f"; it {verb} {first_few(names, 3)}"
        for verb, names in (("adds", against.new_classes), ("drops", against.removed_classes))
        if names
    ]
    usable = [rival for rival in comparisons if rival.overall.images >= gate.min_images]
    hardest = min(usable, key=lambda rival: rival.overall.difference)
    is_behind = against.overall.difference < 0
    return Decision(
        promote=True,
        reason=f"{_scores(against)}, {'which is within the margin, and' if is_behind else 'and'} "
        f"no class fell significantly{''.join(changes)}.",
        best=hardest.rival if hardest.overall.difference < 0 else None,
    )


def _scores(comparison: Comparison, rival: str = "the champion's") -> str:
    tally = comparison.overall
    return (
        f"It scores {tally.challenger:.1%} against {rival} {tally.rival:.1%} on the same "
        f"{tally.images:,} images"
    )


def _objections(
    metrics: Metrics, comparisons: list[Comparison], gate: Gate, task: Task
) -> Iterator[str]:
    if metrics.score < gate.min_accuracy:
        yield f"It scores {metrics.score:.1%}, below gate.min_accuracy={gate.min_accuracy}."
    recall, name = min(
        ((row.recall, n) for n, row in metrics.per_class.items() if row.count), default=(1.0, "")
    )
    if recall < gate.min_recall:
        yield f"Its recall of {recall:.1%} for {name!r} is below gate.min_recall={gate.min_recall}."
    if not comparisons:
        return

    champion, overall = comparisons[0], comparisons[0].overall
    if overall.images < gate.min_images:
        yield (
            f"Only {overall.images:,} test images are of classes that both models know and new to "
            f"both, fewer than gate.min_images={gate.min_images}, so the champion stays."
        )
    for rival in comparisons:
        whose = "the champion's" if rival is champion else f"earlier champion {rival.rival}'s"
        if (
            rival.overall.images >= gate.min_images
            and rival.overall.difference < -gate.margin - _ROUNDING
        ):
            yield f"{_scores(rival, whose)}, which is lower by more than gate.margin={gate.margin}."
    yield from _fallen_classes(champion, gate, task)
    if gate.slices is True:
        yield from _fallen_slices(champion, gate)
    p_value = overall.p_value
    if gate.only_if_better and not (overall.difference > 0 and p_value < gate.significance):
        yield f"{_scores(champion)}, which is not significantly better (p = {p_value:.2g})."


def _fallen_slices(champion: Comparison, gate: Gate) -> Iterator[str]:
    for name, tally, p in sorted(with_p_values(champion.by_slice), key=lambda row: row[2]):
        if p < gate.significance:
            yield (
                f"Its score where {name} fell from {tally.rival:.1%} to {tally.challenger:.1%} on "
                f"{tally.images:,} images, which is significant (p = {p:.2g})."
            )


def _fallen_classes(champion: Comparison, gate: Gate, task: Task) -> Iterator[str]:
    for name, tally, p in sorted(
        with_p_values(champion.paired.by_class), key=lambda row: row[1].difference
    ):
        fell = (
            f"Its {task.class_score_name} for {name!r} fell from {tally.rival:.1%} to "
            f"{tally.challenger:.1%}"
        )
        if p < gate.significance:
            yield f"{fell} on {tally.images:,} images, which is significant (p = {p:.2g})."
        if -tally.difference > gate.max_recall_drop + _ROUNDING:
            yield f"{fell}, by more than gate.max_recall_drop={gate.max_recall_drop}."
    # The fair comparison cannot see a new class swallowing an old one.
    for name, tally, p in with_p_values(champion.paired.unrestricted):
        if p < gate.significance and tally.challenger < tally.rival / 2:
            yield (
                f"Its new classes take over {name!r}, whose recall fell from {tally.rival:.1%} to "
                f"{tally.challenger:.1%}."
            )
