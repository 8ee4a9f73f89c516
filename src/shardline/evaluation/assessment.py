"""One model's answers on test images, and the figures that follow from them."""

import collections
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from shardline.evaluation import slicing
from shardline.evaluation.holdout import Holdout
from shardline.evaluation.scores import score
from shardline.records.evaluations import Metrics, Verdict
from shardline.records.review import UNFAMILIAR, UNSURE, ReviewScore
from shardline.records.runs import EvaluateResult
from shardline.registry.journal import Run
from shardline.registry.models import Model
from shardline.settings import Data
from shardline.tasks.task import Answers, Guessing


@dataclass(frozen=True)
class Assessment:
    """`speed` is in images per second."""

    model: Model
    holdout: Holdout
    answers: Answers
    slicing: slicing.Slicing
    speed: float

    @cached_property
    def guessing(self) -> Guessing:
        """On the same images."""
        return self.model.task.guessing(self.answers)

    @cached_property
    def metrics(self) -> Metrics:
        """Overall, by class and by slice."""
        task, classes = self.model.task, {*self.holdout.dataset.classes, *self.model.classes}
        return task.metrics(self.answers, sorted(classes)).replace(
            guessing=self.guessing.score,
            slices=slicing.scores(self.slicing, task, self.answers),
            review=self._review(),
        )

    def _review(self) -> ReviewScore | None:
        if (review := self.model.card.review) is None:
            return None
        answers = self.answers.by_id.values()
        reasons = collections.Counter(answer.review for answer in answers)
        right = sum(answer.correct for answer in answers if not answer.review)
        return ReviewScore(
            target=review.precision,
            least_confidence=review.least_confidence,
            held_out=review.held_out[-1].answered if review.held_out else 0,
            answered=reasons[""],
            precision=right / reasons[""] if reasons[""] else None,
            marked={reason: reasons[reason] for reason in (UNSURE, UNFAMILIAR)},
        )

    def result(self, run: Run, verdict: Verdict) -> EvaluateResult:
        """With no comparison and no advice yet."""
        return EvaluateResult(
            **dict(self.metrics),
            model=self.model.id,
            dataset=self.holdout.dataset.id,
            seen=len(self.answers.by_id.keys() & self.model.seen()["id"].to_pylist()),
            images_per_second=round(self.speed, 1),
            comparisons=[],
            verdict=verdict,
            report=run.file("report.html"),
            predictions=run.file("predictions.csv"),
        )


def assess(
    model: Model,
    holdout: Holdout,
    ids: Collection[str],
    settings: Data,
    subsets: Sequence[Sequence[str]] = (),
) -> Assessment:
    """Scores the exported model on these of the test images."""
    sliced = slicing.of(holdout.table, settings)
    started = time.monotonic()
    answers = Answers(score(model, holdout, ids, subsets), model.classes)
    return Assessment(model, holdout, answers, sliced, len(ids) / (time.monotonic() - started))
