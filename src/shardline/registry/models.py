"""Trained models. A model becomes visible when `models/ID/model.json` is written, last."""

import contextlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from shardline import storage, tasks
from shardline.base import progress
from shardline.base.errors import DamagedError, InputError, MissingError
from shardline.records import layout, logs, store
from shardline.records.datasets import Preprocessing
from shardline.records.logs import ModelEntry
from shardline.records.models import Description, ModelCard
from shardline.registry import features
from shardline.table import columnar
from shardline.table.columnar import Digests
from shardline.tasks import inspection
from shardline.tasks.answers import Probabilities
from shardline.tasks.task import Task

CARD = "model.json"
BACKBONE_FILE, HEAD_FILE = "backbone.tflite", "head.tflite"
KERAS_BACKBONE_FILE, HEAD_WEIGHTS_FILE = "backbone.keras", "head.npz"
INTEGERS_FILE = "integers.tflite"
"""A second copy of a small model's backbone, with integer activations as well as weights."""
KERAS_FILE = "model.keras"
"""The whole network. A model with a pretrained backbone has `HEAD_WEIGHTS_FILE` instead, and
`KERAS_BACKBONE_FILE` unless the backbone is as it was published."""
SAVED_MODEL = "saved_model/1"
"""The SavedModel's folder. Training writes it only for a network that LiteRT cannot run; otherwise
it is made on request."""
LITE_FOLDER = "assets.extra"
"""The folder within the SavedModel that TensorFlow reserves for other programs' files."""
DESCRIPTION_FILE = "description.json"
DISTANCE_MODEL_FILE = "spread.npz"
HELD_OUT_FILE = "held_out.parquet"
SEEN_FILE = "seen.parquet"
SEEN_COLUMNS = ("id", "split", "phash", "copy_group")


@dataclass(frozen=True)
class Model:
    """A model's card, and where its files are."""

    root: str
    id: str
    card: ModelCard

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the model's outputs."""
        return self.card.classes

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing of the images that the model was trained on."""
        return self.card.preprocessing

    @property
    def task(self) -> Task:
        """The task, which defines what the model's outputs mean."""
        return tasks.named(self.card.task, self.card.thresholds)

    @property
    def description(self) -> Description:
        """Everything that inference needs besides the network."""
        return Description.from_card(self.id, self.card)

    def file(self, name: str) -> str:
        """Returns the path of one of the model's files, relative to the root."""
        return f"models/{self.id}/{name}"

    def path(self, name: str) -> str:
        """Returns the full path of one of the model's files."""
        return storage.join(self.root, self.file(name))

    @property
    def checksums(self) -> dict[str, int]:
        """The checksums of the model's and its backbone's files, by root-relative path."""
        own = {self.file(name): checksum for name, checksum in self.card.crc32c.items()}
        return own | self.card.backbone_crc32c

    def find(self, name: str) -> str | None:
        """Returns the full path of the file with this name, if the card lists one."""
        files = (file for file in self.checksums if file.endswith(f"/{name}"))
        return next((storage.join(self.root, file) for file in files), None)

    def lite_files(self) -> dict[str, str]:
        """Returns the paths of the files that run this model without TensorFlow, by name."""
        return lite_files(self.find)

    @property
    def is_unpacked(self) -> bool:
        """Whether the model's folder holds a self-contained SavedModel that a server can load."""
        return storage.exists(self.path(f"{SAVED_MODEL}/{LITE_FOLDER}/{DESCRIPTION_FILE}"))

    def teacher(self) -> "Model | None":
        """Returns the model that this one was distilled from, verified; None if there is none.

        It is also None if the teacher has been pruned.
        """
        found = find(self.root, self.card.teacher) if self.card.teacher else None
        return found and found.require_whole()

    def seen(self) -> pa.Table:
        """Returns the images that this model or an ancestor was trained or validated on."""
        return store.read_table(self.root, self.file(SEEN_FILE), SEEN_COLUMNS)

    def held_out_table(self) -> tuple[Digests, Probabilities] | None:
        """Returns the held-out images' ids, and a row for each. None if they are not stored.

        A row has the head's probabilities, and then any distance from the good parts.
        """
        is_stored = HELD_OUT_FILE in self.card.crc32c
        table = features.read_vectors(self.root, self.file(HELD_OUT_FILE)) if is_stored else None
        return table if table and len(table[0]) else None  # All may have been erased.

    @cached_property
    def held_out(self) -> dict[str, Probabilities]:
        """The probabilities for images that training held out, by id; empty if not stored."""
        if not (table := self.held_out_table()):
            return {}
        ids, rows = table
        if rule := self.card.review.inspection:
            rows = inspection.apply(rule, self.classes, rows[:, :-1], rows[:, -1])[0]
        return dict(zip(columnar.format_ids(ids).to_pylist(), rows, strict=True))

    def require_whole(self) -> "Model":
        """Verifies the model's checksums and returns it. Raises DamagedError if any fails."""
        checksums = self.checksums
        for name, new in (self.card.new_crc32c or {}).items():
            if storage.exists(self.path(name)) and storage.crc32c(self.path(name)) == new:
                checksums[self.file(name)] = new
        store.require_checksums(self.root, checksums)
        return self

    def replace_files(self, folder: Path) -> None:
        """Replaces some of the model's files by those in a local folder, and rewrites its card.

        The model is intact at every moment, because the card accepts both versions meanwhile.
        """
        new = {n: c for n, c in storage.checksums(str(folder)).items() if n in self.card.crc32c}
        if not (new or self.card.new_crc32c):
            return
        # An earlier attempt may have replaced some of the files.
        present = {name: storage.crc32c(self.path(name)) for name in self.card.new_crc32c or ()}
        card = self.card.replace(crc32c=self.card.crc32c | present, new_crc32c=new)
        store.write(self.root, self.file(CARD), card, backup=True)
        # A later attempt looks at this file to decide whether the graphs are still to be replaced.
        for name in sorted(new, key=lambda name: name == DISTANCE_MODEL_FILE):
            storage.write(self.path(name), (folder / name).read_bytes())
        card = card.replace(crc32c=card.crc32c | new, new_crc32c=None)
        store.write(self.root, self.file(CARD), card, backup=True)

    def commit(self) -> None:
        """Writes the card unless it exists, and logs the model as the root's newest."""
        if not storage.exists(self.path(CARD)):
            store.write(self.root, self.file(CARD), self.card, backup=True)
        logs.models(self.root).append(ModelEntry(model=self.id))


def lite_files(find: Callable[[str], str | None]) -> dict[str, str]:
    """Returns the paths of a model's inference files by name; empty if it needs TensorFlow.

    `find` returns the path for a file name, or None if the model has no such file.
    """
    graphs = BACKBONE_FILE, INTEGERS_FILE, HEAD_FILE
    found = {name: path for name in graphs if (path := find(name))}
    if HEAD_FILE not in found:
        found |= {
            name: path for name in (HEAD_WEIGHTS_FILE, DISTANCE_MODEL_FILE) if (path := find(name))
        }
    has_head = HEAD_FILE in found or HEAD_WEIGHTS_FILE in found
    return found if has_head and BACKBONE_FILE in found else {}


def new_id(key: str) -> str:
    """Returns a new model id: the start of the training key, and a random suffix.

    The suffix keeps two attempts at the same training from sharing a folder.
    """
    return f"{key[:10]}-{secrets.token_hex(2)}"


def read(root: str, id: str) -> Model:
    """Reads a model by its full id, checking only its card. Raises DamagedError if that fails."""
    return Model(root, id, store.read(root, f"models/{id}/{CARD}", ModelCard))


def find(root: str, id: str) -> Model | None:
    """Reads a model as `read` does, but returns None if it is missing, as after pruning."""
    with contextlib.suppress(MissingError):
        return read(root, id)
    return None


def stored(root: str) -> list[Model]:
    """Returns every model that the root has. Raises DamagedError if a card is damaged."""
    return list(filter(None, (find(root, id) for id in layout.stored_ids(root, "model"))))


def is_whole(root: str, id: str) -> bool:
    """Returns whether a model exists and all of its files match their checksums."""
    with contextlib.suppress(DamagedError):
        return bool(read(root, id).require_whole())
    return False


def with_training_key(root: str, key: str) -> list[Model]:
    """Returns the intact models with this training key. They differ only in review thresholds."""
    found = []
    for id in (id for id in layout.stored_ids(root, "model") if id.startswith(key[:10])):
        try:
            if (model := find(root, id)) and model.card.key == key and not model.card.saw_forgotten:
                found.append(model.require_whole())
        except DamagedError as error:
            progress.say(f"Model {id} is not reused: {error.file} {error.problem}.")
    return found


def with_backbone(root: str, features: str | None) -> Model | None:
    """Returns a model with an intact stored backbone that gives the features with this key."""
    for id in layout.stored_ids(root, "model"):
        with contextlib.suppress(DamagedError):
            model = read(root, id)
            if model.card.features == features and model.card.backbone_crc32c:
                store.require_checksums(root, model.card.backbone_crc32c)
                return model
    return None


def load(root: str, typed_id: str | None = None) -> Model:
    """Returns the model that the user named, or else the newest, after verifying its files."""
    if typed_id is not None:
        if model := find(root, layout.resolve_id(root, "model", typed_id)):
            return model.require_whole()
        raise layout.unknown_id(root, "model", typed_id)
    if entry := logs.models(root).last():
        return read(root, entry.model).require_whole()
    raise InputError(f"There is no model in {root}. Train one with `shardline run SOURCE`.")
