"""Compares a challenger with the champion, on each set of images that allows a comparison.

The current test split alone is not enough, because the current data may be what went wrong.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.evaluation import assessment, escapes
from shardline.evaluation.assessment import Assessment, ImageSet, Slice, Slicing
from shardline.imaging import likeness
from shardline.records.datasets import SPLITS
from shardline.records.evaluations import ComparisonSummary, Evidence, LeftOut, PartComparison
from shardline.records.thresholds import Inspection
from shardline.registry.models import Model
from shardline.table import images as distinct
from shardline.table.examples import Example, Examples
from shardline.tasks import statistics
from shardline.tasks.answers import Answer, Answers
from shardline.tasks.paired import NOTHING_COMPARED, Difference, Paired

Name = TypeVar("Name", str, Slice)

_SEEN_PER_CLASS = 30

ById = dict[str, Answer]

TOLERATED_ANSWERS = 2
"""The number of answers that may always get worse. A few borderline ones do in most runs."""


@dataclass
class Comparison:
    """A paired comparison of two models on one set of images: overall, by class and by slice."""

    champion: str
    evidence: Evidence
    new_classes: list[str]
    removed_classes: list[str]
    left_out: LeftOut
    paired: Paired = NOTHING_COMPARED
    by_slice: dict[Slice, Difference] = field(default_factory=dict)
    answers: dict[str, str] = field(default_factory=dict)
    """The champion's predicted labels, by image id."""
    regressions: list[Answer] = field(default_factory=list)
    is_inspection: bool = False
    """Whether it only counts if an image passes or is held up, whatever its kind of defect."""

    @property
    def overall(self) -> Difference:
        """The difference between the two models over all classes."""
        return self.paired.overall

    def summary(self) -> ComparisonSummary:
        """Returns the comparison as a record, with confidence intervals and p-values."""
        overall = self.overall
        slices: dict[str, dict[str, PartComparison]] = {}
        for (column, value), compared in _with_p_values(self.by_slice).items():
            slices.setdefault(column, {})[value] = compared
        return ComparisonSummary(
            model=self.champion,
            evidence=self.evidence,
            is_inspection=self.is_inspection or None,
            count=overall.images,
            left_out=self.left_out,
            new_classes=self.new_classes,
            removed_classes=self.removed_classes,
            score=overall.champion,
            challenger_score=overall.challenger,
            difference=overall.difference,
            difference_interval=overall.interval,
            gained=overall.gained,
            lost=overall.lost,
            p_value=overall.p_value,
            per_class=_with_p_values(self.paired.by_class),
            slices=slices,
        )


def _with_p_values(tallies: Mapping[Name, Difference]) -> dict[Name, PartComparison]:
    """Returns each class's or slice's scores, with a Holm-corrected p-value for a drop."""
    ordered = sorted(tallies.items())
    p_values = statistics.holm([tally.p_value_of_drop for _, tally in ordered])
    return {
        name: PartComparison(
            count=tally.images, score=tally.champion, challenger_score=tally.challenger, p_value=p
        )
        for (name, tally), p in zip(ordered, p_values, strict=True)
    }


def between(
    champion: Model, theirs: Answers, ours: Answers, evidence: Evidence, sliced: Slicing
) -> Comparison:
    """Compares the challenger's answers (`ours`) with the champion's (`theirs`).

    Only the images in `theirs` are compared. `ours` must include all of them.
    """
    new, removed = (
        set(ours.classes) - set(champion.classes),
        set(champion.classes) - set(ours.classes),
    )
    compared = Comparison(champion.id, evidence, sorted(new), sorted(removed), LeftOut())
    if theirs.by_id:
        compared.paired = champion.task.paired(ours, theirs)
        for name, part in assessment.slice_answers(sliced, theirs):
            compared.by_slice[name] = champion.task.paired(ours, part).overall
    for id, answer in theirs.by_id.items():
        compared.answers[id] = answer.predicted
        if answer.correct and not ours.by_id[id].correct:
            compared.regressions.append(ours.by_id[id])
    return compared


def unseen(
    images: list[Example], models: list[Model], originals: Mapping[str, str] | None
) -> tuple[dict[str, Example], LeftOut]:
    """Returns by id the images that no model was trained or validated on, and counts the rest.

    If `originals` is given, near-duplicates of seen images count as seen too. It maps the id of
    each known crop or mirror image to the id of its original.
    """
    seen: dict[str, tuple[int, str]] = {}
    for model in models:
        ids, hashes, pictures = (model.seen()[n].to_pylist() for n in ("id", "phash", "copy_group"))
        seen |= {id: (h, p or id) for id, h, p in zip(ids, hashes, pictures, strict=True)}
    new, copies = [image for image in images if image.id not in seen], set()
    if originals is not None and seen:
        hashes, pictures = zip(*seen.values(), strict=True)
        copies = set(likeness.find_copies([image.phash for image in new], hashes, pictures))
        copies |= {at for at, image in enumerate(new) if originals.get(image.id) in seen}
    fair = {image.id: image for at, image in enumerate(new) if at not in copies}
    return fair, LeftOut(seen=len(images) - len(new), similar=len(copies))


@dataclass(frozen=True)
class Comparator:
    """Runs all comparisons between a challenger (`ours`) and a champion for the same task."""

    ours: Assessment
    champion: Model
    accepted: Dataset | None
    """The dataset that the champion was accepted on, or None if it is no longer available."""
    originals: Mapping[str, str] | None
    """The known near-duplicates, in the form that `unseen` takes."""
    rules: tuple[Inspection, Inspection] | None = None
    """The challenger's and the champion's, to compare only whether images pass or are held up."""

    def comparisons(self) -> list[Comparison]:
        """Returns a comparison for each set of images. The first is on the current test split."""
        ours, theirs = (model.card.review.inspection for model in (self.ours.model, self.champion))
        inspected = []
        if ours and theirs and ours.normal == theirs.normal:
            binary = dataclasses.replace(self, rules=(ours, theirs))
            inspected = [binary._on_test(), *filter(None, [binary._on_accepted()])]
            has_same_head = self.ours.model.card.key == self.champion.card.key
            if has_same_head or not (ours.knows_defects and theirs.knows_defects):
                return inspected
        fair = [self._on_test(), *filter(None, [self._on_accepted(), self._on_held_out()])]
        lacking = not_compared(self._shared, fair)
        return [*fair, *inspected, *([self._on_seen(lacking)] if lacking else [])]

    @cached_property
    def _shared(self) -> set[str]:
        return set(self.ours.model.classes) & set(self.champion.classes)

    @cached_property
    def _current_images(self) -> Examples:
        return self.ours.test_set.dataset.images(*SPLITS)

    def _of_shared_classes(self, images: Iterable[Example]) -> list[Example]:
        task = self.champion.task
        return [
            image for image in images if self.rules or task.is_comparable(image.label, self._shared)
        ]

    def _comparable_images(self, images: Examples) -> tuple[dict[str, Example], LeftOut]:
        known = self._of_shared_classes(images)
        fair, left_out = unseen(known, [self.ours.model, self.champion], self.originals)
        return fair, left_out.replace(other_classes=len(images) - len(known))

    @cached_property
    def _champion_on_test(self) -> tuple[ById, LeftOut]:
        """The champion's answers on the current test images, and counts of those left out."""
        fair, left_out = self._comparable_images(self.ours.test_set.table)
        return assessment.answers_on(self.champion, self.ours.test_set, fair, "Champion"), left_out

    def _compare(
        self, evidence: Evidence, theirs: ById, ours: ById, images: Examples
    ) -> Comparison:
        if self.rules:
            return self._compare_inspection(evidence, theirs, ours, *self.rules)
        return between(
            self.champion,
            Answers(theirs, self.champion.classes),
            Answers({**self.ours.answers.by_id, **ours}, self.ours.model.classes),
            evidence,
            assessment.sliced_by(images.with_ids(theirs), self.ours.slice_columns),
        )

    def _compare_inspection(
        self, evidence: Evidence, theirs: ById, ours: ById, new: Inspection, old: Inspection
    ) -> Comparison:
        """Compares which images the models pass.

        If the user has changed `review.false_rejects`, more escapes or more false rejects are
        intended. The champion is then judged as if it held up as many images as the challenger.
        """
        answers = {**self.ours.answers.by_id, **ours}
        mine, threshold = escapes.passed_or_held(answers, new.normal, new.threshold), old.threshold
        if new.false_rejects != old.false_rejects:
            passed = sum(mine.by_id[id].predicted == new.normal for id in theirs)
            threshold = sorted([0, *(a.anomaly_score or 0 for a in theirs.values())])[passed]
        held = escapes.passed_or_held(theirs, new.normal, threshold)
        compared = between(self.champion, held, mine, evidence, {})
        return dataclasses.replace(compared, new_classes=[], removed_classes=[], is_inspection=True)

    def _on_test(self) -> Comparison:
        theirs, left_out = self._champion_on_test
        compared = self._compare("test", theirs, {}, self.ours.test_set.table)
        compared.left_out = left_out
        return compared

    def _on_accepted(self) -> Comparison | None:
        """Compares on the test images that the champion was accepted on, even if since removed.

        An image that has been relabelled since is left out, because its true label is in dispute.
        """
        if self.accepted is None:
            return None
        test_set = ImageSet(self.accepted, self.ours.test_set.settings)
        disputed = distinct.differs_elsewhere(test_set.table, self._current_images, "label")
        fair, left_out = self._comparable_images(test_set.table.take(~disputed))
        theirs = {id: answer for id, answer in self._champion_on_test[0].items() if id in fair}
        ours: ById = {}
        gone = fair.keys() - theirs.keys()
        # Their files may be gone too, so a model for other pixels cannot be scored on them.
        if gone and self.ours.model.preprocessing == self.champion.preprocessing == (
            self.accepted.preprocessing
        ):
            shards.require_whole(self.accepted.root, self.accepted.shards("test"))
            theirs |= assessment.answers_on(self.champion, test_set, gone, "Champion")
            ours = assessment.answers_on(self.ours.model, test_set, gone)
        compared = self._compare("accepted", theirs, ours, test_set.table)
        compared.left_out = left_out
        return compared

    def _on_held_out(self) -> Comparison | None:
        """Compares on the test images plus the images that training held out from both models."""
        ours, images = self.ours.held_out, self._current_images.with_ids(self.ours.held_out)
        # Skip images whose group has changed. A model that knew less of the grouping may have been
        # trained on related images, which inflates its held-out score.
        if self.accepted:
            images = images.take(
                ~distinct.differs_elsewhere(images, self.accepted.images(*SPLITS), "group")
            )
        theirs = assessment.held_out_answers(self.champion, self._of_shared_classes(images))
        if not theirs:
            return None
        return self._compare(
            "held_out", self._champion_on_test[0] | theirs, ours, self._current_images
        )

    def _on_seen(self, classes: list[str]) -> Comparison:
        """Compares on a few images of each of these classes, which the models may have seen.

        Such images cannot show that a model is good, but they can show that it is bad.
        """
        labels, task = self._current_images.coded("label"), self.champion.task
        chosen = np.zeros(len(self._current_images), bool)
        for name in classes:
            has_it = labels.where(*(label for label in labels.values if name in task.names(label)))
            chosen[np.flatnonzero(has_it)[:_SEEN_PER_CLASS]] = True
        current = self.ours.test_set
        test_set = ImageSet(current.dataset, current.settings, self._current_images.take(chosen))
        theirs = assessment.answers_on(self.champion, test_set, test_set.examples, "Champion")
        ours = assessment.answers_on(self.ours.model, test_set, test_set.examples)
        return self._compare("seen", theirs, ours, test_set.table)


def not_compared(classes: Iterable[str], comparisons: list[Comparison]) -> list[str]:
    """Returns the classes with too few images unseen by both models to reveal a regression."""
    compared = {
        name
        for some in comparisons
        for name, tally in some.paired.by_class.items()
        if some.evidence != "seen" and not some.is_inspection and tally.images > TOLERATED_ANSWERS
    }
    return sorted(set(classes) - compared)
