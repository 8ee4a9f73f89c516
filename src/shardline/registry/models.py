"""Trained models. `models/ID/model.json` is written last, and makes one visible."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from shardline import storage
from shardline.data.preprocessing import Preprocessing
from shardline.errors import InputError
from shardline.storage import documents, tables
from shardline.storage.documents import Document

SAVED_MODEL = "saved_model/1"
KERAS_FILE = "model.keras"
SEEN_FILE = "seen.parquet"


@dataclass(slots=True)
class Seen:
    """An image that a model, or one of its ancestors, was trained or validated on."""

    id: str
    split: str
    phash: int


@dataclass(frozen=True)
class Model:
    root: str
    id: str
    card: Document

    @property
    def classes(self) -> list[str]:
        return list(self.card["classes"])

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(**self.card["preprocessing"])

    def file(self, name: str) -> str:
        """The path of one of its files, relative to the root."""
        return f"models/{self.id}/{name}"

    def path(self, name: str) -> str:
        return storage.join(self.root, self.file(name))

    def seen(self) -> Iterator[Seen]:
        return tables.read(self.path(SEEN_FILE), Seen)

    def damage(self) -> Iterator[tuple[str, str]]:
        """Each file that is not as it was written, and what is wrong with it."""
        for name, checksum in self.card["crc32c"].items():
            if not storage.exists(self.path(name)):
                yield self.file(name), "is missing"
            elif storage.crc32c(self.path(name)) != checksum:
                yield self.file(name), "fails its checksum"

    def commit(self) -> None:
        """Makes it the root's newest model. An existing one keeps its card."""
        if not storage.exists(self.path("model.json")):
            documents.write(self.path("model.json"), {**self.card, "created": documents.now()})
        documents.Log(self.root, "models").append({"model": self.id})


def new_id(key: str) -> str:
    """Attempts at the same training share the first part, and never a folder."""
    return f"{key[:10]}-{secrets.token_hex(2)}"


def find(root: str, id: str) -> Model | None:
    card = documents.read_if_present(storage.join(root, "models", id, "model.json"))
    return None if card is None else Model(root, id, card)


def trained_as(root: str, key: str) -> Model | None:
    ids = [id for id in storage.children(storage.join(root, "models")) if id.startswith(key[:10])]
    return next((m for id in ids if (m := find(root, id)) and m.card["key"] == key), None)


def load(root: str, id: str | None = None) -> Model:
    """The named model, or the newest."""
    ids = [id] if id else (entry["model"] for entry in documents.Log(root, "models").newest_first())
    model = next(filter(None, (find(root, id) for id in ids)), None)
    if model is None:
        raise InputError(
            f"There is no model {id!r} in {root}. `shardline status` lists the models."
            if id
            else f"There is no model in {root}. Train one with `shardline run SOURCE`."
        )
    return model
