"""What a label is. `task.Task` lists everything that depends on that."""

from shardline.records.datasets import TaskName
from shardline.tasks.single_label import SingleLabel
from shardline.tasks.task import Task

SINGLE_LABEL: Task = SingleLabel()
_BY_NAME = {task.name: task for task in (SINGLE_LABEL,)}


def named(name: TaskName) -> Task:
    """The task that a manifest or a model card names."""
    return _BY_NAME[name]
