"""The evaluation report, and each test image's prediction as CSV."""

from shardline import machine, pages, spreadsheet, storage
from shardline.datasets import stored_images
from shardline.evaluation import gate, plots, weaknesses
from shardline.evaluation.assessment import Assessment
from shardline.evaluation.comparison import Comparison
from shardline.records.runs import EvaluateResult
from shardline.registry.journal import Run
from shardline.tasks.task import Answer

_THUMBNAILS = 16
_CLASSES = 40
_SLICES = 12
_COLUMNS = (
    *("path", "id", "label", "predicted", "probability", "correct", "champion_predicted"),
    *("needs_review", "reason"),
)


def write(run: Run, result: EvaluateResult, ours: Assessment, champion: Comparison | None) -> None:
    """The two files that the result names."""
    storage.write(storage.join(run.root, result.predictions), _predictions(ours, champion))
    storage.write(storage.join(run.root, result.report), _page(run, result, ours, champion))


def _page(run: Run, result: EvaluateResult, ours: Assessment, champion: Comparison | None) -> bytes:
    """It is self-contained, and opens with the verdict."""

    def most_confident(chosen: list[Answer]) -> list[Answer]:
        return sorted(chosen, key=lambda answer: -answer.confidence)[:_THUMBNAILS]

    model, test_set = ours.model, ours.test_set
    mistakes = most_confident([a for a in ours.answers.by_id.values() if not a.correct])
    regressions = most_confident(champion.regressions) if champion else []
    shown = test_set.table.with_ids(answer.image.id for answer in mistakes + regressions)
    classes = list(result.per_class.items())
    if len(classes) > _CLASSES:
        classes = sorted(classes, key=lambda row: (not row[1].count, row[1].score))[:_CLASSES]
    settings = {**model.card.settings, "gate": run.settings.gate.model_dump(mode="json")}
    return pages.render(
        "evaluation.html",
        run=run,
        result=result,
        model=model,
        dataset=test_set.dataset,
        weaknesses=weaknesses.lines(result),
        evidence=gate.IMAGES,
        classes=classes,
        slices={
            column: sorted(values.items(), key=lambda item: item[1].interval[1])[:_SLICES]
            for column, values in result.slices.items()
        },
        mistakes=mistakes,
        regressions=regressions,
        regression_count=len(champion.regressions) if champion else 0,
        thumbnails=stored_images.thumbnails(test_set.dataset, shown),
        curves=plots.training(model),
        reliability=plots.reliability(result),
        coverage=plots.coverage(ours),
        learning=plots.learning(result.audit),
        settings={
            section: {key: value for key, value in values.items() if value != ""}
            for section, values in settings.items()
        },
        versions={"Trained with": model.card.versions, "Evaluated with": machine.versions()},
    )


def _predictions(ours: Assessment, champion: Comparison | None) -> bytes:
    """A row for each test image, which ends with its slices."""
    theirs = champion.answers if champion else {}
    rows = (
        (
            *(a.image.path, id, a.image.label, a.predicted, round(a.confidence, 6), int(a.correct)),
            *(theirs.get(id), int(bool(a.review)), a.review),
            *(value_of[id] for value_of in ours.slicing.values()),
        )
        for id, a in sorted(ours.answers.by_id.items(), key=lambda item: item[1].image.path)
    )
    titles = (f"user_{title}" if title in _COLUMNS else title for title in ours.slicing)
    return spreadsheet.encode((*_COLUMNS, *titles), rows)
