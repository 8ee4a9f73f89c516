"""Writes a trained network as the files of a stored model."""

from pathlib import Path

from shardline import storage
from shardline.base import progress
from shardline.exports import converting, saved_model
from shardline.exports.converting import Parts, Unconvertible
from shardline.inference import stored_backbone
from shardline.registry import models
from shardline.registry.models import Model


def write(model: Model, trained: Parts, converted: bytes | None, folder: Path) -> dict[str, int]:
    """Writes a model's own files into `folder`, and stores its backbone unless the root has it.

    `converted` is the backbone's LiteRT file, if it has been converted already. Returns the
    checksums of the backbone's files.
    """
    if trained.distance_model:
        (folder / models.DISTANCE_MODEL_FILE).write_bytes(trained.distance_model.encode())
    if trained.network.backbone:
        (folder / models.HEAD_WEIGHTS_FILE).write_bytes(trained.network.ensemble().encode())
    else:
        trained.network.whole.save(folder / models.KERAS_FILE)
    sharing = models.with_backbone(model.root, model.card.features)
    if not converted and sharing and (stored := sharing.find(models.BACKBONE_FILE)):
        converted = storage.read(stored)
    try:
        if trained.network.backbone:
            converted = converted or converting.backbone_to_litert(
                trained.backbone, model.card.layout
            )
        else:
            files = trained.under_litert(converted).files
            (folder / models.HEAD_FILE).write_bytes(files[models.HEAD_FILE])
            converted = files[models.BACKBONE_FILE]
    except Unconvertible as error:
        progress.say(f"{error} Predicting and serving will need TensorFlow.")
        saved_model.trace(trained, folder / models.SAVED_MODEL)
    if sharing:
        return sharing.card.backbone_crc32c
    return stored_backbone.store(model, trained.network.backbone, converted)
