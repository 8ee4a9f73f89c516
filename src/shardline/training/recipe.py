"""Resolves each `auto` of the settings into a recipe."""

import math

from shardline.datasets import weighting
from shardline.datasets.dataset import Dataset
from shardline.errors import InputError
from shardline.models import user_code, weights
from shardline.records.models import Choice, Hardware, Mode, Recipe
from shardline.settings import Settings, View, catalog
from shardline.training import choosing

VERSION = 1
"""Raise this when training changes, so that the next run trains again."""

_PER_REPLICA = {"cpu": (32, 32), "gpu": (64, 32), "tpu": (128, 8)}
"""The default batch per replica, and how far it is halved to keep some steps in an epoch."""
_FEWEST_STEPS = 16
_EPOCHS = {"frozen": 30, "fine_tune": 8, "scratch": 30}
_LEARNING_RATES = {"frozen": 1e-3, "fine_tune": 1e-4, "scratch": 2e-3}
"""For AdamW at a batch of 32. They grow with the square root of the batch."""
_TRANSFORMER_RATE, _LAYER_DECAY = 5e-5, 0.75
"""The top block's rate, and each lower one's share of the one above, as is usual for a ViT."""
_TINY_IMAGES_SEEN, _FEWEST_EPOCHS, _MANY_TINY_IMAGES = 400_000, 6, 16_000
"""A chosen network from scratch sees about so many images; many of them come in larger batches."""


def resolve(
    settings: Settings,
    hardware: Hardware,
    images: int,
    choice: Choice | None = None,
    is_uneven: bool = False,
) -> Recipe:
    """For so many training images, on this hardware. `choice` is that of `model.name=auto`."""
    train, size = settings.train, settings.data.image_size
    if not (name := choosing.named_by(settings.model)):
        choice = choice or choosing.for_photos(size, hardware)
        name = choice.model
    model = settings.model.named(name)
    fine_tune = hardware.kind != "cpu" if train.fine_tune == "auto" else train.fine_tune
    mode: Mode = "scratch"
    if weights.origin(model):
        mode = "fine_tune" if fine_tune else "frozen"
    is_tiny, is_transformer = bool(choice) and mode == "scratch", name in catalog.DINOV2

    batch, epochs = _default_batch(hardware, images), _EPOCHS[mode]
    if is_tiny:
        batch = max(batch, 128 * hardware.replicas) if images >= _MANY_TINY_IMAGES else batch
        epochs = min(epochs, max(_FEWEST_EPOCHS, round(_TINY_IMAGES_SEEN / images)))
    batch = batch if train.batch_size == "auto" else train.batch_size
    rate = _TRANSFORMER_RATE if is_transformer and mode == "fine_tune" else _LEARNING_RATES[mode]
    rate *= math.sqrt(batch / 32)
    # The user's own code may count on unsqueezed pixels.
    view: View = "centre" if catalog.kind(name) == "user" else "whole"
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
        side=_side(name, choice.framing.side if choice else size, size),
        head="trained" if mode == "scratch" else "solved",
        layer_decay=_LAYER_DECAY if is_transformer and mode == "fine_tune" else 1.0,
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
    is_uneven = weighting.is_uneven(dataset)
    return resolve_and_check(sized, hardware, dataset.count("train"), choice, is_uneven)


def with_image_size(settings: Settings, size: int) -> Settings:
    """The same settings, for images that were stored for this size."""
    return settings.model_copy(
        update={"data": settings.data.model_copy(update={"image_size": size})}
    )


def _side(name: str, wanted: int, image_size: int) -> int:
    if name in catalog.DINOV2:  # It would not see what is left over beside its last patch.
        wanted = catalog.DINOV2_PATCH * max(1, round(wanted / catalog.DINOV2_PATCH))
    return 0 if wanted == image_size else wanted


def _default_batch(hardware: Hardware, images: int) -> int:
    each, least = _PER_REPLICA[hardware.kind]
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
