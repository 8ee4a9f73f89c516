"""Loads a stored backbone for LiteRT. Training, evaluation and serving all get theirs here."""

from functools import partial

from shardline import storage
from shardline.inference.extractor import Extractor, Network
from shardline.registry import models
from shardline.registry.models import Model


def extractor_of(model: Model, on_gpu: Network | None = None) -> Extractor:
    """Returns an extractor for a model's backbone. The model must have a LiteRT backbone file."""
    file, eight_bits_file = map(model.find, (models.BACKBONE_FILE, models.EIGHT_BITS_FILE))
    assert file
    return Extractor(
        storage.read(file),
        model.card.resize_mode,
        model.card.layout,
        on_gpu,
        partial(storage.read, eight_bits_file) if eight_bits_file else None,
    )
