"""What the report's charts show."""

from collections.abc import Sequence

from shardline.evaluation import charts
from shardline.evaluation.assessment import Assessment
from shardline.evaluation.charts import Chart, Point
from shardline.records.audits import AuditSummary
from shardline.records.evaluations import Metrics
from shardline.records.review import Coverage
from shardline.registry.models import Model
from shardline.tasks import calibration
from shardline.tasks.coverage import curve

_FEWEST_ANSWERS = 10


def training(model: Model) -> dict[str, Chart]:
    """Of the last phase that had epochs. A solved head has none."""
    if not model.card.history:
        return {}
    history = list(model.card.history.values())[-1]

    def chart(key: str) -> Chart:
        series = {
            name: [(e.epoch, value) for e in history if (value := getattr(e, column)) is not None]
            for name, column in (("training", key), ("validation", f"validation_{key}"))
        }
        kept = model.card.training.best_epoch
        return charts.lines(series, "epoch", percent=key == "accuracy", mark=kept)

    return {"Loss": chart("loss"), "Accuracy": chart("accuracy")}


def reliability(metrics: Metrics) -> Chart:
    """Accuracy against confidence."""
    points = [(part.confidence, part.accuracy) for part in calibration.pooled(metrics.reliability)]
    return charts.lines(
        {"accuracy": points}, "confidence", percent=True, shares=True, diagonal=True
    )


def coverage(ours: Assessment) -> Chart:
    """Precision against the share of images that are answered, the surest first."""
    review = ours.model.card.review

    def points(steps: Sequence[Coverage]) -> list[Point]:
        shown = [step for step in steps if step.answered >= _FEWEST_ANSWERS] or steps[-1:]
        return [(step.answered / steps[-1].answered, step.right / step.answered) for step in shown]

    answers = ours.answers.by_id.values()
    series = {
        "test": points(curve([a.confidence for a in answers], [a.correct for a in answers])),
        "held out": points(review.held_out),
    }
    target = review.precision or None
    return charts.lines(series, "answered", percent=True, shares=True, level=target)


def learning(audit: AuditSummary | None) -> Chart | None:
    """The score against the number of images."""
    points = [(point.images, point.score) for point in audit.learning_curve] if audit else []
    return charts.lines({"score": points}, "images", percent=True) if points else None
