"""What a label is. `task.Task` lists everything that depends on that."""

from collections.abc import Sequence

from shardline.records.datasets import TaskName
from shardline.tasks.task import MultiLabel, SingleLabel, Task

SINGLE_LABEL: Task = SingleLabel()


def named(name: TaskName, thresholds: Sequence[float] | None = None) -> Task:
    """The task that a manifest or a model card names. A card may also have `thresholds`."""
    return MultiLabel(thresholds) if name == "multi_label" else SINGLE_LABEL
