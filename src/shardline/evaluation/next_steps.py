"""Suggests up to four next steps for improving a model."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from shardline.datasets.dataset import Dataset
from shardline.records.evaluations import AuditSummary, Metrics, NextStep
from shardline.records.thresholds import Review
from shardline.registry.models import Model
from shardline.tasks.statistics import review_aimed_at

_ROUND_TARGETS = (0.99, 0.98, 0.95, 0.93, 0.9, 0.85, 0.8)
_WORTH_HAVING = 0.01
_SCARCE = 0.75
_OVERFITTED = 0.05
_GOOD_ENOUGH = 0.98


@dataclass(frozen=True)
class Commands:
    """The command lines that advice can quote, for this root and with the user's settings."""

    audit: str
    run_with: Callable[[dict[str, object]], str]
    """Builds the command that runs the pipeline with the given settings changed."""
    trying: Callable[[str, str], str]
    """Builds the command that tries values of a setting, from its key and a comma-joined list."""
    review: str = ""


def suggest(
    model: Model,
    dataset: Dataset,
    metrics: Metrics,
    audit: AuditSummary | None,
    commands: Commands,
    has_few_test_images: bool = False,
) -> list[NextStep]:
    """Returns the suggested steps, the cheapest first.

    Where the summary asks for more images anyway, no step says that they would not help.
    """
    if not metrics.names_classes:
        advice = "Label the parts that it holds up, so that it learns their defects"
        labelling = NextStep(advice=advice, command=commands.review)
        return list(filter(None, [_wrong_labels(audit, commands), labelling]))
    weak_class, review = _weak_class(dataset, metrics, commands), metrics.review
    steps = [_lower_target(model.card.review, commands), _wrong_labels(audit, commands), weak_class]
    has_few_held_out = review is not None and review.held_out < review.held_out_needed
    needs_images = bool(weak_class) or has_few_test_images or has_few_held_out
    if model.card.training.mode == "frozen":
        steps.append(_step_from_learning_curve(model, audit, commands, needs_images))
    elif model.card.training.mode != "taught":
        steps.append(_step_from_history(model, commands))
    return [step for step in steps if step]


def _lower_target(review: Review, commands: Commands) -> NextStep | None:
    """If every answer needs review, suggests the highest round precision target that is met."""
    if review.least_confidence is not None or review.inspection:
        return None
    for target in _ROUND_TARGETS:
        least = review_aimed_at(review, target).least_confidence
        if target < review.precision and least is not None:
            passed = max(point.answered for point in review.held_out if point.confidence >= least)
            held_out = review.held_out[-1].answered
            advice = (
                f"Aim at a precision of {target:.0%}: its {held_out:,} held-out images show that "
                f"much, and {passed / held_out:.0%} of them would need no review. It trains nothing"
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
    """Suggests more images for a class that has few, and scores clearly below the overall score."""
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


def _step_from_learning_curve(
    model: Model, audit: AuditSummary | None, commands: Commands, needs_images: bool
) -> NextStep | None:
    if not (audit and audit.learning_curve):
        return None
    half, whole = audit.learning_curve[-2:]
    gain = whole.score - half.score
    evidence = f"the last doubling of the images gave {100 * gain:+.1f} points"
    if gain > max(_WORTH_HAVING, whole.margin):
        return NextStep(advice=f"More images would help: {evidence}", command=commands.run_with({}))
    name = model.card.recipe.model
    first, *others = model.card.backbones
    larger = None if others else first.larger
    if gain + whole.margin > 3 * _WORTH_HAVING or whole.score > _GOOD_ENOUGH or not larger:
        return None
    advice = f"More of the same images would help little: {evidence}. A stronger backbone may"
    if needs_images:
        advice = "A stronger backbone may help too"
    return NextStep(advice=advice, command=commands.trying("model.name", f"{name},{larger}"))


def _step_from_history(model: Model, commands: Commands) -> NextStep | None:
    """Suggests more images or more epochs, judging by the training and validation accuracy.

    It is for networks that learnt their own features, which have no cheap learning curve.
    """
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
    advice = f"Longer training may help: {evidence}"
    return NextStep(
        advice=advice, command=commands.trying("train.epochs", f"{epochs},{3 * epochs}")
    )
