"""Resolves each `auto` of the settings into a recipe."""

import math

from shardline.errors import InputError
from shardline.models import user_code, weights
from shardline.records.models import Hardware, Mode, Recipe
from shardline.settings import Settings

VERSION = 1
"""Raise this when training changes, so that the next run trains again."""

_PER_REPLICA = {"cpu": (32, 32), "gpu": (64, 32), "tpu": (128, 8)}
"""The default batch per replica, and how far it is halved to keep some steps in an epoch."""
_FEWEST_STEPS = 16
_EPOCHS = {"frozen": 30, "fine_tune": 8, "scratch": 30}
_LEARNING_RATES = {"frozen": 1e-3, "fine_tune": 1e-4, "scratch": 2e-3}
"""For AdamW at a batch of 32. They grow with the square root of the batch."""


def resolve(settings: Settings, hardware: Hardware, images: int) -> Recipe:
    """For so many training images, on this hardware."""
    train = settings.train
    fine_tune = hardware.kind != "cpu" if train.fine_tune == "auto" else train.fine_tune
    mode: Mode = "scratch"
    if weights.origin(settings.model):
        mode = "fine_tune" if fine_tune else "frozen"
    batch = _default_batch(hardware, images) if train.batch_size == "auto" else train.batch_size
    rates = {name: rate * math.sqrt(batch / 32) for name, rate in _LEARNING_RATES.items()}
    return Recipe(
        model=settings.model.name,
        weights=weights.identity(settings.model),
        code=user_code.identity(settings.model.name),
        mode=mode,
        epochs=_EPOCHS[mode] if train.epochs == "auto" else train.epochs,
        batch_size=batch,
        learning_rate=rates[mode] if train.learning_rate == "auto" else train.learning_rate,
        head_epochs=train.head_epochs if mode == "fine_tune" else 0,
        head_learning_rate=rates["frozen"] if mode == "fine_tune" else 0.0,
        weight_decay=train.weight_decay,
        label_smoothing=train.label_smoothing,
        class_weights=train.class_weights,
        patience=train.patience,
        augment=train.augment,
        seed=train.seed,
        warm_start=train.warm_start,
        version=VERSION,
    )


def resolve_and_check(settings: Settings, hardware: Hardware, images: int) -> Recipe:
    """`resolve`, but it refuses a batch that the images or the replicas cannot fill."""
    resolved = resolve(settings, hardware, images)
    _check_batch(resolved.batch_size, hardware.replicas, images)
    return resolved


def _default_batch(hardware: Hardware, images: int) -> int:
    each, least = _PER_REPLICA[hardware.kind]
    while each > least and images < _FEWEST_STEPS * each * hardware.replicas:
        each //= 2
    return each * hardware.replicas


def _check_batch(batch: int, replicas: int, images: int) -> None:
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
