"""Writes the evaluation report with its charts, and each test image's prediction as CSV."""

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from shardline import storage
from shardline.base import machine, pages, spreadsheet
from shardline.evaluation import escapes, gate, production, weaknesses
from shardline.evaluation.assessment import Assessment
from shardline.evaluation.comparison import Comparison
from shardline.imaging import decoding, resizing
from shardline.records.evaluations import AuditSummary, Metrics
from shardline.records.runs import EvaluateResult
from shardline.records.thresholds import Coverage
from shardline.registry.journal import Run
from shardline.registry.models import Model
from shardline.serving import heat_maps, loading
from shardline.table.examples import Example
from shardline.tasks import statistics
from shardline.tasks.answers import Answer
from shardline.tasks.statistics import coverage_curve

WIDTH, HEIGHT = 440, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 22, 26, 38
_COLOURS = ("#2563eb", "#d97706")

Point = tuple[float, float]

_THUMBNAILS, _THUMBNAIL_SIDE = 16, 160
_DISAGREEMENTS = 40
_CLASSES = 40
_SLICES = 12
_COLUMNS = (
    *("path", "id", "label", "predicted", "probability", "correct", "champion_predicted"),
    *("needs_review", "reason"),
)

_FEWEST_ANSWERS = 10


class Series(NamedTuple):
    """One line of a chart, in SVG coordinates."""

    name: str
    colour: str
    points: list[Point]


@dataclass(frozen=True)
class Chart:
    """A line chart laid out for `chart.html`. `xs` and `ys` are its ticks: position and text."""

    size: tuple[int, int]
    label: str
    xs: list[tuple[float, str]]
    ys: list[tuple[float, str]]
    diagonal: bool
    mark: float | None
    level: float | None
    series: list[Series]


def _ticks(values: Sequence[float], least_step: float) -> list[float]:
    """Returns about five round numbers that enclose the values."""
    low, high = min(values), max(values)
    rough = max((high - low) / 5, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    last = math.ceil(high / step - 1e-9)
    return [step * n for n in range(min(math.floor(low / step + 1e-9), last - 1), last + 1)]


def line_chart(
    series: Mapping[str, Sequence[Point]],
    label: str,
    *,
    percent: bool = False,
    shares: bool = False,
    diagonal: bool = False,
    mark: float | None = None,
    level: float | None = None,
) -> Chart:
    """Lays out a line chart of up to two named series. `label` is the title of the x axis.

    `percent` shows y as a percentage. With `shares`, x runs from 0 to 100%. With `diagonal`, y does
    too, and the diagonal is drawn. `mark` is the x of a vertical dashed line, and `level` the y of
    a horizontal one.
    """
    series = {name: points for name, points in series.items() if points}
    extent = [(0.0, 0.0), (1.0, 1.0)] if diagonal else [p for ps in series.values() for p in ps]
    xs = _ticks([0, 1], 0.2) if shares else _ticks([x for x, _ in extent], 1)
    ys = _ticks([*(y for _, y in extent), *filter(None, [level])], 0.01)

    def across(x: float) -> float:
        return round(_LEFT + (WIDTH - _LEFT - _RIGHT) * (x - xs[0]) / (xs[-1] - xs[0]), 1)

    def down(y: float) -> float:
        return round(_TOP + (HEIGHT - _TOP - _BOTTOM) * (ys[-1] - y) / (ys[-1] - ys[0]), 1)

    return Chart(
        size=(WIDTH, HEIGHT),
        label=label,
        xs=[(across(x), f"{x:.0%}" if shares else f"{x:,.0f}") for x in xs],
        ys=[(down(y), f"{y:.0%}" if percent else f"{y:.3g}") for y in ys],
        diagonal=diagonal,
        mark=mark and across(mark),
        level=level and down(level),
        series=[
            Series(name, colour, [(across(x), down(y)) for x, y in points])
            for (name, points), colour in zip(series.items(), _COLOURS, strict=False)
        ],
    )


def write(
    run: Run,
    result: EvaluateResult,
    ours: Assessment,
    champion: Comparison | None,
    drawn: Mapping[str, str],
    served: Sequence[production.Compared] = (),
) -> None:
    """Writes the predictions CSV and the HTML report, at the paths that `result` names.

    `drawn` is the result of `drawn_mistakes`.
    """
    storage.write(storage.join(run.root, result.predictions), _predictions(ours, champion))
    storage.write(
        storage.join(run.root, result.report), _page(run, result, ours, champion, drawn, served)
    )


def drawn_mistakes(ours: Assessment) -> dict[str, str]:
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
    drawn: Mapping[str, str],
    served: Sequence[production.Compared],
) -> bytes:
    """Renders the report as a self-contained HTML page that opens with the verdict."""
    model, test_set = ours.model, ours.test_set
    regressions = _most_confident(champion.regressions) if champion else []
    undrawn = {answer.image.id for answer in regressions} - drawn.keys()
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
        served=[(one.summary, _disagreements(model, one)) for one in served],
        mistakes=_mistakes(ours),
        regressions=regressions,
        regression_count=len(champion.regressions) if champion else 0,
        thumbnails={**drawn, **_with_heat_maps(ours, undrawn)},
        curves=_training_charts(model),
        trade_off=_trade_off_chart(ours),
        reliability=_reliability_chart(result),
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


def _with_heat_maps(ours: Assessment, ids: set[str]) -> dict[str, str]:
    """Returns by id the thumbnails of these test images, with their heat maps drawn on them."""
    if not ids:
        return {}
    runtime = loading.for_model(ours.model)

    def thumbnail(image: tuple[Example, bytes]) -> tuple[str, str]:
        example, stored = image
        heat = heat_maps.answer_and_heat(runtime, stored)[1]
        pixels = Image.fromarray(resizing.decode(stored))
        enlarged = np.asarray(ImageOps.contain(pixels, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)))
        picture = heat_maps.as_jpeg(heat_maps.draw_on_image(enlarged, heat))
        return example.id, pages.thumbnail(picture, _THUMBNAIL_SIDE)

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


def _reliability_chart(metrics: Metrics) -> Chart:
    """Returns the chart of accuracy against confidence."""
    points = [
        (part.confidence, part.accuracy) for part in statistics.pooled_bins(metrics.reliability)
    ]
    return line_chart({"accuracy": points}, "confidence", percent=True, shares=True, diagonal=True)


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
