"""The records of which answers a model marks for review, and of how that fared."""

from typing import Annotated, Literal

from shardline.records.base import ONLY_IF_SET, Record, stored_as

Reason = Literal[
    "low confidence", "unlike the training images", "may be a class that must not be missed"
]
UNSURE: Reason = "low confidence"
UNFAMILIAR: Reason = "unlike the training images"
MAY_MISS: Reason = "may be a class that must not be missed"
NO_ANSWER = "unreadable"
"""The reason for review of an image that got an `error` in place of an answer."""


class Coverage(Record):
    """The answers that were given with at least this confidence."""

    confidence: float
    answered: int
    right: int


class RecallTarget(Record):
    """Classes that must not be missed. An answer that lacks them is marked if they are likely."""

    classes: list[str]
    recall: float
    """The target."""
    least_probability: float
    """Of the classes together."""
    held_out: int
    """Their images that the threshold was fitted on."""
    held_out_needed: int
    """Fewer could not show that the target is met."""


class RecallTargetScore(RecallTarget):
    """What it made of some labelled images."""

    images: int
    """Of its classes."""
    found: int
    """Given one of them, or marked."""
    others: int
    false_alarms: int
    p_value: float
    """The chance of finding so few, if the target is met."""


class Balanced(Record):
    """The held-out answers again, weighted so that the commonest label counts for only half.

    Where most images have one label, always giving that label would meet a plain precision target.
    """

    commonest: str
    held_out: list[Coverage]
    worth_each: float


class Escapes(Record):
    """How many images of other labels got the commonest one, and were not marked for review."""

    commonest: str
    others: int
    passed: int


class Review(Record):
    """Which answers a model marks as `needs_review`."""

    precision: float
    """The target."""
    least_confidence: float | None
    """None if the target is out of reach, so that every answer is marked."""
    most_distance: float | None
    """From the training images. None if there were too few to tell."""
    held_out: list[Coverage]
    """From the surest answers to all of them. Another target needs nothing else."""
    worth_each: float = 1.0
    """How much of an independent image each of those is worth, given their groups."""
    balanced: Annotated[Balanced | None, ONLY_IF_SET] = None
    """Only where over half of the images have one label. The threshold must hold on this too."""
    recall_targets: Annotated[list[RecallTarget] | None, ONLY_IF_SET, stored_as("watches")] = None


class ReviewScore(Record):
    """What `Review` made of some labelled images."""

    target: float
    least_confidence: float | None
    held_out: int
    """The images that the threshold was fitted on. With none, no answer is marked as unsure."""
    held_out_needed: int = 0
    """Fewer could not show that the target is met."""
    answered: int
    """Not marked."""
    precision: float | None
    """The share of those that was right."""
    marked: dict[Reason, int]
    escapes: Annotated[Escapes | None, ONLY_IF_SET] = None
    recall_targets: Annotated[list[RecallTargetScore] | None, ONLY_IF_SET, stored_as("watches")] = (
        None
    )
