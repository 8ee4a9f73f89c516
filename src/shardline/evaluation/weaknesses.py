"""Where a model fails, in the few words that the terminal and the top of the report share."""

from shardline.records.evaluations import ClassScore, Metrics

_CLASSES = 3


def lines(metrics: Metrics) -> dict[str, str]:
    """By title. Those with nothing to say are left out."""
    found = {"Weakest": _weakest(metrics), "Confused": _confused(metrics)}
    found |= {"Slices": _weak_slices(metrics), "Review": _review(metrics)}
    return {title: text for title, text in found.items() if text}


def _weakest(metrics: Metrics) -> str:
    def evidence(row: ClassScore) -> float:
        """Laplace's rule: none right of twelve says more than none of one."""
        return (row.score * row.count + 1) / (row.count + 2)

    tested = ((name, row) for name, row in metrics.per_class.items() if row.count)
    below = [(name, row) for name, row in tested if round(row.score, 3) < round(metrics.score, 3)]
    weakest = sorted(below, key=lambda item: evidence(item[1]))[:_CLASSES]
    if metrics.mean_average_precision is None:
        parts = [f"{n!r} {round(r.recall * r.count):,} right of {r.count:,}" for n, r in weakest]
        return ", ".join(parts)
    parts = [f"{name!r} {row.score:.1%}" for name, row in weakest]
    return f"{', '.join(parts)} average precision" if parts else ""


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
    if review.least_confidence is None:
        return f"{target} is out of reach on held-out images, so every answer needs review"
    if not review.held_out and review.target:
        return f"With no validation images, {target} has no threshold; raise data.validation"
    given = f"{review.answered:,} of {metrics.count:,} answers need no review"
    if review.precision is None:
        return f"{given} ({target})"
    return f"{given}, and {review.precision:.1%} of those are right ({target})"
