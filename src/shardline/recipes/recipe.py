"""Resolves each `auto` of the settings into a recipe: the model, the class weights, the rest."""

import contextlib
import io
import json
import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from shardline import storage
from shardline.base import machine, progress
from shardline.base.errors import DamagedError, InputError
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.recipes import backbones, user_code, weights
from shardline.records import logs
from shardline.records.models import Choice, Hardware, Mode, Recipe, ResizeMode
from shardline.registry import models
from shardline.settings import Model, Settings, View, catalog
from shardline.settings.catalog import Backbone, Schedule

_ON_ONE_MACHINE = ("local", "DirectRunner")

VERSION = 1
"""Raise this when training changes, so that the next run trains again."""

_PER_REPLICA = {"cpu": (32, 32), "gpu": (64, 32), "tpu": (128, 8)}
"""The default batch per replica, and how far it is halved to keep some steps in an epoch."""
_FEWEST_STEPS = 16
_SCHEDULES = {
    "frozen": Schedule(epochs=30, learning_rate=1e-3),
    "scratch": Schedule(epochs=30, learning_rate=2e-3),
}
"""Fine-tuning's is the backbone's own. The rates grow with the square root of the batch."""
_TINY_IMAGES_SEEN, _FEWEST_EPOCHS, _MANY_TINY_IMAGES = 400_000, 6, 16_000
"""A chosen network from scratch sees about so many images; many of them come in larger batches."""
_ON_CPU, _ON_ACCELERATOR = (34_000, 10, 5_000), (2_000_000, 100, 16_000)
"""About how many images a small model sees; its most epochs; its most views of the usual size."""
_VIEWS_EACH, _FEWEST_STUDENT_EPOCHS = 5, 3
_STUDENT_SIDE, _STUDENT_SIDE_UNIT = 5 / 7, 16
"""As a share of its teacher's, which halves its work."""
_STUDENT_RATE = 0.015
"""As a share of the size of each layer's weights."""
_REVISION_LENGTH, _REVISION_RATE = 0.25, 0.3
"""Shares of the epochs and the views, and of the rate, for one that begins as an earlier one."""

_SMALLEST_PHOTO, _LARGEST_GLYPH = 32, 64
"""Colour images count as photos from CIFAR's size up. Small grey ones are digits and the like."""
_SMALLEST_SIDE = 112
"""DINOv2 needs some patches to work with, so smaller photos are enlarged to this."""
_PER_CORE_HOUR = 18_000
"""Images of 224 px through DINOv2-small, with AVX2 alone. ResNet-18 is four times as fast."""
_MOST_HOURS = 4
_SAMPLE = 64

_NEARLY_EVEN, _UNEVEN = 2.0, 8.0
"""Of the largest class to the smallest. Between them the weights rise gradually, so that no one
night's images turn the model into another."""
_FEWEST_PER_CLASS = 10
"""A smaller class counts as this many, or its few images would each outweigh hundreds."""


def resolve(
    settings: Settings,
    hardware: Hardware,
    images: int,
    choice: Choice | None = None,
    is_uneven: bool = False,
) -> Recipe:
    """For so many training images, on this hardware. `choice` is that of `model.name=auto`."""
    train, size = settings.train, settings.data.size()
    if not (name := named_model(settings.model)):
        choice = choice or choice_for_photos(size, hardware)
        name = choice.model
    model = settings.model.named(name)
    fine_tune = hardware.kind != "cpu" if train.fine_tune == "auto" else train.fine_tune
    mode: Mode = "scratch"
    if weights.origin(model):
        mode = "fine_tune" if fine_tune else "frozen"
    described, is_tiny = backbones.of_name(name), bool(choice) and mode == "scratch"
    is_transformer = any(backbone.patch_size for backbone in described)
    has_more_features = any(backbone.outputs[1:] for backbone in described)
    gentlest = min((backbone.fine_tuning for backbone in described), key=lambda s: s.learning_rate)
    schedule = _SCHEDULES.get(mode, gentlest)

    side = _side(described, choice.resize_mode.side if choice else size, size)
    area = ((side or size) / catalog.USUAL_SIZE) ** 2 if is_transformer else 1
    batch, epochs = _default_batch(hardware, images, area), schedule.epochs
    if is_tiny:
        batch = max(batch, 128 * hardware.replicas) if images >= _MANY_TINY_IMAGES else batch
        epochs = min(epochs, max(_FEWEST_EPOCHS, round(_TINY_IMAGES_SEEN / images)))
    batch = batch if train.batch_size == "auto" else train.batch_size
    rate = schedule.learning_rate * math.sqrt(batch / 32)
    # The user's own code may count on unsqueezed pixels.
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
        # A mirrored digit or letter is another one, or none.
        augment=("none" if is_tiny else "crop_flip") if train.augment == "auto" else train.augment,
        seed=train.seed,
        warm_start=train.warm_start,
        version=VERSION,
        view=view if model.view == "auto" else model.view,
        side=side,
        head="trained" if mode == "scratch" else "chosen" if has_more_features else "solved",
        layer_decay=schedule.layer_decay,
    )


def resolve_and_check(
    settings: Settings,
    hardware: Hardware,
    images: int,
    choice: Choice | None = None,
    is_uneven: bool = False,
) -> Recipe:
    """`resolve`, but it refuses a batch that the images or the replicas cannot fill."""
    resolved = resolve(settings, hardware, images, choice, is_uneven)
    if resolved.mode != "frozen":  # A solved head takes no batches.
        check_batch(resolved.batch_size, hardware.replicas, images)
    return resolved


def for_dataset(
    dataset: Dataset, settings: Settings, hardware: Hardware, choice: Choice | None
) -> Recipe:
    """`resolve_and_check` for the image size that a dataset has, whatever the settings say."""
    sized = with_image_size(settings, dataset.preprocessing.image_size)
    is_uneven = has_uneven_classes(dataset)
    return resolve_and_check(sized, hardware, dataset.count("train"), choice, is_uneven)


def is_distilled(settings: Settings, full: Recipe) -> bool:
    """Whether the model of this recipe goes on to teach a small one. Some are small already."""
    return needs_student(settings.model.named(full.model))


def needs_student(model: Model) -> bool:
    """Whether `model.size=small` is set for a model that is not small already."""
    is_small = all(backbone.is_small for backbone in backbones.of_name(model.name))
    return model.size == "small" and not is_small


def for_student(full: Recipe, settings: Settings, hardware: Hardware, images: int) -> Recipe:
    """Of the small model, which sees as much as the full one. `images` count unlabelled ones."""
    train, batch = settings.train, full.batch_size
    if train.batch_size == "auto":
        batch = min(batch, max(1, images // hardware.replicas) * hardware.replicas)
    check_batch(batch, hardware.replicas, images)
    size = settings.data.size()
    side = full.side or size
    seen, most_epochs, most_views = _ON_CPU if hardware.kind == "cpu" else _ON_ACCELERATOR
    area = max(1, side / catalog.USUAL_SIZE) ** 2
    views = min(_VIEWS_EACH * images, round(most_views / area))
    epochs = min(most_epochs, max(_FEWEST_STUDENT_EPOCHS, round(seen / (images + views))))
    if full.view == "whole":  # A smaller centre would be less of the picture.
        side = _STUDENT_SIDE_UNIT * math.ceil(_STUDENT_SIDE * side / _STUDENT_SIDE_UNIT)
    return full.replace(
        model=catalog.STUDENT,
        weights=weights.identity(settings.model.student()),
        code="",
        mode="taught",
        epochs=epochs if train.epochs == "auto" else train.epochs,
        batch_size=batch,
        learning_rate=_STUDENT_RATE,
        side=_side(backbones.of_name(catalog.STUDENT), side, size),
        head="trained",
        layer_decay=1.0,
        views=views,
    )


def for_revision(student: Recipe) -> Recipe:
    """The shorter lesson of a small model that begins as an earlier one."""
    return student.replace(
        epochs=math.ceil(_REVISION_LENGTH * student.epochs),
        views=math.ceil(_REVISION_LENGTH * (student.views or 0)),
        learning_rate=_REVISION_RATE * student.learning_rate,
    )


def with_image_size(settings: Settings, size: int) -> Settings:
    """The same settings, for images that were stored for this size."""
    return settings.model_copy(
        update={"data": settings.data.model_copy(update={"image_size": size})}
    )


def _side(described: list[Backbone], wanted: int, image_size: int) -> int:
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
    """`area` is that of an image, against the usual one."""
    each, least = _PER_REPLICA[hardware.kind]
    each = max(1, each >> max(0, round(math.log2(area))))
    while each > least and images < _FEWEST_STEPS * each * hardware.replicas:
        each //= 2
    return each * hardware.replicas


def check_batch(batch: int, replicas: int, images: int) -> None:
    """Refuses a batch that the images or the replicas cannot fill."""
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
    """Unless `afresh`, an earlier choice stands. None if the settings name another model."""
    return choice_if_it_applies(_automatic(dataset, settings, hardware, afresh), settings.model)


def _features_are_distributed(settings: Settings) -> bool:
    runner = settings.beam.runner
    return settings.vertex.enabled if runner == "auto" else runner not in _ON_ONE_MACHINE


def without_idle_accelerator(settings: Settings) -> Settings:
    """For a pipeline on a service. A frozen model needs only Beam's workers and a solver."""
    train, name = settings.train, named_model(settings.model) or catalog.FOR_PHOTOS
    is_frozen = train.fine_tune is False and weights.origin(settings.model.named(name))
    is_idle = is_frozen and _features_are_distributed(settings) and not settings.vertex.machine_type
    if not is_idle or settings.model.size == "small" or train.accelerator in ("auto", "cpu"):
        return settings
    progress.say(f"A frozen backbone needs no {train.accelerator}, so none is asked for.")
    on_cpu = train.model_copy(update={"accelerator": "cpu", "replicas": "auto", "tpu": "local"})
    return settings.model_copy(update={"train": on_cpu})


def choice_if_it_applies(choice: Choice | None, model: Model) -> Choice | None:
    """Naming the model that would be chosen changes nothing."""
    return choice if choice and named_model(model) in (None, choice.model) else None


def _automatic(dataset: Dataset, settings: Settings, hardware: Hardware, afresh: bool) -> Choice:
    size = dataset.preprocessing.image_size
    if not afresh and (earlier := kept_choice(dataset.root, size, hardware)):
        return earlier
    sample, count = _look_at(dataset), dataset.manifest.counts.written
    side = min(size, sample.short_side)
    if side < _SMALLEST_PHOTO or (sample.is_grey and side <= _LARGEST_GLYPH):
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
    """That DINOv2 would take on this machine alone; 0 if they are few, or others will help."""
    hours = images * (side / catalog.USUAL_SIZE) ** 2 / (_PER_CORE_HOUR * machine.cores())
    is_alone = hardware.kind == "cpu" and not _features_are_distributed(settings)
    return hours if is_alone and hours > _MOST_HOURS else 0


def choice_for_photos(image_size: int, hardware: Hardware, side: int = 0) -> Choice:
    """The usual choice, which also stands in where there are no images to look at yet."""
    side, reason = side or max(_SMALLEST_SIDE, image_size), "it is the most accurate on photos"
    return _choice(catalog.FOR_PHOTOS, side, reason, image_size, hardware)


def kept_choice(root: str, image_size: int, hardware: Hardware) -> Choice | None:
    """The root's latest choice for this image size and kind of machine."""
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
    config = {}
    with contextlib.suppress(OSError, ValueError, TypeError):  # Loading will say what is wrong.
        file = storage.join(storage.absolute(model.weights), "config.json")
        config = dict(json.loads(storage.read(file)))
    return catalog.name_for_config(config)


def _choice(model: str, side: int, reason: str, image_size: int, hardware: Hardware) -> Choice:
    return Choice(
        model=model,
        reason=reason,
        resize_mode=ResizeMode(view="whole", side=side),
        image_size=image_size,
        on_accelerator=hardware.kind != "cpu",
    )


def _look_at(dataset: Dataset) -> _Sample:
    """At the start of one shard, which is a random draw from the training images."""
    records = shards.first_records(dataset.root, dataset.shards("train")[0], _SAMPLE)
    pictures = (np.asarray(Image.open(io.BytesIO(r.encoded)).convert("RGB")) for r in records)
    return _Sample(
        int(np.median([min(record.width, record.height) for record in records])),
        all(np.ptp(pixels, axis=2).max() <= 2 for pixels in pictures),
    )


def _class_sizes(dataset: Dataset) -> list[int]:
    counts = dataset.manifest.class_counts["train"]
    return [max(count, _FEWEST_PER_CLASS) for count in counts]


def _weighting_strength(dataset: Dataset) -> float:
    """From 0 for no weights to 1 for balanced ones. Ranking several labels needs none."""
    if dataset.task.is_scored_by_ranking:
        return 0.0
    counts = _class_sizes(dataset)
    ratio = max(counts) / min(counts)
    return float(np.interp(np.log(ratio), np.log([_NEARLY_EVEN, _UNEVEN]), [0, 1]))


def has_uneven_classes(dataset: Dataset) -> bool:
    """Whether `train.class_weights=auto` weights its classes."""
    return _weighting_strength(dataset) > 0


def class_weights(dataset: Dataset, kind: str) -> tuple[float, ...]:
    """For a recipe's `class_weights`; empty for none."""
    if kind == "none":
        return ()
    if kind == "balanced":
        counts = dataset.manifest.class_counts["train"]
        return dataset.task.balancing_weights(counts, dataset.count("train"))
    sizes = np.array(_class_sizes(dataset), float)
    relative = sizes ** -_weighting_strength(dataset)
    return tuple((relative / np.average(relative, weights=sizes)).tolist())
