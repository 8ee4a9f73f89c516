"""Stores a model's backbone in the root, and loads it for LiteRT.

A root holds two forms of a backbone: the LiteRT graph, and either its published weights or, if it
has none or training has changed them, its Keras network.
"""

from typing import Any

from shardline import storage
from shardline.inference.extractor import Extractor, Network
from shardline.recipes import shared_files
from shardline.registry import models
from shardline.registry.models import Model


def extractor_of(model: Model, on_gpu: Network | None = None) -> Extractor:
    """Returns an extractor for a model's backbone. The model must have a LiteRT backbone file."""
    file = model.find(models.BACKBONE_FILE)
    assert file
    return Extractor(storage.read(file), model.card.resize_mode, model.card.layout, on_gpu)


def store(model: Model, network: Any, graph: bytes | None) -> dict[str, int]:
    """Stores a backbone's Keras network and LiteRT graph, and returns their checksums by path.

    The folder is named after the first model that has the backbone, so that two jobs never share
    one.
    """
    folder, card = f"backbones/{model.id}", model.card
    is_as_published = not card.backbone and all(one.revision for one in card.backbones)
    with storage.staging(storage.join(model.root, "backbones")) as scratch:
        if network and not is_as_published:
            network.save(scratch / models.KERAS_BACKBONE_FILE)
        if graph:
            (scratch / models.BACKBONE_FILE).write_bytes(graph)
        checksums = storage.checksums(str(scratch))
        if is_as_published:
            shared_files.share(scratch)
        storage.publish(scratch, storage.join(model.root, folder))
    return {f"{folder}/{name}": checksum for name, checksum in checksums.items()}
