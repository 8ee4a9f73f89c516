"""Where a model fails, in a few words."""

from shardline.base.errors import first_few
from shardline.records.evaluations import Metrics
from shardline.records.thresholds import WatchScore

_CLASSES = 3
_SAYS_SOMETHING = 3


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
