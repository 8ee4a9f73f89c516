"""A challenger against the champion, on one set of images."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from shardline.evaluation import slicing
from shardline.evaluation.slicing import Slice, Slicing
from shardline.records.evaluations import ComparisonSummary, Evidence, LeftOut, PartComparison
from shardline.registry.models import Model
from shardline.tasks import statistics
from shardline.tasks.paired import NOTHING_COMPARED, Difference, Paired
from shardline.tasks.task import Answer, Answers

Name = TypeVar("Name", str, Slice)


@dataclass
class Comparison:
    """The tallies overall, by class and by slice."""

    rival: str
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
            model=self.rival,
            evidence=self.evidence,
            count=overall.images,
            left_out=self.left_out,
            new_classes=self.new_classes,
            removed_classes=self.removed_classes,
            score=overall.rival,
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
    p_values = statistics.holm([tally.p_value_of_fall for _, tally in ordered])
    return {
        name: PartComparison(
            count=tally.images, score=tally.rival, challenger_score=tally.challenger, p_value=p
        )
        for (name, tally), p in zip(ordered, p_values, strict=True)
    }


def between(
    rival: Model, theirs: Answers, ours: Answers, evidence: Evidence, sliced: Slicing
) -> Comparison:
    """On the images that the rival has answered."""
    new, removed = set(ours.classes) - set(rival.classes), set(rival.classes) - set(ours.classes)
    compared = Comparison(rival.id, evidence, sorted(new), sorted(removed), LeftOut())
    if theirs.by_id:
        compared.paired = rival.task.paired(ours, theirs)
        for name, part in slicing.parts(sliced, theirs):
            compared.by_slice[name] = rival.task.paired(ours, part).overall
    for id, answer in theirs.by_id.items():
        compared.answers[id] = answer.predicted
        if answer.correct and not ours.by_id[id].correct:
            compared.regressions.append(ours.by_id[id])
    return compared
