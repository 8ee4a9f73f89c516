"""The records of a comparison between new images and those that a model learnt from."""

from typing import Literal

from shardline.records.base import Record, RootPath

FALSE_ALARMS = 0.01


class DriftTest(Record):
    """One way in which the images could differ."""

    name: Literal["strangers", "features", "classes"]
    finding: str
    p_value: float
    alarm: bool


class ClassShare(Record):
    """How often a class is predicted."""

    before: float
    now: float


class DriftResult(Record):
    """`drifted` if any test raised an alarm."""

    drifted: bool
    reason: str
    false_alarm_rate: float
    model: str
    found: int
    count: int
    """The images that were compared: a random draw, if many were found."""
    unreadable: int
    tests: list[DriftTest]
    classes: dict[str, ClassShare]
    strangest: list[str]
    report: RootPath
