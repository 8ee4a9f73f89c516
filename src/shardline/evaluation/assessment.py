"""Runs one model on test images, and computes its metrics."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardline.base import progress
from shardline.datasets import checks, stored_images
from shardline.datasets.dataset import Dataset
from shardline.evaluation import embeddings, escapes
from shardline.evaluation.embeddings import Embeddings
from shardline.imaging import decoding
from shardline.inference import review_rule
from shardline.inference.runtimes import Output, Runtime, SplitRuntime
from shardline.records.datasets import Preprocessing
from shardline.records.evaluations import ClassScore, Metrics, Score, Verdict
from shardline.records.runs import EvaluateResult
from shardline.records.thresholds import (
    MAY_MISS,
    UNFAMILIAR,
    UNLIKE_GOOD,
    UNSURE,
    Escapes,
    RecallTarget,
    RecallTargetScore,
    ReviewScore,
)
from shardline.registry.journal import Run
from shardline.registry.models import Model
from shardline.serving import loading
from shardline.settings import Data, Settings
from shardline.table import columnar
from shardline.table.examples import Example, Examples
from shardline.tasks import recall, statistics
from shardline.tasks.answers import Answer, Answers, Probabilities
from shardline.tasks.inspection import ANOMALY
from shardline.tasks.task import Task

Slicing = Mapping[str, Mapping[str, str]]
"""Maps each slice column to the value that each image has in it, by image id."""

_ENOUGH_FOR_A_CLASS = 30


class ImageSet:
    """Images of a dataset to evaluate on. By default they are its test split."""

    def __init__(self, dataset: Dataset, settings: Settings, table: Examples | None = None) -> None:
        self.dataset, self.settings = dataset, settings
        self.table = dataset.images("test") if table is None else table
        self._features: Embeddings | None = None

    @cached_property
    def examples(self) -> dict[str, Example]:
        """The images' rows of the examples table, by image id."""
        return {example.id: example for example in self.table}

    def images(
        self, preprocessing: Preprocessing, ids: Iterable[str]
    ) -> Iterator[tuple[Example, bytes]]:
        """Yields each of these images with its encoded pixels, prepared with `preprocessing`."""
        wanted = self.table.with_ids(ids)
        budget_bytes = decoding.budget_in_bytes(self.settings.data.decode_memory_mb)
        files = stored_images.for_model(self.dataset, wanted, preprocessing, budget_bytes)
        return ((self.examples[id], encoded) for id, encoded in files)

    def features(
        self, model: Model, runtime: Runtime, ids: Collection[str], bar: progress.Bar
    ) -> Embeddings:
        """Returns the model's features for these images, and possibly for others too.

        The last result is cached for the next model with the same backbone.
        """
        last = self._features
        if last and last.key == model.card.features and len(last.images.with_ids(ids)) == len(ids):
            bar.advance(len(ids))
            return last
        wanted = self.table.with_ids(ids)
        self._features = embeddings.compute_all(
            model, runtime, self.dataset, wanted, bar, self.settings
        )
        return self._features


class Slice(NamedTuple):
    """The subset of the images in which a column has a given value."""

    column: str
    value: str

    def __str__(self) -> str:
        return f"{self.column}={self.value!r}"


def sliced_by(images: Examples, columns: Mapping[str, str]) -> Slicing:
    """Returns the images' values in each slice column that they have.

    `columns` maps titles to column names, as `checks.slice_columns` returns them.
    """
    ids = images.values("id")
    return {
        title: dict(zip(ids, images.values(name), strict=True))
        for title, name in columns.items()
        if name in images.columns
    }


def slice_answers(slicing: Slicing, answers: Answers) -> Iterator[tuple[Slice, Answers]]:
    """Yields each slice that contains any of these answers, with its answers."""
    for column, value_of in slicing.items():
        by_value: dict[str, dict[str, Answer]] = collections.defaultdict(dict)
        for id, answer in answers.by_id.items():
            by_value[value_of[id]][id] = answer
        for value in sorted(by_value):
            yield Slice(column, value), Answers(by_value[value], answers.classes)


def _slice_scores(slicing: Slicing, task: Task, answers: Answers) -> dict[str, dict[str, Score]]:
    """Returns the score of each slice, by column and then by value."""
    found: dict[str, dict[str, Score]] = {column: {} for column in slicing}
    for (column, value), part in slice_answers(slicing, answers):
        found[column][value] = task.score(part)
    return found


def outputs_on(
    model: Model, runtime: SplitRuntime, test_set: ImageSet, ids: Collection[str], title: str
) -> Iterator[tuple[Example, Output]]:
    """Yields the model's output for each of these images, under a progress bar with this title."""
    if not ids:
        return
    with progress.Bar(title, len(ids)) as bar:
        if model.card.features:
            known, wanted = test_set.features(model, runtime, ids, bar), set(ids)
            every = zip(known.images, runtime.from_features(known.vectors), strict=True)
            yield from ((image, output) for image, output in every if image.id in wanted)
        else:
            yield from bar.track(runtime.classify(test_set.images(model.preprocessing, ids)))


def answers_on(
    model: Model, test_set: ImageSet, ids: Collection[str], title: str = "Evaluate"
) -> dict[str, Answer]:
    """Returns the model's answers on these images, by image id."""
    if not ids:
        return {}
    runtime = loading.for_model(model)
    return _as_answers(model, runtime, outputs_on(model, runtime, test_set, ids, title))


def _as_answers(
    model: Model, runtime: Runtime, outputs: Iterable[tuple[Example, Output]]
) -> dict[str, Answer]:
    more: dict[str, dict[str, Any]] = {}
    rule = model.card.review.inspection

    def record_the_rest() -> Iterator[tuple[Example, Probabilities]]:
        for image, (probabilities, review, score) in outputs:
            raised = review_rule.recall_alarms(
                runtime.description, runtime.task, probabilities[None], np.array([score])
            )
            alarms = tuple(bool(answered[0] | likely[0]) for answered, likely in raised)
            more[image.id] = {"review": review, "alarms": alarms, "anomaly_score": score}
            is_any_defect = rule and not rule.knows_defects and image.label != rule.normal
            yield image._replace(label=ANOMALY) if is_any_defect else image, probabilities

    answers = model.task.answers(record_the_rest(), model.classes)
    return {id: dataclasses.replace(answer, **more[id]) for id, answer in answers.items()}


def held_out_answers(model: Model, images: Iterable[Example]) -> dict[str, Answer]:
    """Returns the answers that training recorded for those of the images that it held out."""
    known = model.held_out
    scored = ((image, known[image.id]) for image in images if image.id in known)
    return model.task.answers(scored, model.classes)


@dataclass(frozen=True)
class Assessment:
    """A model's answers on a set of test images, and the metrics computed from them.

    `speed` is the scoring throughput, in images per second.
    """

    model: Model
    test_set: ImageSet
    answers: Answers
    slice_columns: Mapping[str, str]
    speed: float

    @cached_property
    def slicing(self) -> Slicing:
        """The test images' values in each slice column."""
        return sliced_by(self.test_set.table, self.slice_columns)

    @cached_property
    def held_out(self) -> dict[str, Answer]:
        """The model's answers on the train and validation images that training held out."""
        others = self.test_set.dataset.images("train", "validation")
        return held_out_answers(self.model, others.with_ids(self.model.held_out))

    @cached_property
    def _on_test_images(self) -> Metrics:
        return self._metrics(self.answers)

    def _metrics(self, answers: Answers) -> Metrics:
        rule, classes = self.model.card.review.inspection, self.model.classes
        if not rule or rule.knows_defects:
            classes = sorted({*self.test_set.dataset.classes, *classes})
        return self.model.task.metrics(answers, classes)

    @cached_property
    def _thin_classes(self) -> set[str]:
        rows = self._on_test_images.per_class
        return {name for name, row in rows.items() if row.worth < _ENOUGH_FOR_A_CLASS}

    @cached_property
    def with_held_out(self) -> tuple[Answers, Metrics]:
        """The answers and metrics on the test and held-out images together.

        The held-out images are added only if some class has too few test images.
        """
        if not (self._thin_classes and self.held_out):
            return self.answers, self._on_test_images
        answers = Answers({**self.answers.by_id, **self.held_out}, self.answers.classes)
        return answers, self._metrics(answers)

    @cached_property
    def metrics(self) -> Metrics:
        """The model's metrics: overall, by class and by slice."""
        per_class, (_, pooled) = dict(self._on_test_images.per_class), self.with_held_out
        for name in self._thin_classes:
            if pooled.per_class[name].count > per_class[name].count:
                per_class[name] = per_class[name].replace(with_held_out=pooled.per_class[name])
        return self._on_test_images.replace(
            per_class=per_class,
            slices=_slice_scores(self.slicing, self.model.task, self.answers),
            review=self._review(),
            **self._headline_over_every_class(per_class),
            **self._inspection(),
        )

    @cached_property
    def reviewed_held_out(self) -> dict[str, Answer]:
        """The answers of `held_out`, with their reasons for review and any anomaly scores."""
        if not (self.held_out and (table := self.model.held_out_table())):
            return {}
        (ids, rows), runtime = table, loading.for_model(self.model)
        nowhere = np.zeros(len(rows), np.float32)
        outputs = runtime.outputs(rows[:, : len(self.model.classes)], nowhere, rows[:, -1])
        by_id = zip(columnar.format_ids(ids).to_pylist(), outputs, strict=True)
        known = ((self.held_out[id].image, output) for id, output in by_id if id in self.held_out)
        return _as_answers(self.model, runtime, known)

    def _inspection(self) -> dict[str, object]:
        if not (rule := self.model.card.review.inspection):
            return {}
        kinds = {id: image.label for id, image in self.test_set.examples.items()}
        return escapes.measure(rule, self.answers.by_id, self.reviewed_held_out, kinds)

    @cached_property
    def _untested_classes(self) -> set[str]:
        return {name for name, row in self._on_test_images.per_class.items() if not row.count}

    def _headline_over_every_class(self, per_class: Mapping[str, ClassScore]) -> dict[str, object]:
        """Returns the fields of `Metrics` that change if some class has only held-out images."""
        others = sorted(name for name in self._untested_classes if per_class[name].with_held_out)
        if not others:
            return {}
        rows = [row for row in per_class.values() if row.count]
        rows += [per_class[name].best_estimate for name in others]
        scores = [row.score for row in rows]
        field = (
            "mean_average_precision" if self._on_test_images.mean_recall is None else "mean_recall"
        )
        return {
            field: float(np.mean(scores)),
            f"{field}_interval": statistics.mean_interval(scores, [row.worth for row in rows]),
            "scored_on_held_out": others,
        }

    def _escapes(self) -> Escapes | None:
        """Counts the images that get the commonest label wrongly, and are not marked for review.

        Classes with no test image are judged on the images that training held out.
        """
        model, balanced = self.model, self.model.card.review.balanced
        if balanced is None or model.card.review.inspection:
            return None
        untested = (
            answer
            for answer in (self.reviewed_held_out.values() if self._untested_classes else ())
            if self._untested_classes.intersection(model.task.names(answer.image.label))
        )
        answers = [*self.answers.by_id.values(), *untested]
        others = [answer for answer in answers if answer.image.label != balanced.commonest]
        return Escapes(
            commonest=model.task.shown(balanced.commonest),
            others=len(others),
            passed=sum(a.predicted == balanced.commonest and not a.review for a in others),
        )

    def _review(self) -> ReviewScore:
        review = self.model.card.review
        answers = self.answers.by_id.values()
        reasons = collections.Counter(answer.review for answer in answers)
        right = sum(answer.correct for answer in answers if not answer.review)
        further = [UNLIKE_GOOD] * bool(review.inspection) + [MAY_MISS] * bool(review.recall_targets)
        return ReviewScore(
            target=review.precision,
            least_confidence=review.least_confidence,
            held_out=review.held_out[-1].answered if review.held_out else 0,
            held_out_needed=statistics.held_out_needed(review),
            answered=reasons[""],
            precision=right / reasons[""] if reasons[""] else None,
            marked={reason: reasons[reason] for reason in (UNSURE, UNFAMILIAR, *further)},
            escapes=self._escapes(),
            recall_targets=review.recall_targets
            and list(map(self._recall_target_score, review.recall_targets, itertools.count())),
        )

    def _recall_target_score(self, recall_target: RecallTarget, number: int) -> RecallTargetScore:
        answers, names = self.answers.by_id.values(), self.model.task.names
        is_alarm = np.array([answer.alarms[number] for answer in answers])
        is_true = np.array(
            [bool({*names(a.image.label)} & {*recall_target.classes}) for a in answers]
        )
        return recall.score(recall_target, is_alarm, is_true, statistics.group_numbers(answers))

    def result(self, run: Run, verdict: Verdict) -> EvaluateResult:
        """Returns the evaluate step's result, without comparisons or next steps yet."""
        return EvaluateResult(
            **dict(self.metrics),
            model=self.model.id,
            dataset=self.test_set.dataset.id,
            seen=len(self.answers.by_id.keys() & self.model.seen()["id"].to_pylist()),
            images_per_second=round(self.speed, 1),
            comparisons=[],
            verdict=verdict,
            report=run.file("report.html"),
            predictions=run.file("predictions.csv"),
        )


def assess(model: Model, test_set: ImageSet, ids: Collection[str], settings: Data) -> Assessment:
    """Scores the exported model on the test images with these ids."""
    columns = checks.slice_columns(test_set.table, settings)
    started = time.monotonic()
    answers = Answers(answers_on(model, test_set, ids), model.classes)
    return Assessment(model, test_set, answers, columns, len(ids) / (time.monotonic() - started))
