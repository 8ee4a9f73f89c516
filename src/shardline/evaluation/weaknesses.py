"""Summarises in short phrases where a model fails."""

from shardline.base.errors import first_few
from shardline.records.evaluations import ClassScore, Metrics
from shardline.records.thresholds import Rate, RecallTargetScore

_CLASSES = 3
_FEWEST_TO_SCORE = 3
_FEWEST_TO_PROMISE = 29
"""The fewest defects that can show a recall of 90%, with 95% confidence."""


def lines(metrics: Metrics) -> dict[str, str]:
    """Returns the summary's lines by title. Empty ones are left out."""
    found = _inspection_lines(metrics)
    if metrics.names_classes:
        found |= {
            "Weakest": _weakest(metrics),
            "Untested": _untested(metrics),
            "Confused": _confused(metrics),
        }
    found |= {
        "Slices": _weak_slices(metrics),
        "Review": _review(metrics) if metrics.names_classes else "",
        "Recall": "; ".join(map(_recall, (metrics.review and metrics.review.recall_targets) or ())),
    }
    return {title: text for title, text in found.items() if text}


def weakest_in_counts(metrics: Metrics) -> str:
    """Names the weakest class, and says how many of its images are found. Empty if none is weak."""
    for name in _weak_classes(metrics)[:1]:
        row = metrics.per_class[name]
        is_tested = row.count and row.score < max(metrics.headline, metrics.score)
        row, which = (row, "") if is_tested else (row.best_estimate, ", counting held-out images")
        return f"{name!r}, with {round(row.recall * row.count):,} of {row.count:,} found{which}"
    return ""


def _weak_classes(metrics: Metrics) -> list[str]:
    """Returns the classes that score below the rest, on the test images or with held-out ones."""
    usual = round(max(metrics.headline, metrics.score), 3)
    below = []
    for name, row in metrics.per_class.items():
        estimates = (
            estimate for estimate in (row, row.with_held_out) if estimate and estimate.count
        )
        if weak := [e.interval[1] for e in estimates if round(e.score, 3) < usual]:
            below.append((min(weak), name))
    return [name for _, name in sorted(below)]


def _weakest(metrics: Metrics) -> str:
    parts = []
    for name in _weak_classes(metrics)[:_CLASSES]:
        row = metrics.per_class[name]
        figures = [_figure(row)] if row.count else []
        if row.with_held_out:
            figures.append(f"{_figure(row.with_held_out)} with held-out images")
        parts.append(f"{name!r} {' and '.join(figures)}")
    return ", ".join(parts)


def _figure(row: ClassScore) -> str:
    figure = f"{round(row.recall * row.count):,} right of {row.count:,}"
    if row.average_precision is not None:
        figure = f"{row.score:.1%} average precision"
    return f"{figure} ({row.interval[0]:.0%} to {row.interval[1]:.0%})"


def _untested(metrics: Metrics) -> str:
    """Names the classes that the test images say nothing or next to nothing about."""
    rows = sorted(metrics.per_class.items())
    parts = []
    if others := metrics.scored_on_held_out:
        parts.append(f"no test images of {first_few(others)}, so the score uses held-out ones")
    if names := [name for name, row in rows if row.best_estimate.count < _FEWEST_TO_SCORE]:
        parts.append(f"too few images to score {first_few(names)}")
    return "; ".join(parts)


def _confused(metrics: Metrics) -> str:
    """Describes the commonest confusion of two classes, if it happened more than once.

    The matrix's last label may stand for many classes, and is then ignored.
    """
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
    """Describes the slices whose whole confidence interval lies below the overall score."""
    measure = "accuracy" if metrics.mean_average_precision is None else "mean average precision"
    below = sorted(
        (
            part.interval[1],
            f"{column}={value!r} has {part.score:.1%} {measure} on {part.count:,} images",
        )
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
    if metrics.inspection and review.least_confidence is None and review.answered:
        return f"{target} cannot be shown for the kinds of defect, so each defect needs review"
    if review.least_confidence is None and review.held_out < review.held_out_needed:
        mix = f" while most are {review.escapes.commonest!r}" if review.escapes else ""
        return (
            f"{target} takes {review.held_out_needed:,} held-out images to show{mix}, and there "
            f"are {review.held_out:,}, so every answer needs review"
        )
    if review.least_confidence is None:
        return f"{target} is out of reach on held-out images, so every answer needs review"
    if not review.held_out and review.target:
        return f"With no validation images, {target} has no threshold; raise data.validation"
    given = f"{review.answered:,} of {metrics.count:,} answers need no review"
    if review.precision is None:
        return f"{given} ({target})"
    right = round(review.precision * review.answered)
    text = f"{given}, and {right:,} of those are right"
    text += "" if metrics.inspection else f" ({target})"
    if (unmarked := review.escapes) and unmarked.others:
        text += (
            f"; of {unmarked.others:,} images of other classes, {unmarked.passed:,} pass as "
            f"{unmarked.commonest!r} with no review"
        )
    return text


def _recall(target: RecallTargetScore) -> str:
    text = (
        f"{first_few(target.classes, 3)}: {target.found:,} of {target.images:,} found, at "
        f"{target.false_alarms:,} false alarms among {target.others:,} other images"
    )
    if target.held_out >= target.held_out_needed:
        return f"{text} (review.recall={target.recall:g})"
    return (
        f"{text}, but review.recall={target.recall:g} is not promised: that takes "
        f"{target.held_out_needed:,} held-out examples, and there are {target.held_out:,}"
    )


def _counted(rate: Rate, what: str) -> str:
    low, high = rate.interval
    return f"{rate.count:,} of {rate.total:,} {what} (95% interval {low:.1%} to {high:.1%})"


def _inspection_lines(metrics: Metrics) -> dict[str, str]:
    """Returns the summary's lines on escapes and false rejects by title; none for other models."""
    score, escapes, false_rejects = metrics.inspection, metrics.escapes, metrics.false_rejects
    if not (score and escapes and false_rejects):
        return {}
    found = {"Escapes": "no defect is known, so nothing can be promised about defects"}
    if escapes.total:
        which = "held-out defects" if score.uses_held_out else "defects"
        found["Escapes"] = _counted(escapes, f"{which} pass as {score.normal!r} with no review")
        if escapes.total < _FEWEST_TO_PROMISE:
            found["Escapes"] += f"; too few to promise anything, which takes {_FEWEST_TO_PROMISE}"
    if false_rejects.total:
        counted = _counted(false_rejects, "good parts are held up")
        found["Rejects"] = f"{counted}, with review.false_rejects={score.target:g}"
    return found


def escapes_and_rejects(metrics: Metrics) -> str:
    """Returns the escapes and false rejects as a clause for a verdict; empty for other models."""
    if not (metrics.escapes and metrics.false_rejects):
        return ""
    escapes, rejects = metrics.escapes, metrics.false_rejects
    text = f"it holds up {rejects.count:,} of {rejects.total:,} good parts"
    if escapes.total:
        which = "held-out " if metrics.inspection and metrics.inspection.uses_held_out else ""
        text += f" and lets {escapes.count:,} of {escapes.total:,} {which}defects pass"
    return text
