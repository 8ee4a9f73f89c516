"""Decides whether a challenger may replace the champion."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardline.evaluation.holdout import Holdout
from shardline.evaluation.scores import Answer, score
from shardline.evaluation.served import Served
from shardline.registry.models import Model


@dataclass(frozen=True)
class Verdict:
    promote: bool
    reason: str


def shared_classes(challenger: Model, champion: Model) -> list[str]:
    return sorted(set(challenger.classes) & set(champion.classes))


def decide(
    challenger: Model, answers: Mapping[str, Answer], champion: Model | None, holdout: Holdout
) -> Verdict:
    if champion is None:
        return Verdict(True, "It is the first model.")
    if champion.id == challenger.id:
        return Verdict(False, "It is the champion already.")
    served = Served(champion)
    shared = shared_classes(challenger, champion)
    seen = {image.id for model in (challenger, champion) for image in model.seen()}
    fair = {id: e for id, e in holdout.entries.items() if id not in seen and e.label in shared}
    if not fair or len(shared) < 2:
        return Verdict(False, "There is nothing fair to compare it with the champion on.")
    theirs = score(served, holdout, fair, [shared], "Evaluate champion")
    new, old = (
        sum(side[id].among[0] == image.label for id, image in fair.items()) / len(fair)
        for side in (answers, theirs)
    )
    return Verdict(
        new >= old, f"It scores {new:.1%} and the champion {old:.1%} on {len(fair):,} images."
    )
