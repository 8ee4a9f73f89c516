"""The test images, by the values of the user's own columns."""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardline.records.evaluations import Score
from shardline.sources.examples import Examples
from shardline.tasks.task import Answer, Answers, Task

Slicing = Mapping[str, Mapping[str, str]]
"""For each column, the value of each image by id."""


class Slice(NamedTuple):
    """The images in which a column has a value."""

    column: str
    value: str

    def __str__(self) -> str:
        return f"{self.column}={self.value!r}"


def of(images: Examples, columns: Mapping[str, str]) -> Slicing:
    """By those of the columns, as `datasets.slices` chooses them, that these images have."""
    ids = images.values("id")
    return {
        title: dict(zip(ids, images.values(name), strict=True))
        for title, name in columns.items()
        if name in images.columns
    }


def parts(slicing: Slicing, answers: Answers) -> Iterator[tuple[Slice, Answers]]:
    """Each slice that has any of these answers."""
    for column, value_of in slicing.items():
        by_value: dict[str, dict[str, Answer]] = collections.defaultdict(dict)
        for id, answer in answers.by_id.items():
            by_value[value_of[id]][id] = answer
        for value in sorted(by_value):
            yield Slice(column, value), Answers(by_value[value], answers.classes)


def scores(slicing: Slicing, task: Task, answers: Answers) -> dict[str, dict[str, Score]]:
    """By column, and then by value."""
    found: dict[str, dict[str, Score]] = {column: {} for column in slicing}
    for (column, value), part in parts(slicing, answers):
        found[column][value] = task.score(part)
    return found
