"""Erases images from models' lists of images, and from their memory of good parts' patches.

What a model has learnt in its weights cannot be erased. It goes when the model is pruned.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardline import storage
from shardline.base import cpu_process, machine
from shardline.datasets import dataset as datasets
from shardline.erasing.marked import Marked
from shardline.inference import patch_memory
from shardline.inference.out_of_distribution import DistanceModel
from shardline.records import layout, store
from shardline.registry import models
from shardline.registry.features import FeatureStore, Vectors
from shardline.registry.models import Model
from shardline.table import columnar
from shardline.table.columnar import Digests

_IMAGES_SEARCHED = 512


def has_seen(model: Model, marked: Marked) -> bool:
    """Returns whether a model, or one that it started from, was trained on a marked image."""
    return bool(marked.has_ids(columnar.ids_of(model.seen()["id"])).any())


def erase(root: str, marked: Marked, is_requested: bool) -> None:
    """Rewrites the files of each model that hold something of a marked image."""
    for model in models.stored(root):
        with tempfile.TemporaryDirectory(prefix="shardline-") as scratch:
            if is_requested and has_seen(model, marked):
                model = Model(root, model.id, model.card.replace(saw_forgotten=True))
            _write_lists(model, marked, scratch)
            if _write_memory(model, marked, Path(scratch)):
                _delete_derived_files(model)
            model.replace_files(Path(scratch))


def _write_lists(model: Model, marked: Marked, folder: str) -> None:
    seen = model.seen()
    if (is_marked := marked.has_ids(columnar.ids_of(seen["id"]))).any():
        store.write_table(folder, models.SEEN_FILE, seen.filter(pa.array(~is_marked)))
    if models.HELD_OUT_FILE in model.card.crc32c:
        held_out = store.read_table(model.root, model.file(models.HELD_OUT_FILE), ["id"])
        is_marked = marked.has_ids(columnar.digests(held_out["id"].combine_chunks()))
        if is_marked.any():
            store.write_table(folder, models.HELD_OUT_FILE, held_out.filter(pa.array(~is_marked)))


def _write_memory(model: Model, marked: Marked, folder: Path) -> bool:
    """Writes the files that hold the memory of good parts, if a marked image has patches in it.

    Each such patch is replaced by the most similar one of another good part, so that the model goes
    on passing the same kinds of parts.
    """
    if not (model.card.review.inspection and (file := model.find(models.DISTANCE_MODEL_FILE))):
        return False
    distance_model = DistanceModel.decode(storage.read(file))
    memory, owners = distance_model.memory, distance_model.memory_owners
    if memory is None or owners is None or not (is_marked := marked.has_ids(owners)).any():
        return False

    points, squares = memory.points.T.copy(), memory.half_squares.copy()
    lost = np.flatnonzero(is_marked)
    wanted, best = points[lost], np.full(len(lost), -np.inf, np.float32)
    candidates = [(owners[~is_marked], points[~is_marked], squares[~is_marked])]
    points[lost], squares[lost], owners[lost] = 0, 0, b""
    for id, patches in _other_good_parts(model, marked):
        candidates.append((np.full(len(patches), id, "S16"), *memory.project(patches)))
    for ids, theirs, their_squares in (one for one in candidates if len(one[0])):
        closeness = wanted @ theirs.T - their_squares
        is_better, nearest = closeness.max(1) > best, closeness.argmax(1)
        best, at, chosen = np.maximum(best, closeness.max(1)), lost[is_better], nearest[is_better]
        points[at], squares[at], owners[at] = theirs[chosen], their_squares[chosen], ids[chosen]

    memory = memory._replace(points=points.T.copy(), half_squares=squares)
    encoded = distance_model._replace(memory=memory, memory_owners=owners).encode()
    (folder / models.DISTANCE_MODEL_FILE).write_bytes(encoded)
    if model.find(models.HEAD_FILE) or model.find("saved_model.pb"):
        cpu_process.with_tensorflow(_write_graphs, model, folder)
    return True


def _other_good_parts(model: Model, marked: Marked) -> Iterator[tuple[bytes, Vectors]]:
    """Yields the id and the patches of good parts in the newest training split."""
    card, newest = model.card, datasets.previous(model.root)
    if not (newest and card.recipe.normal_class):
        return
    images = newest.images("train").by_id()
    ids: Digests = images.digests("id")[images.where("label", card.recipe.normal_class.name)]
    ids = ids[~marked.has_ids(ids)][:_IMAGES_SEARCHED]
    for key in dict.fromkeys(filter(None, [card.features, *card.trained_on_features])):
        feature_store = FeatureStore(model.root, key, card.layout)
        for found, rows in feature_store.stream(ids, card.layout.names):
            yield from zip(found, patch_memory.patches_of(rows, card.layout), strict=True)


def _write_graphs(model: Model, folder: Path) -> None:
    """Writes the graphs of a model that has its memory built in, with the memory in `folder`."""
    with machine.importing_keras():
        from shardline.exports import keras_model
        from shardline.training import model_files

    parts = keras_model.parts(model)
    parts.distance_model = DistanceModel.decode((folder / models.DISTANCE_MODEL_FILE).read_bytes())
    model_files.write(model, parts, None, folder)


def _delete_derived_files(model: Model) -> None:
    """Deletes the SavedModel that was added to a model's folder. It is made again on request."""
    own = layout.own_files(model.root, model.file("").rstrip("/"), through_links=True)
    names = {file.name for file in own if f"/{models.SAVED_MODEL}/" in file.name}
    committing = {name for name in names if name.endswith(models.DESCRIPTION_FILE)}
    for files in (committing, names - committing):
        layout.delete(model.root, files - model.checksums.keys())
