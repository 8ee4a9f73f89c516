"""The records of when a model does not trust its own answer."""

from typing import Literal

from shardline.records.base import Record

Reason = Literal["low confidence", "unlike the training images"]
UNSURE: Reason = "low confidence"
UNFAMILIAR: Reason = "unlike the training images"


class Coverage(Record):
    """The answers that were given with at least this confidence."""

    confidence: float
    answered: int
    right: int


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
