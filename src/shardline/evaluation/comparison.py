"""A challenger against one rival, on classes that both know and images that neither has seen."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shardline.imaging import near_duplicates
from shardline.records.evaluations import ClassComparison, ComparisonSummary, LeftOut
from shardline.registry.models import Model
from shardline.sources.example import Example
from shardline.tasks import statistics
from shardline.tasks.paired import NOTHING_COMPARED, Difference, Paired
from shardline.tasks.task import Answer, Answers, Task


@dataclass
class Comparison:
    """The tallies against one rival, overall and by class."""

    rival: str
    new_classes: list[str]
    removed_classes: list[str]
    left_out: LeftOut
    paired: Paired = NOTHING_COMPARED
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
        )


def with_p_values(tallies: Mapping[str, Difference]) -> list[tuple[str, Difference, float]]:
    """For a fall in each class's score, corrected for the number of classes."""
    names = sorted(tallies)
    p_values = statistics.holm([tallies[n].p_value_of_fall for n in names])
    return [(name, tallies[name], p) for name, p in zip(names, p_values, strict=True)]


def shared_classes(challenger: Model, rival: Model) -> list[str]:
    """Those that both models know. Models for different tasks share none."""
    if challenger.card.task != rival.card.task:
        return []
    return sorted(set(challenger.classes) & set(rival.classes))


def fair_images(
    challenger: Model, rival: Model, test: Mapping[str, Example], exclude_similar: bool
) -> tuple[dict[str, Example], Comparison]:
    """The images to compare on, and a comparison that so far only counts those left out."""
    shared = set(shared_classes(challenger, rival))
    seen: dict[str, int] = {}
    for table in (challenger.seen(), rival.seen()):
        seen.update(zip(table["id"].to_pylist(), table["phash"].to_pylist(), strict=True))
    known = [image for image in test.values() if challenger.task.is_comparable(image.label, shared)]
    unseen = [image for image in known if image.id not in seen]
    copies = (
        near_duplicates.find([e.phash for e in unseen], list(seen.values()))
        if exclude_similar
        else {}
    )
    left_out = LeftOut(
        other_classes=len(test) - len(known), seen=len(known) - len(unseen), similar=len(copies)
    )
    new, removed = (sorted(set(model.classes) - shared) for model in (challenger, rival))
    fair = {image.id: image for at, image in enumerate(unseen) if at not in copies}
    return fair, Comparison(rival.id, new, removed, left_out)


def judge(comparison: Comparison, task: Task, ours: Answers, subset: int, theirs: Answers) -> None:
    """`subset` picks the challenger's prediction that is restricted to this rival's classes."""
    comparison.paired = task.paired(ours, subset, theirs)
    for id, rival in theirs.by_id.items():
        comparison.answers[id] = rival.predicted
        if rival.correct and not ours.by_id[id].correct:
            comparison.regressions.append(ours.by_id[id])
