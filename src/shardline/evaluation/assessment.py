"""One model's answers on test images, and the figures that follow from them."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardline.base import progress
from shardline.datasets import checks, stored_images
from shardline.datasets.dataset import Dataset
from shardline.evaluation import embeddings
from shardline.evaluation.embeddings import Embeddings
from shardline.imaging import decoding
from shardline.inference import review_rule
from shardline.inference.runtimes import InHalves, Output, Runtime
from shardline.records.datasets import Preprocessing
from shardline.records.evaluations import ClassScore, Metrics, Score, Verdict
from shardline.records.runs import EvaluateResult
from shardline.records.thresholds import (
    MAY_MISS,
    UNFAMILIAR,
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
from shardline.table.examples import Example, Examples
from shardline.tasks import recall, statistics
from shardline.tasks.answers import Answer, Answers, Probabilities
from shardline.tasks.task import Task

Slicing = Mapping[str, Mapping[str, str]]
"""For each column, the value of each image by id."""

_ENOUGH_FOR_A_CLASS = 30


class ImageSet:
    """Some of a dataset's images: its test split, unless given others."""

    def __init__(self, dataset: Dataset, settings: Settings, table: Examples | None = None) -> None:
        self.dataset, self.settings = dataset, settings
        self.table = dataset.images("test") if table is None else table
        self._features: Embeddings | None = None

    @cached_property
    def examples(self) -> dict[str, Example]:
        """By id."""
        return {example.id: example for example in self.table}

    def images(
        self, preprocessing: Preprocessing, ids: Iterable[str]
    ) -> Iterator[tuple[Example, bytes]]:
        """Each prepared as a given model expects."""
        wanted = self.table.with_ids(ids)
        budget_bytes = decoding.budget_in_bytes(self.settings.data.decode_memory_mb)
        files = stored_images.for_model(self.dataset, wanted, preprocessing, budget_bytes)
        return ((self.examples[id], encoded) for id, encoded in files)

    def features(
        self, model: Model, runtime: Runtime, ids: Collection[str], bar: progress.Bar
    ) -> Embeddings:
        """Of at least these images. The last are kept for the next model with that backbone."""
        last = self._features
        if last and last.key == model.card.features and len(last.images.with_ids(ids)) == len(ids):
            bar.advance(len(ids))
            return last
        wanted = self.table.with_ids(ids)
        self._features = embeddings.exact(model, runtime, self.dataset, wanted, bar, self.settings)
        return self._features


class Slice(NamedTuple):
    """The images in which a column has a value."""

    column: str
    value: str

    def __str__(self) -> str:
        return f"{self.column}={self.value!r}"


def sliced_by(images: Examples, columns: Mapping[str, str]) -> Slicing:
    """By those of the columns, as `checks.slice_columns` chooses them, that these images have."""
    ids = images.values("id")
    return {
        title: dict(zip(ids, images.values(name), strict=True))
        for title, name in columns.items()
        if name in images.columns
    }


def slice_answers(slicing: Slicing, answers: Answers) -> Iterator[tuple[Slice, Answers]]:
    """Each slice that has any of these answers."""
    for column, value_of in slicing.items():
        by_value: dict[str, dict[str, Answer]] = collections.defaultdict(dict)
        for id, answer in answers.by_id.items():
            by_value[value_of[id]][id] = answer
        for value in sorted(by_value):
            yield Slice(column, value), Answers(by_value[value], answers.classes)


def _slice_scores(slicing: Slicing, task: Task, answers: Answers) -> dict[str, dict[str, Score]]:
    """By column, and then by value."""
    found: dict[str, dict[str, Score]] = {column: {} for column in slicing}
    for (column, value), part in slice_answers(slicing, answers):
        found[column][value] = task.score(part)
    return found


def outputs_on(
    model: Model, runtime: InHalves, test_set: ImageSet, ids: Collection[str], title: str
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
    reviews, alarms = {}, {}

    def noting() -> Iterator[tuple[Example, Probabilities]]:
        for image, output in outputs:
            reviews[image.id] = output.review
            raised = review_rule.recall_alarms(
                runtime.description, runtime.task, output.probabilities[None]
            )
            alarms[image.id] = tuple(bool(answered[0] | likely[0]) for answered, likely in raised)
            yield image, output.probabilities

    return {
        id: dataclasses.replace(answer, review=reviews[id], alarms=alarms[id])
        for id, answer in model.task.answers(noting(), model.classes).items()
    }


def held_out_answers(model: Model, images: Iterable[Example]) -> dict[str, Answer]:
    """Its answers on those of the images that training held out, as training noted them."""
    known = model.held_out
    scored = ((image, known[image.id]) for image in images if image.id in known)
    return model.task.answers(scored, model.classes)


@dataclass(frozen=True)
class Assessment:
    """`speed` is in images per second."""

    model: Model
    test_set: ImageSet
    answers: Answers
    slice_columns: Mapping[str, str]
    speed: float

    @cached_property
    def slicing(self) -> Slicing:
        """Of the test images."""
        return sliced_by(self.test_set.table, self.slice_columns)

    @cached_property
    def held_out(self) -> dict[str, Answer]:
        """The model's answers on the dataset's other images, where training held them out."""
        others = self.test_set.dataset.images("train", "validation")
        return held_out_answers(self.model, others.with_ids(self.model.held_out))

    @cached_property
    def _on_test_images(self) -> Metrics:
        return self._metrics(self.answers)

    def _metrics(self, answers: Answers) -> Metrics:
        classes = sorted({*self.test_set.dataset.classes, *self.model.classes})
        return self.model.task.metrics(answers, classes)

    @cached_property
    def _thin_classes(self) -> set[str]:
        rows = self._on_test_images.per_class
        return {name for name, row in rows.items() if row.worth < _ENOUGH_FOR_A_CLASS}

    @cached_property
    def with_held_out(self) -> tuple[Answers, Metrics]:
        """On the test images and, if some class has too few of those, on the held-out ones too."""
        if not (self._thin_classes and self.held_out):
            return self.answers, self._on_test_images
        answers = Answers({**self.answers.by_id, **self.held_out}, self.answers.classes)
        return answers, self._metrics(answers)

    @cached_property
    def metrics(self) -> Metrics:
        """Overall, by class and by slice."""
        per_class, (_, pooled) = dict(self._on_test_images.per_class), self.with_held_out
        for name in self._thin_classes:
            if pooled.per_class[name].count > per_class[name].count:
                per_class[name] = per_class[name].replace(with_held_out=pooled.per_class[name])
        return self._on_test_images.replace(
            per_class=per_class,
            slices=_slice_scores(self.slicing, self.model.task, self.answers),
            review=self._review(),
            **self._headline_over_every_class(per_class),
        )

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
        if balanced is None:
            return None
        runtime, names = loading.for_model(model), model.task.names
        images = (answer.image for answer in self.held_out.values())
        outputs = (
            (image, next(runtime.outputs(model.held_out[image.id][None], np.zeros(1, np.float32))))
            for image in images
            if self._untested_classes.intersection(names(image.label))
        )
        answers = {**self.answers.by_id, **_as_answers(model, runtime, outputs)}.values()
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
        watched = [MAY_MISS] if review.recall_targets else []
        return ReviewScore(
            target=review.precision,
            least_confidence=review.least_confidence,
            held_out=review.held_out[-1].answered if review.held_out else 0,
            held_out_needed=statistics.held_out_needed(review),
            answered=reasons[""],
            precision=right / reasons[""] if reasons[""] else None,
            marked={reason: reasons[reason] for reason in (UNSURE, UNFAMILIAR, *watched)},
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
        """With no comparison and no advice yet."""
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
    """Scores the exported model on these of the test images."""
    columns = checks.slice_columns(test_set.table, settings)
    started = time.monotonic()
    answers = Answers(answers_on(model, test_set, ids), model.classes)
    return Assessment(model, test_set, answers, columns, len(ids) / (time.monotonic() - started))
