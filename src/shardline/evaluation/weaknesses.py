"""Where a model fails, in a few words, and at most four things worth doing about it."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from shardline.base.errors import first_few
from shardline.datasets.dataset import Dataset
from shardline.records.evaluations import AuditSummary, Metrics, NextStep
from shardline.records.thresholds import Review, WatchScore
from shardline.registry.models import Model
from shardline.tasks.statistics import review_aimed_at

_CLASSES = 3
_SAYS_SOMETHING = 3

_ROUND_TARGETS = (0.99, 0.98, 0.95, 0.93, 0.9, 0.85, 0.8)
_WORTH_HAVING = 0.01
_SCARCE = 0.75
_OVERFITTED = 0.05
_GOOD_ENOUGH = 0.98
_NEXT_LARGER = {"dinov2_small": "dinov2_base", "dinov2_base": None}


def lines(metrics: Metrics) -> dict[str, str]:
    """By title. Those with nothing to say are left out."""
    found = {
        "Weakest": _weakest(metrics),
        "Untested": _untested(metrics),
        "Confused": _confused(metrics),
        "Slices": _weak_slices(metrics),
        "Review": _review(metrics),
        "Recall": "; ".join(map(_recall, (metrics.review and metrics.review.watches) or ())),
    }
    return {title: text for title, text in found.items() if text}


def _weakest(metrics: Metrics) -> str:
    rows = ((name, row.best_estimate) for name, row in metrics.per_class.items())
    whole = round(metrics.score, 3)
    below = [(name, row) for name, row in rows if row.count and round(row.score, 3) < whole]
    parts = []
    for name, row in sorted(below, key=lambda item: item[1].interval[1])[:_CLASSES]:
        figure = f"{round(row.recall * row.count):,} right of {row.count:,}"
        if row.average_precision is not None:
            figure = f"{row.score:.1%} average precision"
        parts.append(f"{name!r} {figure} ({row.interval[0]:.0%} to {row.interval[1]:.0%})")
    is_pooled = any(metrics.per_class[name].with_held_out for name, _ in below)
    return ", ".join(parts) + ("; with held-out images" if is_pooled else "")


def _untested(metrics: Metrics) -> str:
    """Classes whose score says next to nothing, however high it is."""
    rows = metrics.per_class.items()
    names = [name for name, row in rows if row.best_estimate.count < _SAYS_SOMETHING]
    return f"too few images to score {first_few(sorted(names))}" if names else ""


def _confused(metrics: Metrics) -> str:
    """One mistake is no pattern. The matrix's last label may stand for many classes."""
    labels = metrics.confusion.labels
    mistakes = (
        (count, true, said)
        for true, row in zip(labels, metrics.confusion.rows, strict=True)
        for said, count in zip(labels, row, strict=True)
        if true != said and true in metrics.per_class and said in metrics.per_class
    )
    count, true, said = max(mistakes, default=(0, "", ""))
    return f"{true!r} was taken for {said!r} {count:,} times" if count > 1 else ""


def _weak_slices(metrics: Metrics) -> str:
    """Those whose whole interval lies below the overall score."""
    below = sorted(
        (part.interval[1], f"{column}={value!r} scores {part.score:.1%} on {part.count:,} images")
        for column, values in metrics.slices.items()
        for value, part in values.items()
        if part.interval[1] < metrics.score and part.count > 1
    )
    return ", ".join(text for _, text in below[:_CLASSES])


def _review(metrics: Metrics) -> str:
    review = metrics.review
    if review is None:
        return ""
    target = f"review.precision={review.target:g}"
    if review.least_confidence is None and review.held_out < review.held_out_needed:
        return (
            f"{target} takes {review.held_out_needed:,} held-out images to show, and there are "
            f"{review.held_out:,}, so every answer needs review"
        )
    if review.least_confidence is None:
        return f"{target} is out of reach on held-out images, so every answer needs review"
    if not review.held_out and review.target:
        return f"With no validation images, {target} has no threshold; raise data.validation"
    given = f"{review.answered:,} of {metrics.count:,} answers need no review"
    if review.precision is None:
        return f"{given} ({target})"
    return f"{given}, and {review.precision:.1%} of those are right ({target})"


def _recall(watch: WatchScore) -> str:
    text = (
        f"{first_few(watch.classes, 3)}: {watch.found:,} of {watch.images:,} found, at "
        f"{watch.false_alarms:,} false alarms among {watch.others:,} other images"
    )
    if watch.held_out >= watch.held_out_needed:
        return f"{text} (review.recall={watch.recall:g})"
    return (
        f"{text}, but review.recall={watch.recall:g} is not promised: that takes "
        f"{watch.held_out_needed:,} held-out examples, and there are {watch.held_out:,}"
    )


@dataclass(frozen=True)
class Commands:
    """For this root, and with the user's settings."""

    audit: str
    run_with: Callable[[dict[str, object]], str]
    """From the settings that are to change."""
    trying: Callable[[str, str], str]
    """From a setting's key, and its values with commas between them."""


def next_steps(
    model: Model, dataset: Dataset, metrics: Metrics, audit: AuditSummary | None, commands: Commands
) -> list[NextStep]:
    """The cheapest first."""
    steps = [
        _lower_target(model.card.review, commands),
        _wrong_labels(audit, commands),
        _weak_class(dataset, metrics, commands),
    ]
    if model.card.training.mode == "frozen":
        steps.append(_by_curve(model, audit, commands))
    elif model.card.training.mode != "taught":
        steps.append(_by_history(model, commands))
    return [step for step in steps if step]


def _lower_target(review: Review, commands: Commands) -> NextStep | None:
    """Where every answer needs review, the highest round target at which some would not."""
    if review.least_confidence is not None:
        return None
    for target in _ROUND_TARGETS:
        least = review_aimed_at(review, target).least_confidence
        if target < review.precision and least is not None:
            spared = max(point.answered for point in review.held_out if point.confidence >= least)
            held_out = review.held_out[-1].answered
            advice = (
                f"Aim at a precision of {target:.0%}: its {held_out:,} held-out images show that "
                f"much, and {spared / held_out:.0%} of them would need no review. It trains nothing"
            )
            command = commands.run_with({"review.precision": target})
            return NextStep(advice=advice, command=command)
    return None


def _wrong_labels(audit: AuditSummary | None, commands: Commands) -> NextStep | None:
    if not (audit and audit.likely_wrong):
        return None
    advice = f"Check the labels: {audit.likely_wrong:,} of {audit.images:,} may be wrong"
    return NextStep(advice=advice, command=commands.audit)


def _weak_class(dataset: Dataset, metrics: Metrics, commands: Commands) -> NextStep | None:
    """One that is clearly below the whole, and is short of training images."""
    counts = dict(zip(dataset.classes, dataset.manifest.class_counts["train"], strict=True))
    usual = statistics.mean(counts.values())
    bounds = (
        (row.best_estimate.interval[1], name)
        for name, row in metrics.per_class.items()
        if row.best_estimate.count > 1 and counts.get(name, 0) <= _SCARCE * usual
    )
    at_best, name = min(bounds, default=(1.0, ""))
    if at_best >= metrics.score:
        return None
    score = metrics.per_class[name].best_estimate.score
    advice = (
        f"Add images of {name!r}: it scores {score:.0%}, with {counts.get(name, 0):,} to learn "
        f"from where classes have {usual:,.0f} on average"
    )
    return NextStep(advice=advice, command=commands.run_with({}))


def _by_curve(model: Model, audit: AuditSummary | None, commands: Commands) -> NextStep | None:
    if not (audit and audit.learning_curve):
        return None
    half, whole = audit.learning_curve[-2:]
    gain = whole.score - half.score
    evidence = f"the last doubling of the images gave {100 * gain:+.1f} points"
    if gain > max(_WORTH_HAVING, whole.margin):
        return NextStep(advice=f"More images would help: {evidence}", command=commands.run_with({}))
    name = model.card.recipe.model
    larger = _NEXT_LARGER.get(name, "dinov2_small")
    if gain + whole.margin > 3 * _WORTH_HAVING or whole.score > _GOOD_ENOUGH or not larger:
        return None
    advice = f"More of the same images would help little: {evidence}. A stronger backbone may"
    return NextStep(advice=advice, command=commands.trying("model.name", f"{name},{larger}"))


def _by_history(model: Model, commands: Commands) -> NextStep | None:
    """A network that learnt its own features has no cheap learning curve, but its epochs tell."""
    training = model.card.training
    kept = model.card.history["model"][training.best_epoch - 1]
    if kept.validation_accuracy is None or kept.validation_accuracy > _GOOD_ENOUGH:
        return None
    evidence = (
        f"it gets {kept.accuracy:.0%} of its training images right, and "
        f"{kept.validation_accuracy:.0%} of the validation images"
    )
    if kept.accuracy - kept.validation_accuracy > _OVERFITTED:
        return NextStep(advice=f"More images would help: {evidence}", command=commands.run_with({}))
    if kept.accuracy > _GOOD_ENOUGH:
        return None
    epochs = model.card.recipe.epochs
    advice = f"Longer training may help more than more images: {evidence}"
    return NextStep(
        advice=advice, command=commands.trying("train.epochs", f"{epochs},{3 * epochs}")
    )
