"""A challenger against one rival, on classes that both know and images that neither has seen."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field

from shardline.imaging import near_duplicates
from shardline.records.evaluations import ClassComparison, ComparisonSummary, LeftOut
from shardline.registry.models import Model
from shardline.sources.example import Example
from shardline.tasks import statistics
from shardline.tasks.task import Answer, Task


@dataclass
class Tally:
    """Counts of paired answers. `gained` and `lost` are from the side of the challenger."""

    images: int = 0
    right: int = 0
    """By the rival."""
    gained: int = 0
    lost: int = 0

    def add(self, challenger: bool, rival: bool) -> None:
        """Counts one image, by whether each model got it right."""
        self.images += 1
        self.right += rival
        self.gained += challenger and not rival
        self.lost += rival and not challenger

    @property
    def rival(self) -> float:
        """The rival's accuracy."""
        return self.right / max(1, self.images)

    @property
    def challenger(self) -> float:
        """The challenger's accuracy."""
        return (self.right + self.gained - self.lost) / max(1, self.images)

    @property
    def difference(self) -> float:
        """Positive if the challenger is ahead."""
        return (self.gained - self.lost) / max(1, self.images)


@dataclass
class Comparison:
    """The tallies against one rival, overall and by class."""

    rival: str
    new_classes: list[str]
    removed_classes: list[str]
    left_out: LeftOut
    overall: Tally = field(default_factory=Tally)
    by_class: dict[str, Tally] = field(default_factory=lambda: collections.defaultdict(Tally))
    unrestricted: dict[str, Tally] = field(default_factory=lambda: collections.defaultdict(Tally))
    """By class, with the challenger free to answer with its new classes, as it is in production."""
    answers: dict[str, str] = field(default_factory=dict)
    """The rival's, by image id."""
    regressions: list[Answer] = field(default_factory=list)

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
            difference_interval=statistics.difference_interval(
                overall.gained, overall.lost, overall.images
            ),
            gained=overall.gained,
            lost=overall.lost,
            p_value=statistics.mcnemar(overall.gained, overall.lost),
            per_class={
                name: ClassComparison(
                    count=t.images, recall=t.rival, challenger_recall=t.challenger, p_value=p
                )
                for name, t, p in with_p_values(self.by_class)
            },
        )


def with_p_values(tallies: Mapping[str, Tally]) -> list[tuple[str, Tally, float]]:
    """For a fall in each class's recall, corrected for the number of classes."""
    names = sorted(tallies)
    p_values = statistics.holm(
        [statistics.worse(tallies[n].gained, tallies[n].lost) for n in names]
    )
    return [(name, tallies[name], p) for name, p in zip(names, p_values, strict=True)]


def shared_classes(challenger: Model, rival: Model) -> list[str]:
    """Those that both models know."""
    return sorted(set(challenger.classes) & set(rival.classes))


def fair_images(
    challenger: Model, rival: Model, test: Mapping[str, Example], exclude_similar: bool
) -> tuple[dict[str, Example], Comparison]:
    """The images to compare on, and a comparison that so far only counts those left out."""
    shared = set(shared_classes(challenger, rival))
    seen: dict[str, int] = {}
    for table in (challenger.seen(), rival.seen()):
        seen.update(zip(table["id"].to_pylist(), table["phash"].to_pylist(), strict=True))
    known = [image for image in test.values() if image.label in shared and len(shared) > 1]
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


def tally(
    comparison: Comparison,
    task: Task,
    ours: Mapping[str, Answer],
    theirs: Mapping[str, Answer],
    subset: int,
) -> None:
    """`subset` picks the challenger's prediction that is restricted to this rival's classes."""
    for id, rival in theirs.items():
        label, answer = rival.image.label, ours[id]
        right, rival_right = task.pair(answer, subset, rival)
        comparison.overall.add(right, rival_right)
        comparison.by_class[label].add(right, rival_right)
        comparison.unrestricted[label].add(answer.correct, rival_right)
        comparison.answers[id] = rival.predicted
        if rival.correct and not answer.correct:
            comparison.regressions.append(answer)
