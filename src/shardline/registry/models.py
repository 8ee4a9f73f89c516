"""Trained models. `models/ID/model.json` is written last, and makes one visible."""

import contextlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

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
from shardline.tasks.answers import Probabilities
from shardline.tasks.task import Task

CARD = "model.json"
BACKBONE_FILE, HEAD_FILE = "backbone.tflite", "head.tflite"
KERAS_BACKBONE_FILE, HEAD_WEIGHTS_FILE = "backbone.keras", "head.npz"
EIGHT_BITS_FILE = "8bit.tflite"
"""The backbone as a head learnt from it, so that later nights need not round it again."""
INTEGERS_FILE = "integers.tflite"
"""A small model's backbone once more, with integer activations too."""
KERAS_FILE = "model.keras"
"""The whole network. One with a pretrained backbone has the two files above instead."""
SAVED_MODEL = "saved_model/1"
"""Stored only for a network that LiteRT cannot run, and otherwise made when it is asked for."""
LITE_FOLDER = "assets.extra"
"""Within the SavedModel, where TensorFlow leaves room for other programs' files."""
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
        """In the order of its outputs."""
        return self.card.classes

    @property
    def preprocessing(self) -> Preprocessing:
        """How the images that it learnt from were stored."""
        return self.card.preprocessing

    @property
    def task(self) -> Task:
        """What its outputs mean."""
        return tasks.named(self.card.task, self.card.thresholds)

    @property
    def description(self) -> Description:
        """What answering with it takes, beside its network."""
        return Description.from_card(self.id, self.card)

    def file(self, name: str) -> str:
        """The path of one of its files, relative to the root."""
        return f"models/{self.id}/{name}"

    def path(self, name: str) -> str:
        """The whole path of one of its files."""
        return storage.join(self.root, self.file(name))

    @property
    def checksums(self) -> dict[str, int]:
        """Of its own files and its backbone's, by their paths relative to the root."""
        own = {self.file(name): checksum for name, checksum in self.card.crc32c.items()}
        return own | self.card.backbone_crc32c

    def find(self, name: str) -> str | None:
        """The whole path of its file with this name, if its card vouches for one."""
        files = (file for file in self.checksums if file.endswith(f"/{name}"))
        return next((storage.join(self.root, file) for file in files), None)

    def lite_files(self) -> dict[str, str]:
        """`lite_files`, among its own."""
        return lite_files(self.find)

    @property
    def is_unpacked(self) -> bool:
        """Whether its folder holds a SavedModel that any server can be given."""
        return storage.exists(self.path(f"{SAVED_MODEL}/{LITE_FOLDER}/{DESCRIPTION_FILE}"))

    def teacher(self) -> "Model | None":
        """The model that taught it, if one did and is still there. It is whole."""
        found = find(self.root, self.card.teacher) if self.card.teacher else None
        return found and found.require_whole()

    def seen(self) -> pa.Table:
        """The images that it, or one of its ancestors, was trained or validated on."""
        return store.read_table(self.root, self.file(SEEN_FILE), SEEN_COLUMNS)

    def held_out_table(self) -> tuple[Digests, Probabilities] | None:
        """`held_out`, as it is stored."""
        is_stored = HELD_OUT_FILE in self.card.crc32c
        return features.read_vectors(self.root, self.file(HELD_OUT_FILE)) if is_stored else None

    @cached_property
    def held_out(self) -> dict[str, Probabilities]:
        """By id, its probabilities for images while training held them out, if it has them."""
        if not (table := self.held_out_table()):
            return {}
        ids, rows = table
        return dict(zip(columnar.format_ids(ids).to_pylist(), rows, strict=True))

    def require_whole(self) -> "Model":
        """Raises DamagedError for a file that is not as it was written."""
        store.require_checksums(self.root, self.checksums)
        return self

    def commit(self) -> None:
        """Makes it the root's newest model. An existing one keeps its card."""
        if not storage.exists(self.path(CARD)):
            store.write(self.root, self.file(CARD), self.card, backup=True)
        logs.models(self.root).append(ModelEntry(model=self.id))


def lite_files(find: Callable[[str], str | None]) -> dict[str, str]:
    """By name, the paths of the files that a model answers with; none if it needs TensorFlow."""
    graphs = BACKBONE_FILE, INTEGERS_FILE, HEAD_FILE
    found = {name: path for name in graphs if (path := find(name))}
    if HEAD_FILE not in found:
        found |= {
            name: path for name in (HEAD_WEIGHTS_FILE, DISTANCE_MODEL_FILE) if (path := find(name))
        }
    has_head = HEAD_FILE in found or HEAD_WEIGHTS_FILE in found
    return found if has_head and BACKBONE_FILE in found else {}


def new_id(key: str) -> str:
    """Attempts at the same training share the first part, and never a folder."""
    return f"{key[:10]}-{secrets.token_hex(2)}"


def read(root: str, id: str) -> Model:
    """A model that should be there, by its whole id. Only its card is checked."""
    return Model(root, id, store.read(root, f"models/{id}/{CARD}", ModelCard))


def find(root: str, id: str) -> Model | None:
    """`read`, for a model that may have been pruned."""
    with contextlib.suppress(MissingError):
        return read(root, id)
    return None


def is_whole(root: str, id: str) -> bool:
    """Whether a model is there, with every file as it was written."""
    with contextlib.suppress(DamagedError):
        return bool(read(root, id).require_whole())
    return False


def trained_as(root: str, key: str) -> list[Model]:
    """The whole models from the training that this key names. They differ only in their review."""
    found = []
    for id in (id for id in layout.stored_ids(root, "model") if id.startswith(key[:10])):
        try:
            if (model := find(root, id)) and model.card.key == key:
                found.append(model.require_whole())
        except DamagedError as error:
            progress.say(f"Model {id} is not reused: {error.file} {error.problem}.")
    return found


def with_backbone(root: str, features: str | None) -> Model | None:
    """A model whose backbone gives the features with this key, and is stored whole."""
    for id in layout.stored_ids(root, "model"):
        with contextlib.suppress(DamagedError):
            model = read(root, id)
            if model.card.features == features and model.card.backbone_crc32c:
                store.require_checksums(root, model.card.backbone_crc32c)
                return model
    return None


def load(root: str, typed_id: str | None = None) -> Model:
    """The model that the user named, or else the newest. It is whole."""
    if typed_id is not None:
        if model := find(root, layout.resolve_id(root, "model", typed_id)):
            return model.require_whole()
        raise layout.unknown_id(root, "model", typed_id)
    if entry := logs.models(root).last():
        return read(root, entry.model).require_whole()
    raise InputError(f"There is no model in {root}. Train one with `shardline run SOURCE`.")
