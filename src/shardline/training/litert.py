"""A frozen backbone under LiteRT in float32, as evaluation and serving run it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shardline import machine, progress, storage
from shardline.errors import ShardlineError, first_line
from shardline.models import converting
from shardline.models.interpreters import Interpreters
from shardline.registry import models
from shardline.registry.features import Vectors
from shardline.sources.columnar import Digests

_TOLERANCE = 2e-3


class Backbone:
    """From batches of uint8 pixels to features."""

    def __init__(self, content: bytes) -> None:
        self.interpreters = Interpreters(content)

    def stream(self, batches: Iterable[tuple[Digests, Any]]) -> Iterator[tuple[Digests, Vectors]]:
        """Ids and their rows. Each core takes a whole batch, so that none waits for another."""

        def rows(batch: tuple[Digests, Any]) -> tuple[Digests, Vectors]:
            ids, pixels = batch
            images = np.asarray(pixels)[: len(ids)]
            return ids, np.stack([self.interpreters(image)["features"] for image in images])

        return machine.in_threads(rows, batches, self.interpreters.count)


def at_hand(root: str, features: str) -> bytes | None:
    """Converting a backbone takes seconds, and the newest model may have the one with this key."""
    with contextlib.suppress(ShardlineError):
        newest = models.load(root)
        if newest.card.features == features and (file := newest.lite_file(models.BACKBONE_FILE)):
            return storage.read(file)
    return None


def converted(network: Any) -> Backbone | None:
    """None if LiteRT cannot run it, or gives other features."""
    pixels = np.random.default_rng(0).integers(0, 256, network.input_shape[1:])
    try:
        backbone = Backbone(converting.backbone_to_litert(network))
        features = backbone.interpreters(pixels)["features"]
    except Exception as error:  # noqa: BLE001 - The converter fails in many ways, and is optional.
        progress.say(f"LiteRT cannot run this backbone, so TensorFlow does: {first_line(error)}")
        return None
    expected = np.asarray(network(pixels[None].astype(np.float32), training=False))[0]
    is_alike = np.linalg.norm(features - expected) <= _TOLERANCE * np.linalg.norm(expected)
    return backbone if is_alike else None
