"""Single-label and multi-label classification. `task.Task` lists all that differs between them."""

from collections.abc import Sequence

from shardline.records.datasets import TaskName
from shardline.tasks.multi_label import MultiLabel
from shardline.tasks.single_label import SingleLabel
from shardline.tasks.task import Task

SINGLE_LABEL: Task = SingleLabel()
MULTI_LABEL: Task = MultiLabel()


def with_several_labels(is_multi_label: bool) -> Task:
    """Returns the task for images that may have several labels, or for those with exactly one."""
    return MULTI_LABEL if is_multi_label else SINGLE_LABEL


def named(name: TaskName, thresholds: Sequence[float] | None = None) -> Task:
    """Returns the task that a manifest or a model card names.

    `thresholds` are a multi-label model's decision thresholds, one for each class.
    """
    return MultiLabel(thresholds) if name == "multi_label" else SINGLE_LABEL
