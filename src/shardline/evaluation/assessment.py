"""One model's answers on test images, and the figures that follow from them."""

import collections
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from shardline.datasets import slices
from shardline.evaluation import scores, slicing
from shardline.evaluation.holdout import ImageSet
from shardline.evaluation.slicing import Slicing
from shardline.records.evaluations import Metrics, Verdict
from shardline.records.review import UNFAMILIAR, UNSURE, ReviewScore
from shardline.records.runs import EvaluateResult
from shardline.registry.journal import Run
from shardline.registry.models import Model
from shardline.settings import Data
from shardline.tasks import coverage
from shardline.tasks.task import Answer, Answers

_ENOUGH_FOR_A_CLASS = 30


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
        return slicing.of(self.test_set.table, self.slice_columns)

    @cached_property
    def held_out(self) -> dict[str, Answer]:
        """The model's answers on the dataset's other images, where training held them out."""
        others = self.test_set.dataset.images("train", "validation")
        return scores.held_out(self.model, others.with_ids(self.model.held_out))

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
            slices=slicing.scores(self.slicing, self.model.task, self.answers),
            review=self._review(),
        )

    def _review(self) -> ReviewScore:
        review = self.model.card.review
        answers = self.answers.by_id.values()
        reasons = collections.Counter(answer.review for answer in answers)
        right = sum(answer.correct for answer in answers if not answer.review)
        return ReviewScore(
            target=review.precision,
            least_confidence=review.least_confidence,
            held_out=review.held_out[-1].answered if review.held_out else 0,
            held_out_needed=coverage.held_out_needed(review),
            answered=reasons[""],
            precision=right / reasons[""] if reasons[""] else None,
            marked={reason: reasons[reason] for reason in (UNSURE, UNFAMILIAR)},
        )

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
    columns = slices.columns(test_set.table, settings)
    started = time.monotonic()
    answers = Answers(scores.score(model, test_set, ids), model.classes)
    return Assessment(model, test_set, answers, columns, len(ids) / (time.monotonic() - started))
