"""Resolves the `auto` settings into a recipe: the model, class weights and hyperparameters."""

import contextlib
import io
import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from shardline import storage
from shardline.base import machine, progress
from shardline.base.errors import DamagedError, InputError
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.recipes import backbones, normal_class, user_code, weights
from shardline.records import logs
from shardline.records.features import TEXT_ALIGNED
from shardline.records.models import Choice, Hardware, Mode, NormalClass, Recipe, ResizeMode
from shardline.registry import models
from shardline.settings import Model, Settings, View, catalog
from shardline.settings.catalog import Backbone, Schedule

_SINGLE_MACHINE_RUNNERS = ("local", "DirectRunner")

VERSION = 1
"""The version of the training code. Increase it when training changes, to force retraining."""

_BATCH_PER_REPLICA = {"cpu": (32, 32), "gpu": (64, 32), "tpu": (128, 8)}
"""The default batch size per replica, and the least that it is halved to on small datasets."""
_FEWEST_STEPS = 16
_SCHEDULES = {
    "frozen": Schedule(epochs=30, learning_rate=1e-3),
    "scratch": Schedule(epochs=30, learning_rate=2e-3),
}
"""The default schedule by mode; fine-tuning uses the backbone's own. Learning rates are scaled by
the square root of the batch size."""
_TINY_IMAGES_SEEN, _FEWEST_EPOCHS, _MANY_TINY_IMAGES = 400_000, 6, 16_000
"""For a network that `auto` trains from scratch: roughly how many images it sees in total, its
fewest epochs, and the dataset size from which it uses larger batches."""
_CPU_BUDGET, _ACCELERATOR_BUDGET = (34_000, 10, 5_000), (2_000_000, 100, 16_000)
"""The distillation budgets: roughly how many images the student sees, its most epochs, and its most
augmented views at the usual image size."""
_AUGMENTED_VIEWS_PER_IMAGE, _FEWEST_STUDENT_EPOCHS = 5, 3
_STUDENT_SIDE, _STUDENT_SIDE_UNIT = 5 / 7, 16
"""The student's input side as a share of the teacher's, which halves its work; and the multiple
that the side is rounded up to."""
_STUDENT_RATE = 0.015
"""The student's learning rate, relative to the magnitude of each layer's weights."""
_WARM_START_LENGTH, _WARM_START_RATE = 0.25, 0.3
"""For a student that starts from an earlier one: the share of the usual epochs and augmented views,
and the share of the usual learning rate."""

_SMALLEST_PHOTO, _LARGEST_GLYPH = 32, 64
"""The size limits for photos. Colour images count as photos from CIFAR's size up. Grey images up to
the second size are taken to be digits, letters or similar."""
_SMALLEST_SIDE = 112
"""The side that smaller photos are enlarged to, so that DINOv2 has enough patches."""
_IMAGES_PER_CORE_HOUR = 18_000
"""DINOv2-small's throughput on 224 px images with only AVX2. ResNet-18 is four times as fast."""
_MOST_HOURS = 4
_SAMPLE_SIZE = 64

_NEARLY_EVEN, _UNEVEN = 2.0, 8.0
"""The ratios of largest to smallest class at which class weighting starts, and is complete. It
rises gradually in between, so that a small change in the data cannot change the model abruptly."""
_FEW_LABELS = 50
"""Labels are few while the median class has fewer training images."""
_FEWEST_PER_CLASS = 10
"""The least size assumed for a class, so that a few images cannot each outweigh hundreds."""


def resolve(
    settings: Settings,
    hardware: Hardware,
    images: int,
    choice: Choice | None = None,
    is_uneven: bool = False,
    root: str = "",
    normal: NormalClass | None = None,
) -> Recipe:
    """Returns the recipe for training on `images` images with this hardware.

    `choice` is what `model.name=auto` chose. `is_uneven` says whether the classes are imbalanced.
    `root` holds the weights of a backbone that the catalogue does not describe.
    """
    train, size = settings.train, settings.data.size()
    if not (name := named_model(settings.model)):
        choice = choice or choice_for_photos(size, hardware)
        name = choice.model
    model = settings.model.named(name)
    fine_tune = hardware.kind != "cpu" if train.fine_tune == "auto" else train.fine_tune
    mode: Mode = "scratch"
    if weights.origin(model):
        mode = "fine_tune" if fine_tune else "frozen"
    if normal and normal.is_alone:
        _require_pretrained(model, mode, normal)
        mode = "frozen"  # One class gives no gradient.
    described, is_tiny = weights.described(root, model), bool(choice) and mode == "scratch"
    is_transformer = any(backbone.patch_size for backbone in described)
    has_more_features = any(backbone.outputs[1:] for backbone in described)
    has_text = any(TEXT_ALIGNED in backbone.outputs for backbone in described)
    lowest_rate = min(
        (backbone.fine_tuning for backbone in described), key=lambda s: s.learning_rate
    )
    schedule = _SCHEDULES.get(mode, lowest_rate)

    side = _input_side(described, choice.resize_mode.side if choice else size, size)
    area = ((side or size) / catalog.USUAL_SIZE) ** 2 if is_transformer else 1
    batch, epochs = _default_batch(hardware, images, area), schedule.epochs
    if is_tiny:
        batch = max(batch, 128 * hardware.replicas) if images >= _MANY_TINY_IMAGES else batch
        epochs = min(epochs, max(_FEWEST_EPOCHS, round(_TINY_IMAGES_SEEN / images)))
    batch = batch if train.batch_size == "auto" else train.batch_size
    rate = schedule.learning_rate * math.sqrt(batch / 32)
    # The user's own classifier may rely on an undistorted aspect ratio.
    view: View = "centre" if described[0].is_users_classifier else "whole"
    is_unweighted = train.class_weights == "auto" and not is_uneven
    return Recipe(
        model=name,
        weights=weights.identity(model),
        code=user_code.identity(name),
        mode=mode,
        epochs=epochs if train.epochs == "auto" else train.epochs,
        batch_size=batch,
        learning_rate=rate if train.learning_rate == "auto" else train.learning_rate,
        weight_decay=train.weight_decay,
        label_smoothing=train.label_smoothing,
        class_weights="none" if is_unweighted else train.class_weights,
        patience=train.patience,
        # Flipping a digit or letter changes or destroys its meaning.
        augment=("none" if is_tiny else "crop_flip") if train.augment == "auto" else train.augment,
        seed=train.seed,
        warm_start=train.warm_start,
        version=VERSION,
        view=view if model.view == "auto" else model.view,
        side=side,
        head="trained" if mode == "scratch" else "chosen" if has_more_features else "solved",
        layer_decay=schedule.layer_decay,
        descriptions=(settings.data.descriptions or None) if has_text else None,
        normal_class=normal,
    )


def _require_pretrained(model: Model, mode: Mode, normal: NormalClass) -> None:
    """Raises InputError if the model would have to learn its features, which takes two classes."""
    problem = f"All training images are {normal.name!r}, and"
    if mode == "scratch":
        raise InputError(
            f"{problem} {model.name} has no pretrained weights to compare them by. Leave out "
            "model.name and model.weights, or add images of another class."
        )
    if needs_student(model):
        raise InputError(
            f"{problem} a small model can only be taught to tell classes apart. Leave out "
            "model.size=small until there are defects to learn from."
        )


def resolve_and_check(
    settings: Settings,
    hardware: Hardware,
    images: int,
    choice: Choice | None = None,
    is_uneven: bool = False,
    root: str = "",
    normal: NormalClass | None = None,
) -> Recipe:
    """Returns the recipe as `resolve` does, after validating its batch size with `check_batch`."""
    resolved = resolve(settings, hardware, images, choice, is_uneven, root, normal)
    if resolved.mode != "frozen":  # A solved head takes no batches.
        check_batch(resolved.batch_size, hardware.replicas, images)
    return resolved


def for_dataset(
    dataset: Dataset, settings: Settings, hardware: Hardware, choice: Choice | None
) -> Recipe:
    """Returns the checked recipe for a dataset, whose image size overrides that of the settings."""
    sized = with_image_size(settings, dataset.preprocessing.image_size)
    images, is_uneven = dataset.count("train"), has_uneven_classes(dataset)
    normal = normal_class.of_dataset(settings.review, dataset)
    return resolve_and_check(sized, hardware, images, choice, is_uneven, dataset.root, normal)


def is_distilled(settings: Settings, full: Recipe) -> bool:
    """Returns whether this recipe's model is then distilled into a small one.

    A model that is small already is not.
    """
    return needs_student(settings.model.named(full.model))


def needs_student(model: Model) -> bool:
    """Returns whether `model.size=small` is set for a model that is not small already."""
    is_small = all(backbone.is_small for backbone in backbones.of_name(model.name))
    return model.size == "small" and not is_small


def for_student(full: Recipe, settings: Settings, hardware: Hardware, images: int) -> Recipe:
    """Returns the recipe that distils the model of `full` into a small one.

    The student sees the same region of each image as its teacher. `images` includes unlabelled
    ones.
    """
    train, batch = settings.train, full.batch_size
    if train.batch_size == "auto":
        batch = min(batch, max(1, images // hardware.replicas) * hardware.replicas)
    check_batch(batch, hardware.replicas, images)
    size = settings.data.size()
    side = full.side or size
    seen, most_epochs, most_augmented_views = (
        _CPU_BUDGET if hardware.kind == "cpu" else _ACCELERATOR_BUDGET
    )
    area = max(1, side / catalog.USUAL_SIZE) ** 2
    views = min(_AUGMENTED_VIEWS_PER_IMAGE * images, round(most_augmented_views / area))
    epochs = min(most_epochs, max(_FEWEST_STUDENT_EPOCHS, round(seen / (images + views))))
    if full.view == "whole":  # A smaller centre crop would show less of the image.
        side = _STUDENT_SIDE_UNIT * math.ceil(_STUDENT_SIDE * side / _STUDENT_SIDE_UNIT)
    return full.replace(
        model=catalog.STUDENT,
        weights=weights.identity(settings.model.student()),
        code="",
        mode="taught",
        epochs=epochs if train.epochs == "auto" else train.epochs,
        batch_size=batch,
        learning_rate=_STUDENT_RATE,
        side=_input_side(backbones.of_name(catalog.STUDENT), side, size),
        head="trained",
        layer_decay=1.0,
        descriptions=None,
        views=views,
    )


def for_warm_start(student: Recipe) -> Recipe:
    """Returns the shorter distillation recipe for a student that starts from an earlier one."""
    return student.replace(
        epochs=math.ceil(_WARM_START_LENGTH * student.epochs),
        views=math.ceil(_WARM_START_LENGTH * (student.views or 0)),
        learning_rate=_WARM_START_RATE * student.learning_rate,
    )


def with_image_size(settings: Settings, size: int) -> Settings:
    """Returns a copy of the settings with `data.image_size` set to `size`."""
    return settings.model_copy(
        update={"data": settings.data.model_copy(update={"image_size": size})}
    )


def _input_side(described: list[Backbone], wanted: int, image_size: int) -> int:
    """Returns the side of the model's input, or 0 if that is `image_size`.

    A vision transformer needs whole patches in whole tiles. Rounding to those may change the number
    of tiles, so it is repeated until nothing changes.
    """
    while wanted % (
        unit := math.lcm(*((b.patch_size or 1) * b.tiles_each_way(wanted) for b in described))
    ):
        wanted = unit * max(1, round(wanted / unit))
    return 0 if wanted == image_size else wanted


def _default_batch(hardware: Hardware, images: int, area: float) -> int:
    """Returns the default global batch size. `area` is the input's, relative to the usual size."""
    per_replica, least = _BATCH_PER_REPLICA[hardware.kind]
    per_replica = max(1, per_replica >> max(0, round(math.log2(area))))
    while per_replica > least and images < _FEWEST_STEPS * per_replica * hardware.replicas:
        per_replica //= 2
    return per_replica * hardware.replicas


def check_batch(batch: int, replicas: int, images: int) -> None:
    """Raises InputError if a batch does not divide among the replicas, or exceeds the images."""
    if batch % replicas:
        nearest = max(1, int(batch / replicas + 0.5)) * replicas
        raise InputError(
            f"train.batch_size={batch} does not divide among {replicas} replicas. "
            f"The nearest that does is {nearest}."
        )
    if images < batch:
        most = images // replicas * replicas
        raise InputError(
            f"There are {images} training images, fewer than one batch of {batch}.\nAdd images"
            + (f", or set train.batch_size to {most} or less." if most else ".")
        )


class _Sample(NamedTuple):
    short_side: int
    is_grey: bool


def choose_model(
    dataset: Dataset, settings: Settings, hardware: Hardware, afresh: bool
) -> Choice | None:
    """Returns the automatic model choice for a dataset; None if the settings name another model.

    The root's earlier choice is reused, unless `afresh` is set.
    """
    return choice_if_it_applies(
        _choose_automatically(dataset, settings, hardware, afresh), settings.model
    )


def _features_are_distributed(settings: Settings) -> bool:
    runner = settings.beam.runner
    return settings.vertex.enabled if runner == "auto" else runner not in _SINGLE_MACHINE_RUNNERS


def without_idle_accelerator(settings: Settings) -> Settings:
    """Returns the settings with the accelerator removed if a remote pipeline would not use it.

    With a frozen backbone, Beam's workers compute the features, and the head is solved on a CPU.
    """
    train, name = settings.train, named_model(settings.model) or catalog.FOR_PHOTOS
    is_frozen = train.fine_tune is False and weights.origin(settings.model.named(name))
    is_idle = is_frozen and _features_are_distributed(settings) and not settings.vertex.machine_type
    if not is_idle or settings.model.size == "small" or train.accelerator in ("auto", "cpu"):
        return settings
    progress.say(f"A frozen backbone needs no {train.accelerator}, so none is asked for.")
    on_cpu = train.model_copy(update={"accelerator": "cpu", "replicas": "auto", "tpu": "local"})
    return settings.model_copy(update={"train": on_cpu})


def choice_if_it_applies(choice: Choice | None, model: Model) -> Choice | None:
    """Returns `choice`, or None if the settings name a different model.

    So naming the model that would be chosen anyway changes nothing.
    """
    return choice if choice and named_model(model) in (None, choice.model) else None


def _choose_automatically(
    dataset: Dataset, settings: Settings, hardware: Hardware, afresh: bool
) -> Choice:
    size = dataset.preprocessing.image_size
    if not afresh and (earlier := previous_choice(dataset.root, size, hardware)):
        return earlier
    sample, count = _sample_images(dataset), dataset.manifest.counts.written
    side = min(size, sample.short_side)
    normal = normal_class.of_dataset(settings.review, dataset)
    is_tiny = side < _SMALLEST_PHOTO or (sample.is_grey and side <= _LARGEST_GLYPH)
    if is_tiny and not (normal and normal.is_alone):
        kind = "grey images" if sample.is_grey else "images"
        reason = f"{kind} of {side} px are too small for a backbone that learnt from photos"
        return _choice(catalog.FOR_TINY_IMAGES, max(8, side), reason, size, hardware)

    # Enlarging a photo more than this only costs time.
    side = max(_SMALLEST_SIDE, min(size, round(3.5 * sample.short_side)))
    if hours := hours_if_too_many(count, side, settings, hardware):
        reason = f"DINOv2 would take about {hours:.0f} hours for {count:,} images on this CPU"
        return _choice(catalog.FOR_MANY_PHOTOS, side, reason, size, hardware)
    return choice_for_photos(size, hardware, side)


def hours_if_too_many(images: int, side: int, settings: Settings, hardware: Hardware) -> float:
    """Returns the hours that DINOv2 would take on this CPU, if that is too long; otherwise 0.

    It is also 0 with an accelerator, or if feature extraction is distributed.
    """
    hours = images * (side / catalog.USUAL_SIZE) ** 2 / (_IMAGES_PER_CORE_HOUR * machine.cores())
    is_alone = hardware.kind == "cpu" and not _features_are_distributed(settings)
    return hours if is_alone and hours > _MOST_HOURS else 0


def choice_for_photos(image_size: int, hardware: Hardware, side: int = 0) -> Choice:
    """Returns the default choice for photos, which is also used before any image is available."""
    side, reason = side or max(_SMALLEST_SIDE, image_size), "it is accurate on photos of this size"
    return _choice(catalog.FOR_PHOTOS, side, reason, image_size, hardware)


def previous_choice(root: str, image_size: int, hardware: Hardware) -> Choice | None:
    """Returns the root's latest choice for this image size and kind of machine, if any."""
    for entry in logs.models(root).newest_first():
        with contextlib.suppress(DamagedError):
            choice = models.read(root, entry.model).card.training.choice
            if choice and (choice.image_size, choice.on_accelerator) == (
                image_size,
                hardware.kind != "cpu",
            ):
                return choice
    return None


def named_model(model: Model) -> str | None:
    """Returns the model that the settings decide, or None if it is to be chosen from the data.

    Weights without `model.name` are named after their repository, or after their architecture.
    """
    if model.name != "auto":
        return model.name
    if model.weights in ("auto", "none"):
        return None if model.weights == "auto" else catalog.FOR_MANY_PHOTOS
    if not weights.is_path(model):
        return catalog.describe(model.weights).name
    return catalog.name_for_config(weights.config_in(storage.absolute(model.weights)))


def _choice(model: str, side: int, reason: str, image_size: int, hardware: Hardware) -> Choice:
    return Choice(
        model=model,
        reason=reason,
        resize_mode=ResizeMode(view="whole", side=side),
        image_size=image_size,
        on_accelerator=hardware.kind != "cpu",
    )


def _sample_images(dataset: Dataset) -> _Sample:
    """Measures the first images of one training shard, which are a random sample."""
    records = shards.first_records(dataset.root, dataset.shards("train")[0], _SAMPLE_SIZE)
    pictures = (np.asarray(Image.open(io.BytesIO(r.encoded)).convert("RGB")) for r in records)
    return _Sample(
        int(np.median([min(record.width, record.height) for record in records])),
        all(np.ptp(pixels, axis=2).max() <= 2 for pixels in pictures),
    )


def _class_sizes(dataset: Dataset) -> list[int]:
    counts = dataset.manifest.class_counts["train"]
    return [max(count, _FEWEST_PER_CLASS) for count in counts]


def _weighting_strength(dataset: Dataset) -> float:
    """Returns a value from 0 for no class weights to 1 for balanced ones.

    Multi-label tasks are scored by ranking, and need no weights.
    """
    if dataset.task.is_scored_by_ranking:
        return 0.0
    counts = _class_sizes(dataset)
    ratio = max(counts) / min(counts)
    return float(np.interp(np.log(ratio), np.log([_NEARLY_EVEN, _UNEVEN]), [0, 1]))


def has_few_labels(dataset: Dataset) -> bool:
    """Returns whether the classes are small enough for their names to add to the labels."""
    return bool(np.median(dataset.manifest.class_counts["train"]) < _FEW_LABELS)


def has_uneven_classes(dataset: Dataset) -> bool:
    """Returns whether `train.class_weights=auto` would weight this dataset's classes."""
    return _weighting_strength(dataset) > 0


def class_weights(dataset: Dataset, kind: str) -> tuple[float, ...]:
    """Returns each class's weight for `kind`, a recipe's `class_weights`; empty for `none`."""
    if kind == "none":
        return ()
    if kind == "balanced":
        counts = dataset.manifest.class_counts["train"]
        return dataset.task.balancing_weights(counts, dataset.count("train"))
    sizes = np.array(_class_sizes(dataset), float)
    relative = sizes ** -_weighting_strength(dataset)
    return tuple((relative / np.average(relative, weights=sizes)).tolist())
