"""The evaluation report, and each test image's prediction as CSV."""

from collections.abc import Mapping

from shardline import machine, pages, spreadsheet
from shardline.evaluation import charts, weaknesses
from shardline.evaluation.comparison import Comparison
from shardline.evaluation.holdout import Holdout
from shardline.records.runs import EvaluateResult
from shardline.registry.journal import Run
from shardline.registry.models import Model
from shardline.tasks import calibration
from shardline.tasks.task import Answer

_THUMBNAILS = 16
_CLASSES = 40


def render(
    run: Run,
    result: EvaluateResult,
    model: Model,
    holdout: Holdout,
    answers: Mapping[str, Answer],
    champion: Comparison | None,
) -> bytes:
    """One self-contained page, which opens with the verdict."""

    def most_confident(chosen: list[Answer]) -> list[Answer]:
        return sorted(chosen, key=lambda answer: -answer.confidence)[:_THUMBNAILS]

    mistakes = most_confident([answer for answer in answers.values() if not answer.correct])
    regressions = most_confident(champion.regressions) if champion else []
    shown = {answer.image.id: answer.image for answer in mistakes + regressions}
    images = holdout.images(holdout.dataset.preprocessing, shown) if shown else ()
    classes = list(result.per_class.items())
    if len(classes) > _CLASSES:
        classes = sorted(classes, key=lambda row: (not row[1].count, row[1].score))[:_CLASSES]
    reliability = [
        (part.confidence, part.accuracy) for part in calibration.pooled(result.reliability)
    ]
    settings = {**model.card.settings, "gate": run.settings.gate.model_dump(mode="json")}
    return pages.render(
        "evaluation.html",
        run=run,
        result=result,
        model=model,
        dataset=holdout.dataset,
        weaknesses=weaknesses.lines(result),
        classes=classes,
        mistakes=mistakes,
        regressions=regressions,
        regression_count=len(champion.regressions) if champion else 0,
        thumbnails={image.id: pages.thumbnail(encoded) for image, encoded in images},
        curves=_curves(model),
        reliability=charts.lines(
            {"this model": reliability}, "confidence", percent=True, diagonal=True
        ),
        settings={
            section: {key: value for key, value in values.items() if value != ""}
            for section, values in settings.items()
        },
        versions={"Trained with": model.card.versions, "Evaluated with": machine.versions()},
    )


def _curves(model: Model) -> dict[str, charts.Chart]:
    """Of the last phase that had epochs. A solved head has none."""
    if not model.card.history:
        return {}
    history = list(model.card.history.values())[-1]

    def chart(key: str) -> charts.Chart:
        series = {
            name: [(e.epoch, value) for e in history if (value := getattr(e, column)) is not None]
            for name, column in (("training", key), ("validation", f"validation_{key}"))
        }
        kept = model.card.training.best_epoch
        return charts.lines(series, "epoch", percent=key == "accuracy", mark=kept)

    return {"Loss": chart("loss"), "Accuracy": chart("accuracy")}


def predictions(answers: Mapping[str, Answer], champion: Comparison | None) -> bytes:
    """A CSV row for each test image."""
    theirs = champion.answers if champion else {}
    return spreadsheet.encode(
        ("path", "id", "label", "predicted", "probability", "correct", "champion_predicted"),
        (
            (
                a.image.path,
                id,
                a.image.label,
                a.predicted,
                round(a.confidence, 6),
                int(a.correct),
                theirs.get(id),
            )
            for id, a in sorted(answers.items(), key=lambda item: item[1].image.path)
        ),
    )
