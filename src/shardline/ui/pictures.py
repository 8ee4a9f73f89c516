"""Draws the pages' pictures: thumbnails, heat maps, and the answer to a dropped file."""

import functools
from typing import Any

from shardline.base import pages
from shardline.base.errors import InputError
from shardline.imaging import decoding
from shardline.registry import champion
from shardline.serving import heat_maps
from shardline.serving.classifier import Classifier
from shardline.ui.workspace import Workspace

_THUMBNAIL, _PICTURE, _GUESSES = 256, 640, 3


def draw(workspace: Workspace, kind: str, id: str) -> bytes:
    """Returns an image as a thumbnail, a large picture or a heat map, according to `kind`.

    It never sends the original file, which a browser might interpret as something else. The
    dataset's shards have the thumbnails, and stand in for an original that has moved.
    """
    now, file = workspace.now, workspace.item(id).file
    session, shard = now.session, file.example.shard
    try:
        is_small = shard and kind == "small"
        data = now.stored.read(shard, id) if is_small else file.read(session.root)
    except OSError:
        if not shard:
            raise
        data = now.stored.read(shard, id)
    if kind == "heat" and session.model:
        _, why = session.embedder.classifier.explained("", data, _PICTURE)
        if not why.picture:
            raise InputError(str(why.error))
        return heat_maps.as_jpeg(why.picture)
    side = _THUMBNAIL if kind == "small" else _PICTURE
    return decoding.prepare(data, session.preprocessing.replace(short_side=side), 0).encoded


@functools.lru_cache(1)
def _classifier(root: str, model: str | None) -> Classifier:
    return Classifier.from_model(champion.named_or_champion(root, model))


def answer(workspace: Workspace, data: bytes) -> dict[str, Any]:
    """Returns the champion's answer for a file, and its heat map. Nothing is stored."""
    log = workspace.champions()
    classifier = _classifier(workspace.root, log[-1].model if log else None)
    output, why = classifier.explained("", data, _PICTURE)
    if not why.picture:
        raise InputError(f"That file cannot be read: {why.error}")
    small = classifier.runtime.description.preprocessing
    return {
        "prediction": classifier.prediction("", output, _GUESSES).model_dump(),
        "plain": pages.thumbnail(decoding.prepare(data, small).encoded, _PICTURE),
        "heat": pages.thumbnail(heat_maps.as_jpeg(why.picture), _PICTURE),
    }
