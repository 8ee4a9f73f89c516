"""Finds the class that means "nothing is wrong", which makes a classifier an inspection model."""

import contextlib
from collections.abc import Collection, Sequence

from shardline.base.errors import DamagedError, InputError, first_few
from shardline.datasets.dataset import Dataset
from shardline.records import logs
from shardline.records.models import NormalClass
from shardline.registry import models
from shardline.settings import Review
from shardline.table import filenames
from shardline.tasks import inspection
from shardline.tasks.task import Task


def find(
    settings: Review, task: Task, classes: Collection[str], trained: Collection[str], root: str
) -> NormalClass | None:
    """Returns the normal class, if there is one. `trained` are the classes outside the test split.

    It is the class that `review.normal` names, or else the only class that there is to learn, the
    normal class of the root's newest model, or a class with a name such as `good`.
    """
    if task.is_multi_label:
        return None
    name: str | None = filenames.class_name(settings.normal)
    if name == settings.NO_CLASS and name not in classes:
        if len(trained) == 1:
            raise InputError(
                f"All training images are {first_few(trained)}, and a classifier needs two "
                "classes. If they are good parts, leave out review.normal=none."
            )
        return None
    if name and name not in trained:
        raise InputError(
            f"review.normal names {name!r}, which is no class of the training images. Their "
            f"classes are {first_few(sorted(trained), 12)}."
        )
    if len(trained) == 1:
        (name,) = trained
    name = name or _of_newest_model(root, trained) or inspection.plainly_normal(trained)
    if name == inspection.ANOMALY:
        raise InputError(
            f"{name!r} cannot be the normal class, as it is the answer for a defect. If those "
            f"images are good parts, set 'data.rename_labels={{{name}: good}}'."
        )
    return NormalClass(name=name, is_alone=len(trained) == 1) if name else None


def of_dataset(settings: Review, dataset: Dataset) -> NormalClass | None:
    """Returns the normal class for a model that is trained on this dataset."""
    counts = dataset.manifest.class_counts
    rows = zip(dataset.classes, counts["train"], counts["validation"], strict=True)
    trained = [name for name, train, validation in rows if train + validation]
    return find(settings, dataset.task, dataset.classes, trained, dataset.root)


def _of_newest_model(root: str, trained: Collection[str]) -> str | None:
    with contextlib.suppress(DamagedError):
        if entry := logs.models(root).last():
            normal = models.read(root, entry.model).card.recipe.normal_class
            return normal.name if normal and normal.name in trained else None
    return None


def model_classes(classes: Sequence[str], normal: NormalClass | None) -> list[str]:
    """Returns the classes that a model answers with, given those of its dataset."""
    is_alone = normal and normal.is_alone
    return sorted([inspection.ANOMALY, normal.name] if normal and is_alone else classes)


def note(normal: NormalClass, settings: Review) -> str:
    """Returns the sentence that tells the user which class is taken for the normal one."""
    if normal.is_alone:
        return (
            f"All training images are {normal.name!r}, so they are taken for good parts, and the "
            f"model answers {normal.name!r} or {inspection.ANOMALY!r}."
        )
    undo = "" if settings.normal else " review.normal=none turns that off."
    return (
        f"{normal.name!r} is taken for the normal class: an image passes as that only if it also "
        f"looks like the good parts.{undo}"
    )
