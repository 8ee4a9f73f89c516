"""Compares a challenger with the champion on served images, which need no labels.

Wrong feedback can train a model to misclassify exactly the images that production sees, and
leave its test score as it was. What gives it away is that it overturns far more of the champion's
answers in production than on the test images. Right feedback after a change of camera looks the
same, so such a model is not rejected: it waits for a person.

Wrong labels that are too few to be learnt still blur a model. They give themselves away by being
contradicted: both models clearly answer otherwise, although the challenger was trained on them.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardline.base import machine, progress
from shardline.datasets import decisions
from shardline.datasets.dataset import Dataset
from shardline.datasets.decision_log import Decisions
from shardline.evaluation import assessment
from shardline.evaluation.assessment import ImageSet
from shardline.records.datasets import SPLITS
from shardline.records.evaluations import Overturned, ProductionComparison
from shardline.registry import captures
from shardline.registry.features import Vectors
from shardline.registry.models import Model
from shardline.serving import loading, recent
from shardline.serving.classifier import Classifier
from shardline.table.columnar import Coded, Mask
from shardline.table.examples import Example
from shardline.tasks import statistics
from shardline.tasks.answers import MultiHot, Probabilities

_ODDS = 3.0
"""An answer counts as overturned only if the champion found it this many times as likely as the
challenger's. Close calls change with any retraining, and are most of what right feedback mends."""
_MARGIN, _CLASS_MARGIN, _TIMES_MENDED = 0.05, 0.25, 2.0
"""The share that may be overturned: a margin, plus twice the share of the test images that is
overturned for the better. An equally good model overturns as many again for the worse."""
_CONTRADICTED_MARGIN = 0.02
"""The share of served images whose new feedback may be contradicted, besides twice the share of the
test images whose labels are."""
_FEWEST_RECENT = 100
_MOST_TEST_IMAGES = 2000


class ServedImage(NamedTuple):
    """An image from production."""

    id: str
    name: str
    data: bytes


class Disagreement(NamedTuple):
    """A served image whose answer is overturned, with both labels as people read them."""

    image: ServedImage
    before: str
    after: str
    is_feedback: bool = False
    """Whether `after` is feedback that the models contradict, and not the challenger's answer."""


@dataclass(frozen=True)
class Compared:
    """The counts for one earlier model, and the images behind them."""

    summary: ProductionComparison
    disagreements: list[Disagreement]


def compare(
    challenger: Model,
    earlier: Sequence[Model],
    test_set: ImageSet,
    log: Decisions,
    significance: float,
) -> list[Compared]:
    """Compares the challenger with each earlier model. Empty if no server has captured images."""
    if not (earlier and (images := _served_images(challenger.root, log, earlier[0]))):
        return []
    images, (ours, *theirs) = _probabilities([challenger, *earlier], images)
    if not images:
        return []
    from_source = test_set.table.take(~decisions.is_added(test_set.table)).by_id()
    tested = list(itertools.islice(from_source, _MOST_TEST_IMAGES))
    ours_on_test = _on_test(challenger, test_set, tested)
    is_right = _gives(challenger, ours_on_test, [image.label for image in tested])
    labels, senders = _labels(images, test_set.dataset), log.feedback()
    checked = [None if image.id in senders else labels.get(image.id) for image in images]
    is_confirmed = _gives(challenger, ours, checked)

    def against(model: Model, probabilities: Probabilities) -> Compared:
        served = _Pair(model, probabilities, challenger, ours)
        theirs_on_test = _on_test(model, test_set, tested)
        on_test = _Pair(model, theirs_on_test, challenger, ours_on_test)
        is_overturned = served.is_overturned & ~is_confirmed

        def counts(here: Mask, there: Mask, margin: float, risk: float) -> Overturned:
            count, overturned = int(here.sum()), int(is_overturned[here].sum())
            test_count, test_overturned = int(there.sum()), int(on_test.is_overturned[there].sum())
            mended = int((on_test.is_overturned & is_right)[there].sum())
            tolerance = margin + _TIMES_MENDED * mended / max(1, test_count)
            return Overturned(
                count=count,
                overturned=overturned,
                test_count=test_count,
                test_overturned=test_overturned,
                is_excessive=statistics.proportion_lower_bound(overturned, count, risk) > tolerance,
            )

        new = senders.keys() - set(model.seen()["id"].to_pylist()) if senders else set()
        feedback = [labels.get(image.id) if image.id in new else None for image in images]
        with_feedback, is_contradicted = served.contradict(feedback)
        contradicted = int(is_contradicted.sum())
        test_contradicted = int(on_test.contradict([image.label for image in tested])[1].sum())
        usual = _CONTRADICTED_MARGIN + _TIMES_MENDED * test_contradicted / max(1, len(tested))

        affected = np.flatnonzero(served.before[is_overturned].any(0)).tolist()
        risk = significance / max(1, served.before.any(0).sum())
        summary = ProductionComparison(
            model=model.id,
            overall=counts(served.is_comparable, on_test.is_comparable, _MARGIN, significance),
            per_class={
                model.classes[at]: counts(served.of(at), on_test.of(at), _CLASS_MARGIN, risk)
                for at in affected
            },
            feedback=Overturned(
                count=len(images),
                overturned=contradicted,
                test_count=len(tested),
                test_overturned=test_contradicted,
                is_excessive=statistics.proportion_lower_bound(
                    contradicted, len(images), significance
                )
                > usual,
            ),
        )
        disagreements = [
            Disagreement(images[at], *pair.labels(at), is_feedback=pair is with_feedback)
            for pair, mask in ((served, is_overturned), (with_feedback, is_contradicted))
            for at in np.flatnonzero(mask).tolist()
        ]
        return Compared(summary, disagreements)

    return list(map(against, earlier, theirs))


class _Pair:
    """An earlier model's and the challenger's answers on the same images."""

    def __init__(
        self, earlier: Model, theirs: Probabilities, challenger: Model, ours: Probabilities
    ) -> None:
        self._earlier, self._challenger, task = earlier, challenger, earlier.task
        self._theirs, self._ours = theirs, ours
        self.before, self._after = task.decided(theirs), challenger.task.decided(ours)
        shared = set(earlier.classes) & set(challenger.classes)
        self.is_comparable = np.array(
            [
                task.is_comparable(_label(earlier, before), shared)
                and task.is_comparable(_label(challenger, after), shared)
                for before, after in zip(self.before, self._after, strict=True)
            ],
            bool,
        )
        """False where an answer is a class that the other model does not know."""
        columns = Coded(np.arange(len(earlier.classes)), earlier.classes).numbered(
            challenger.classes
        )
        after = np.where(columns >= 0, self._after[:, columns], self.before)
        was_clear = task.chance(theirs, self.before) > _ODDS * task.chance(theirs, after)
        self.is_overturned = self.is_comparable & was_clear

    def of(self, class_number: int) -> Mask:
        """Marks the comparable images to which the earlier model gives one of its classes."""
        return np.asarray(self.is_comparable & self.before[:, class_number])

    def contradict(self, labels: Sequence[str | None]) -> tuple["_Pair", Mask]:
        """Marks the images whose label both models clearly contradict. None is no label.

        It also returns the earlier model's answers paired with those labels.
        """
        challenger, as_answers = self._challenger, self._ours.copy()
        for row, label in enumerate(labels):
            if label is not None:
                as_answers[row] = np.isin(challenger.classes, challenger.task.names(label))
        theirs = _Pair(self._earlier, self._theirs, challenger, as_answers)
        ours = _Pair(challenger, self._ours, challenger, as_answers)
        return theirs, theirs.is_overturned & ours.is_overturned

    def labels(self, row: int) -> tuple[str, str]:
        """Returns both answers for one image, as people read them."""
        shown = self._earlier.task.shown
        before, after = self.before[row], self._after[row]
        return shown(_label(self._earlier, before)), shown(_label(self._challenger, after))


def _label(model: Model, answer: MultiHot) -> str:
    return model.task.label_of([model.classes[at] for at in np.flatnonzero(answer)])


def _served_images(root: str, log: Decisions, champion: Model) -> list[ServedImage]:
    """Returns the servers' random sample of recent images.

    While that is small, the images with new feedback and the captured ones fill it up. They are
    the likelier to change, so that errs on the side of asking a person.
    """
    found = {
        image.image: ServedImage(image.image, image.name, image.file_bytes)
        for image in recent.read(root)
    }
    if len(found) < _FEWEST_RECENT:
        for id, name, file in itertools.islice(
            _other_files(root, log, champion), recent.MOST_IMAGES - len(found)
        ):
            if id not in found and (data := decisions.read_copy(root, file, id)):
                found[id] = ServedImage(id, name, data)
    is_left_out = {id: decision.labels is None for id, decision in log.standing.items()}.get
    return [image for id, image in sorted(found.items()) if not is_left_out(id)]


def _other_files(root: str, log: Decisions, champion: Model) -> Iterator[tuple[str, str, str]]:
    """Yields the id, the name and the file of served images outside the random sample."""
    if sent := log.feedback():
        for id in sorted(sent.keys() - set(champion.seen()["id"].to_pylist())):
            yield id, log.standing[id].path, log.standing[id].file
    for id in sorted({id for id, _ in captures.own_files(root)}):
        if record := captures.find(root, id):
            yield id, record.name, record.file


def _probabilities(
    models: Sequence[Model], images: list[ServedImage]
) -> tuple[list[ServedImage], list[Probabilities]]:
    """Returns the images that all models can read, and each model's probabilities for those.

    Models with the same backbone share one pass through it.
    """
    classifiers = list(map(Classifier.from_model, models))
    heads = list(map(loading.for_model, models))

    def answered(image: ServedImage) -> list[Probabilities] | None:
        features: dict[str, Vectors | str] = {}
        rows = []
        for model, classifier, runtime in zip(models, classifiers, heads, strict=True):
            if not (key := model.card.features):
                output = classifier.one(runtime.answer, image.data)
            else:
                if key not in features:
                    features[key] = classifier.one(runtime.features, image.data)
                row = features[key]
                output = row if isinstance(row, str) else next(runtime.from_features(row[None]))
            if isinstance(output, str):
                return None
            rows.append(output.probabilities)
        return rows

    with progress.Bar("Production", len(images)) as bar:
        results = list(bar.track(machine.in_threads(answered, images, machine.cores())))
    readable = list(itertools.compress(images, results))
    return readable, [np.array([r[at] for r in results if r]) for at in range(len(models))]


def _on_test(model: Model, test_set: ImageSet, images: list[Example]) -> Probabilities:
    """Returns the model's probabilities for these test images, a row each."""
    ids = [image.id for image in images]
    outputs = assessment.outputs_on(model, loading.for_model(model), test_set, ids, "Compare")
    by_id = {image.id: output.probabilities for image, output in outputs}
    return np.array([by_id[id] for id in ids], np.float32).reshape(len(ids), len(model.classes))


def _labels(images: list[ServedImage], dataset: Dataset) -> dict[str, str]:
    """Returns by id the labels of the served images that are in the dataset."""
    in_dataset = dataset.images(*SPLITS).with_ids({image.id for image in images})
    return {image.id: image.label for image in in_dataset}


def _gives(model: Model, probabilities: Probabilities, labels: Sequence[str | None]) -> Mask:
    """Marks the images for which the model's answer is their label."""
    pairs = zip(model.task.decided(probabilities), labels, strict=True)
    return np.array([_label(model, answer) == label for answer, label in pairs], bool)


def objection(compared: Sequence[Compared], champion: str) -> str | None:
    """Says where the challenger overturns too many answers, or returns None if it does not."""
    for one in compared:
        summary = one.summary
        parts: Mapping[str, Overturned] = {
            "answers": summary.overall,
            **{f"answers of {name!r}": counts for name, counts in summary.per_class.items()},
        }
        for what, counts in parts.items():
            if not counts.is_excessive:
                continue
            whose = "the champion's"
            if summary.model != champion:
                whose = f"the earlier champion {summary.model}'s"
            before, after, times = _commonest(one.disagreements, is_feedback=False)
            return (
                f"It overturns {counts.overturned:,} of {whose} {counts.count:,} {what} on images "
                f"from production, against {counts.test_overturned:,} of {counts.test_count:,} on "
                f"the test images; {times:,} times {before!r} becomes {after!r}. The report shows "
                "those images."
            )
        if (counts := summary.feedback).is_excessive:
            before, after, times = _commonest(one.disagreements, is_feedback=True)
            return (
                f"Both models clearly contradict the new feedback on {counts.overturned:,} of "
                f"{counts.count:,} images from production, against {counts.test_overturned:,} of "
                f"the {counts.test_count:,} labels of the test images; {times:,} times the "
                f"feedback says {after!r} for {before!r}. The report shows those images."
            )
    return None


def _commonest(disagreements: list[Disagreement], is_feedback: bool) -> tuple[str, str, int]:
    """Returns the commonest change of label, and how often it is made."""
    changes = ((d.before, d.after) for d in disagreements if d.is_feedback == is_feedback)
    (((before, after), times),) = collections.Counter(changes).most_common(1)
    return before, after, times
