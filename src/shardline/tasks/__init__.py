"""What a label is. `task.Task` lists everything that depends on that."""

from collections.abc import Sequence

from shardline.records.datasets import TaskName
from shardline.tasks.multi_label import MultiLabel
from shardline.tasks.single_label import SingleLabel
from shardline.tasks.task import Task

SINGLE_LABEL: Task = SingleLabel()


def named(name: TaskName, thresholds: Sequence[float] | None = None) -> Task:
    """The task that a manifest or a model card names. A card may also have `thresholds`."""
    return MultiLabel(thresholds) if name == "multi_label" else SINGLE_LABEL
