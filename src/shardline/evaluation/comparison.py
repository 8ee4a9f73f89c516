"""A challenger against one rival, on classes that both know and images that neither has seen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from shardline.evaluation import slicing
from shardline.evaluation.assessment import Assessment
from shardline.evaluation.scores import score
from shardline.evaluation.slicing import Slice
from shardline.imaging import near_duplicates
from shardline.records.evaluations import (
    ClassComparison,
    ComparisonSummary,
    LeftOut,
    SliceComparison,
)
from shardline.registry.models import Model
from shardline.sources.example import Example
from shardline.tasks import statistics
from shardline.tasks.paired import NOTHING_COMPARED, Difference, Paired
from shardline.tasks.task import Answer, Answers

Name = TypeVar("Name", str, Slice)


@dataclass
class Comparison:
    """The tallies against one rival, overall and by class."""

    rival: str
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
        slices: dict[str, dict[str, SliceComparison]] = {}
        for (column, value), t, p in with_p_values(self.by_slice):
            slices.setdefault(column, {})[value] = SliceComparison(
                count=t.images, score=t.rival, challenger_score=t.challenger, p_value=p
            )
        return ComparisonSummary(
            model=self.rival,
            count=overall.images,
            left_out=self.left_out,
            new_classes=self.new_classes,
            removed_classes=self.removed_classes,
            accuracy=overall.rival,
            challenger_accuracy=overall.challenger,
            difference=overall.difference,
            difference_interval=overall.interval,
            gained=overall.gained,
            lost=overall.lost,
            p_value=overall.p_value,
            per_class={
                name: ClassComparison(
                    count=t.images, recall=t.rival, challenger_recall=t.challenger, p_value=p
                )
                for name, t, p in with_p_values(self.paired.by_class)
            },
            slices=slices,
        )


def with_p_values(tallies: Mapping[Name, Difference]) -> list[tuple[Name, Difference, float]]:
    """For a fall in the score of each class or slice, corrected for their number."""
    names = sorted(tallies)
    p_values = statistics.holm([tallies[n].p_value_of_fall for n in names])
    return [(name, tallies[name], p) for name, p in zip(names, p_values, strict=True)]


def shared_classes(challenger: Model, rival: Model) -> list[str]:
    """Those that both models know. Models for different tasks share none."""
    if challenger.card.task != rival.card.task:
        return []
    return sorted(set(challenger.classes) & set(rival.classes))


def unseen(
    images: list[Example], models: list[Model], originals: Mapping[str, str] | None
) -> tuple[dict[str, Example], LeftOut]:
    """Those that none of the models was trained or validated on.

    Given `originals`, the id behind each known crop or mirror image, copies count as seen.
    """
    seen: dict[str, int] = {}
    for table in (model.seen() for model in models):
        seen.update(zip(table["id"].to_pylist(), table["phash"].to_pylist(), strict=True))
    new, copies = [image for image in images if image.id not in seen], set()
    if originals is not None:
        copies = set(near_duplicates.find([image.phash for image in new], list(seen.values())))
        copies |= {at for at, image in enumerate(new) if originals.get(image.id) in seen}
    fair = {image.id: image for at, image in enumerate(new) if at not in copies}
    return fair, LeftOut(seen=len(images) - len(new), similar=len(copies))


def against(
    rival: Model, ours: Assessment, subset: int, originals: Mapping[str, str] | None
) -> Comparison:
    """`subset` picks the challenger's prediction that is restricted to this rival's classes."""
    challenger, test = ours.model, ours.holdout.examples
    task, shared = challenger.task, set(shared_classes(challenger, rival))
    known = [image for image in test.values() if task.is_comparable(image.label, shared)]
    fair, left_out = unseen(known, [challenger, rival], originals)
    new, removed = (sorted(set(model.classes) - shared) for model in (challenger, rival))
    left_out = left_out.replace(other_classes=len(test) - len(known))
    if not fair:
        return Comparison(rival.id, new, removed, left_out)

    title = "Earlier best" if subset else "Champion"
    answers = score(rival, ours.holdout, fair, [sorted(shared)], title)
    theirs, mine = Answers(answers, rival.classes), ours.answers
    parts = slicing.parts(ours.slicing, theirs)
    return Comparison(
        rival.id,
        new,
        removed,
        left_out,
        task.paired(mine, subset, theirs),
        {name: task.paired(mine, subset, part).overall for name, part in parts},
        {id: answer.predicted for id, answer in answers.items()},
        [mine.by_id[id] for id, a in answers.items() if a.correct and not mine.by_id[id].correct],
    )
