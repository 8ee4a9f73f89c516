"""A challenger against the champion, on each set of images that they can be compared on.

Tonight's test split alone would not do, since tonight's data may be what went wrong.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.evaluation import assessment
from shardline.evaluation.assessment import Assessment, ImageSet, Slice, Slicing
from shardline.imaging import likeness
from shardline.records.datasets import SPLITS
from shardline.records.evaluations import ComparisonSummary, Evidence, LeftOut, PartComparison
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
"""So many answers may always change for the worse. A few borderline images do on most nights."""


@dataclass
class Comparison:
    """The tallies overall, by class and by slice."""

    champion: str
    evidence: Evidence
    new_classes: list[str]
    removed_classes: list[str]
    left_out: LeftOut
    paired: Paired = NOTHING_COMPARED
    by_slice: dict[Slice, Difference] = field(default_factory=dict)
    answers: dict[str, str] = field(default_factory=dict)
    """The rival's, by image id."""
    regressions: list[Answer] = field(default_factory=list)

    @property
    def overall(self) -> Difference:
        """Over all classes."""
        return self.paired.overall

    def summary(self) -> ComparisonSummary:
        """With its intervals and tests."""
        overall = self.overall
        slices: dict[str, dict[str, PartComparison]] = {}
        for (column, value), compared in _with_p_values(self.by_slice).items():
            slices.setdefault(column, {})[value] = compared
        return ComparisonSummary(
            model=self.champion,
            evidence=self.evidence,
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
    """They are corrected for the number of classes or slices."""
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
    """On the images that the rival has answered."""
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
    """Those that none of the models was trained or validated on.

    Given `originals`, the id behind each known crop or mirror image, copies count as seen.
    """
    seen: dict[str, tuple[int, str]] = {}
    for model in models:
        ids, hashes, pictures = (model.seen()[n].to_pylist() for n in ("id", "phash", "copy_group"))
        seen |= {id: (h, p or id) for id, h, p in zip(ids, hashes, pictures, strict=True)}
    new, copies = [image for image in images if image.id not in seen], set()
    if originals is not None:
        hashes, pictures = zip(*seen.values(), strict=True)
        copies = set(likeness.find_copies([image.phash for image in new], hashes, pictures))
        copies |= {at for at, image in enumerate(new) if originals.get(image.id) in seen}
    fair = {image.id: image for at, image in enumerate(new) if at not in copies}
    return fair, LeftOut(seen=len(images) - len(new), similar=len(copies))


@dataclass(frozen=True)
class Comparator:
    """Both models are for the same task."""

    ours: Assessment
    champion: Model
    accepted: Dataset | None
    """What the champion was accepted on, unless that is lost."""
    originals: Mapping[str, str] | None
    """As for `unseen`."""

    def comparisons(self) -> list[Comparison]:
        """The first is on tonight's test images."""
        fair = [self._on_test(), *filter(None, [self._on_accepted(), self._on_held_out()])]
        lacking = not_compared(self._shared, fair)
        return [*fair, self._on_seen(lacking)] if lacking else fair

    @cached_property
    def _shared(self) -> set[str]:
        return set(self.ours.model.classes) & set(self.champion.classes)

    @cached_property
    def _current_images(self) -> Examples:
        return self.ours.test_set.dataset.images(*SPLITS)

    def _of_shared_classes(self, images: Iterable[Example]) -> list[Example]:
        task = self.champion.task
        return [image for image in images if task.is_comparable(image.label, self._shared)]

    def _fair(self, images: Examples) -> tuple[dict[str, Example], LeftOut]:
        known = self._of_shared_classes(images)
        fair, left_out = unseen(known, [self.ours.model, self.champion], self.originals)
        return fair, left_out.replace(other_classes=len(images) - len(known))

    @cached_property
    def _tested(self) -> tuple[ById, LeftOut]:
        """The champion's answers on tonight's test images."""
        fair, left_out = self._fair(self.ours.test_set.table)
        return assessment.answers_on(self.champion, self.ours.test_set, fair, "Champion"), left_out

    def _compared(
        self, evidence: Evidence, theirs: ById, ours: ById, images: Examples
    ) -> Comparison:
        return between(
            self.champion,
            Answers(theirs, self.champion.classes),
            Answers({**self.ours.answers.by_id, **ours}, self.ours.model.classes),
            evidence,
            assessment.sliced_by(images.with_ids(theirs), self.ours.slice_columns),
        )

    def _on_test(self) -> Comparison:
        theirs, left_out = self._tested
        compared = self._compared("test", theirs, {}, self.ours.test_set.table)
        compared.left_out = left_out
        return compared

    def _on_accepted(self) -> Comparison | None:
        """On the test images that the champion was accepted on, also those that are gone.

        One that was relabelled since is in dispute, and speaks for neither model.
        """
        if self.accepted is None:
            return None
        test_set = ImageSet(self.accepted, self.ours.test_set.settings)
        disputed = distinct.with_other(test_set.table, self._current_images, "label")
        fair, left_out = self._fair(test_set.table.take(~disputed))
        theirs = {id: answer for id, answer in self._tested[0].items() if id in fair}
        ours: ById = {}
        gone = fair.keys() - theirs.keys()
        # Their files may be gone too, so a model for other pixels cannot be scored on them.
        if gone and self.ours.model.preprocessing == self.champion.preprocessing == (
            self.accepted.preprocessing
        ):
            shards.require_whole(self.accepted.root, self.accepted.shards("test"))
            theirs |= assessment.answers_on(self.champion, test_set, gone, "Champion")
            ours = assessment.answers_on(self.ours.model, test_set, gone)
        compared = self._compared("accepted", theirs, ours, test_set.table)
        compared.left_out = left_out
        return compared

    def _on_held_out(self) -> Comparison | None:
        """On the test images, and on those that training held out from both models."""
        ours, images = self.ours.held_out, self._current_images.with_ids(self.ours.held_out)
        if self.accepted:  # A model that knew less of their groups had an easier time.
            images = images.take(
                ~distinct.with_other(images, self.accepted.images(*SPLITS), "group")
            )
        theirs = assessment.held_out_answers(self.champion, self._of_shared_classes(images))
        if not theirs:
            return None
        return self._compared("held_out", self._tested[0] | theirs, ours, self._current_images)

    def _on_seen(self, classes: list[str]) -> Comparison:
        """Images that a model has seen cannot show that it is good, but can that it is not."""
        labels, task = self._current_images.coded("label"), self.champion.task
        chosen = np.zeros(len(self._current_images), bool)
        for name in classes:
            has_it = labels.where(*(label for label in labels.values if name in task.names(label)))
            chosen[np.flatnonzero(has_it)[:_SEEN_PER_CLASS]] = True
        current = self.ours.test_set
        test_set = ImageSet(current.dataset, current.settings, self._current_images.take(chosen))
        theirs = assessment.answers_on(self.champion, test_set, test_set.examples, "Champion")
        ours = assessment.answers_on(self.ours.model, test_set, test_set.examples)
        return self._compared("seen", theirs, ours, test_set.table)


def not_compared(classes: Iterable[str], comparisons: list[Comparison]) -> list[str]:
    """Those with so few images that are new to both models that no fall could have shown."""
    compared = {
        name
        for some in comparisons
        for name, tally in some.paired.by_class.items()
        if some.evidence != "seen" and tally.images > TOLERATED_ANSWERS
    }
    return sorted(set(classes) - compared)
