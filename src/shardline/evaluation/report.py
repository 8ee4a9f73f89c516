"""Writes the evaluation report with its charts, and each test image's prediction as CSV."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from shardline import storage
from shardline.base import machine, pages, spreadsheet
from shardline.base.charts import Chart, Point, line_chart
from shardline.evaluation import confusions, escapes, gate, model_card, production, weaknesses
from shardline.evaluation.assessment import Assessment
from shardline.evaluation.comparison import Comparison
from shardline.imaging import decoding, resizing
from shardline.records.evaluations import AuditSummary
from shardline.records.runs import EvaluateResult
from shardline.records.thresholds import Coverage
from shardline.registry.journal import Run
from shardline.registry.models import Model
from shardline.serving import heat_maps, loading
from shardline.table.examples import Example
from shardline.tasks.answers import Answer
from shardline.tasks.statistics import coverage_curve

_THUMBNAILS, _THUMBNAIL_SIDE, _HEAT_MAP_SIDE = 16, 160, 320
_DISAGREEMENTS = 40
_CLASSES = 40
_SLICES = 12
_COLUMNS = (
    *("path", "id", "label", "predicted", "probability", "correct", "champion_predicted"),
    *("needs_review", "reason"),
)

_FEWEST_ANSWERS = 10
_CONFIDENCE_GROUPS = 10
_COPIES = 50


class Drawn(NamedTuple):
    """An image with and without a heat map, as data URIs, and the class that the map is of."""

    plain: str
    heat: str
    class_name: str


def write(
    run: Run,
    result: EvaluateResult,
    ours: Assessment,
    champion: Comparison | None,
    drawn: Mapping[str, Drawn],
    served: Sequence[production.Compared] = (),
    copies: Sequence[tuple[Example, Example]] = (),
) -> None:
    """Writes the predictions CSV, the HTML report and the model card that `result` names.

    `drawn` is the result of `drawn_mistakes`. `copies` pairs test images with their originals.
    """
    storage.write(storage.join(run.root, result.predictions), _predictions(ours, champion))
    page = _page(run, result, ours, champion, drawn, served, copies)
    storage.write(storage.join(run.root, result.report), page)
    if result.model_card:
        storage.write(
            storage.join(run.root, result.model_card), model_card.render(ours.model, result)
        )


def drawn_mistakes(ours: Assessment) -> dict[str, Drawn]:
    """Returns by image id the thumbnails, with heat maps, of the mistakes that the report shows."""
    return _with_heat_maps(ours, {answer.image.id for answer in _mistakes(ours)})


def _mistakes(ours: Assessment) -> list[Answer]:
    wrong = [answer for answer in ours.answers.by_id.values() if not answer.correct]
    if not (rule := ours.model.card.review.inspection):
        return _most_confident(wrong)
    escaped = _most_confident([a for a in wrong if escapes.passes(a, rule.normal)])
    held_up = _most_confident([a for a in wrong if not escapes.passes(a, rule.normal)])
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(escaped, held_up))
    return list(filter(None, in_turn))[:_THUMBNAILS]


def _most_confident(answers: list[Answer]) -> list[Answer]:
    return sorted(answers, key=lambda answer: -answer.confidence)[:_THUMBNAILS]


def _page(
    run: Run,
    result: EvaluateResult,
    ours: Assessment,
    champion: Comparison | None,
    drawn: Mapping[str, Drawn],
    served: Sequence[production.Compared],
    copies: Sequence[tuple[Example, Example]],
) -> bytes:
    """Renders the report as a self-contained HTML page that opens with the verdict."""
    model, test_set = ours.model, ours.test_set
    regressions = _most_confident(champion.regressions) if champion else []
    undrawn = {answer.image.id for answer in regressions} - drawn.keys()
    classes, answers = list(result.per_class.items()), ours.answers.by_id.values()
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
        served=[(s.summary, _disagreements(model, s), len(s.disagreements)) for s in served],
        mistakes=_mistakes(ours),
        mistake_count=sum(not answer.correct for answer in answers),
        confused=confusions.commonest(model.task, [(a.image.label, a.predicted) for a in answers]),
        copies=copies[:_COPIES],
        regressions=regressions,
        regression_count=len(champion.regressions) if champion else 0,
        thumbnails={**drawn, **_with_heat_maps(ours, undrawn)},
        curves=_training_charts(model),
        trade_off=_trade_off_chart(ours),
        reliability=_reliability_chart(ours),
        coverage=_coverage_chart(ours),
        learning=_learning_chart(result.audit),
        settings={
            section: {key: value for key, value in values.items() if value != ""}
            for section, values in settings.items()
        },
        versions={"Trained with": model.card.versions, "Evaluated with": machine.versions()},
    )


def _disagreements(
    model: Model, compared: production.Compared
) -> list[tuple[production.Disagreement, str]]:
    """Returns the disagreements to show, each with its thumbnail.

    It picks from each kind of label change in turn, the commonest kind first.
    """
    by_change = collections.defaultdict(list)
    for one in compared.disagreements:
        by_change[one.before, one.after, one.is_feedback].append(one)
    kinds = sorted(by_change.values(), key=len, reverse=True)
    turns = (one for turn in itertools.zip_longest(*kinds) for one in turn if one)
    picked = set(itertools.islice(turns, _DISAGREEMENTS))

    def thumbnail(data: bytes) -> str:
        return pages.thumbnail(decoding.prepare(data, model.preprocessing).encoded, _THUMBNAIL_SIDE)

    return [(one, thumbnail(one.image.data)) for kind in kinds for one in kind if one in picked]


def _with_heat_maps(ours: Assessment, ids: set[str]) -> dict[str, Drawn]:
    """Returns by id these test images, each with the heat map of a class that it got wrong."""
    if not ids:
        return {}
    runtime, classes = loading.for_model(ours.model), ours.model.classes

    def thumbnail(image: tuple[Example, bytes]) -> tuple[str, Drawn]:
        example, stored = image
        answer = ours.answers.by_id[example.id]
        missed, extra = confusions.errors(runtime.task, answer.image.label, answer.predicted)
        wrong = next((classes.index(name) for name in extra + missed if name in classes), None)
        output, heat = heat_maps.answer_and_heat(runtime, stored, wrong)
        pixels = Image.fromarray(resizing.decode(stored))
        plain = ImageOps.contain(pixels, (_HEAT_MAP_SIDE, _HEAT_MAP_SIDE))
        pictures = map(heat_maps.as_jpeg, (plain, heat_maps.draw_on_image(np.asarray(plain), heat)))
        first, second = (pages.thumbnail(picture, _HEAT_MAP_SIDE) for picture in pictures)
        name = classes[output.probabilities.argmax() if wrong is None else wrong]
        return example.id, Drawn(first, second, name)

    images = ours.test_set.images(ours.model.preprocessing, ids)
    return dict(machine.in_threads(thumbnail, images, machine.cores()))


def _predictions(ours: Assessment, champion: Comparison | None) -> bytes:
    """Returns CSV with a row for each test image. The last columns are its slice values."""
    theirs = champion.answers if champion else {}
    scored = ["anomaly_score"] if ours.metrics.inspection else []
    rows = (
        (
            *(a.image.path, id, ours.test_set.examples[id].label, a.predicted),
            *(
                round(a.confidence, 6),
                int(a.correct),
                theirs.get(id),
                int(bool(a.review)),
                a.review,
            ),
            *[round(a.anomaly_score or 0, 6)] * len(scored),
            *(value_of[id] for value_of in ours.slicing.values()),
        )
        for id, a in sorted(ours.answers.by_id.items(), key=lambda item: item[1].image.path)
    )
    columns = [*_COLUMNS, *scored]
    titles = (f"user_{title}" if title in columns else title for title in ours.slicing)
    return spreadsheet.encode((*columns, *titles), rows)


def _training_charts(model: Model) -> dict[str, Chart]:
    """Returns the loss and accuracy charts of the last training phase; none for a solved head."""
    if not model.card.history:
        return {}
    history = list(model.card.history.values())[-1]

    def chart(key: str) -> Chart:
        series = {
            name: [(e.epoch, value) for e in history if (value := getattr(e, column)) is not None]
            for name, column in (("training", key), ("validation", f"validation_{key}"))
        }
        kept = model.card.training.best_epoch
        return line_chart(series, "epoch", percent=key == "accuracy", mark=kept)

    return {"Loss": chart("loss"), "Accuracy": chart("accuracy")}


def _trade_off_chart(ours: Assessment) -> Chart | None:
    """Returns the chart of escapes against false rejects, if the test images have both kinds."""
    score, rejects = ours.metrics.inspection, ours.metrics.false_rejects
    points = escapes.trade_off(ours.answers.by_id.values(), score.normal) if score else []
    if not (points and rejects):
        return None
    mark = rejects.count / rejects.total
    return line_chart({"escapes": points}, "false rejects", percent=True, shares=True, mark=mark)


def _reliability_chart(ours: Assessment) -> Chart:
    """Returns the chart of confidence and accuracy, for equal groups of answers by confidence."""
    ranked = np.array(sorted((a.confidence, a.correct) for a in ours.answers.by_id.values()))
    count = np.clip(len(ranked) // _FEWEST_ANSWERS, min(3, len(ranked)), _CONFIDENCE_GROUPS)
    means = [group.mean(0) for group in np.array_split(ranked, count)]
    series = {
        name: [((at + 0.5) / count, mean[column]) for at, mean in enumerate(means)]
        for column, name in enumerate(("confidence", "accuracy"))
    }
    return line_chart(series, "answers, from the least sure", percent=True, shares=True)


def _coverage_chart(ours: Assessment) -> Chart:
    """Returns the chart of precision against the share of images answered, most confident first."""
    review = ours.model.card.review

    def points(steps: Sequence[Coverage]) -> list[Point]:
        shown = [step for step in steps if step.answered >= _FEWEST_ANSWERS] or steps[-1:]
        return [(step.answered / steps[-1].answered, step.right / step.answered) for step in shown]

    answers = ours.answers.by_id.values()
    series = {
        "test": points(
            coverage_curve([a.confidence for a in answers], [a.correct for a in answers])
        ),
        "held out": points(review.held_out),
    }
    target = review.precision or None
    return line_chart(series, "answered", percent=True, shares=True, level=target)


def _learning_chart(audit: AuditSummary | None) -> Chart | None:
    """Returns the chart of the score against the number of images, if there is a learning curve."""
    points = [(point.images, point.score) for point in audit.learning_curve] if audit else []
    return line_chart({"score": points}, "images", percent=True) if points else None
