"""Computes a model's features for any image files, and caches them in the root for training too."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError
from shardline.datasets import listing as listings
from shardline.evaluation import embeddings
from shardline.inference.runtimes import SplitRuntime
from shardline.records import logs, roots
from shardline.registry import champion, journal, models
from shardline.registry.features import Batch, FeatureStore, Vectors
from shardline.registry.models import Model
from shardline.serving.classifier import Classifier
from shardline.serving.zero_shot import Pretrained
from shardline.settings import Data
from shardline.sources import reading
from shardline.table import columnar
from shardline.table.columnar import Digests, Mask
from shardline.table.examples import Example


class File(NamedTuple):
    """An image file: its row of the examples table, and the folder that its path is relative to."""

    example: Example
    base: str

    def path(self, root: str) -> str:
        """Returns the file's full path, or the source's name for it if it is inside a container."""
        return self.example.file(self.base, root) if self.example.offset < 0 else self.example.path

    def read(self, root: str) -> bytes:
        """Returns the file's bytes. Raises OSError if the file is gone or has changed."""
        return self.example.read_original(self.base, root)


def files_at(path: str, root: str) -> tuple[list[File], list[str]]:
    """Returns the images of a file, folder or pattern, and a message for each unreadable one."""
    found = reading.without_labels(storage.absolute(path), root, Data())
    examples = listings.assign_ids(found.examples, found.base, root)
    files = [File(example, found.base) for example in examples.take(examples.where("outcome", ""))]
    bad = examples.take(examples.where("outcome", "rejected"))
    problems = [f"{example.path}: {example.reason}" for example in bad]
    if not files:
        raise InputError("\n".join([f"There are no images in {path}.", *problems[:5]]))
    return files, problems


def make_root(root: str, path: str) -> None:
    """Makes a folder a root, if it is none yet, that is as private as the images at `path`."""
    journal.require_usable_root(root, storage.absolute(path))
    roots.mark(root)
    roots.match_privacy_of_source(root, storage.absolute(path))


def model_for(root: str, typed_id: str | None) -> Model | None:
    """Returns the model to review with: the one named, else the champion, else the newest.

    For a distilled model, it returns the teacher instead. It returns None if the root has no model.
    """
    if typed_id is None and not logs.models(root).last():
        return None
    model = (
        champion.named_or_champion(root, typed_id)
        if champion.current(root).model
        else models.load(root, typed_id)
    )
    return model.teacher() or model


class Embedder:
    """Computes and caches image embeddings. Thread-safe."""

    def __init__(self, root: str, runtime: SplitRuntime, key: str, *others: str) -> None:
        """`key` names the store of this runtime's features; `others`, those of other precisions."""
        self.key = key
        self.root, self.runtime, self.classifier = root, runtime, Classifier(runtime)
        self.layout = runtime.description.layout
        self._stores = [FeatureStore(root, k, self.layout) for k in dict.fromkeys((key, *others))]

    @classmethod
    def of_model(cls, model: Model) -> Self:
        """Returns the embedder of a stored model."""
        return cls(
            model.root, *embeddings.quickest(model), *embeddings.keys_of_any_precision(model)
        )

    @classmethod
    def of_backbone(cls, root: str, backbone: Pretrained) -> Self:
        """Returns the embedder of a backbone for which no model has been trained."""
        return cls(root, backbone.runtime(), backbone.features_key)

    def stored(self, ids: Digests, *names: str) -> Iterator[tuple[list[str], Vectors]]:
        """Yields batches of ids and features for those of the images that are already cached.

        Features in any precision will do. With `names`, the rows end after those features.
        """
        ids = ids[columnar.sorting_order(ids)]
        for store in self._stores:
            is_missing = np.ones(len(ids), bool)
            for found, vectors in store.stream(ids, names or self.layout.names):
                is_missing[columnar.positions(ids, found)] = False
                yield from _with_text_ids([(found, vectors)])
            ids = ids[is_missing]

    def compact(self) -> None:
        """Merges the small files that many calls of `features` leave in the root."""
        self._stores[0].compact()

    def one(self, file: File) -> Vectors | str:
        """Computes one file's features, or returns the reason why it is unreadable."""
        try:
            return self.classifier.one(self.runtime.features, file.read(self.root))
        except ConnectionError:  # An outage says nothing about the file.
            raise
        except OSError as error:
            return str(error.strerror)

    def features(
        self, files: Mapping[str, File], problems: list[str]
    ) -> Iterator[tuple[list[str], Vectors]]:
        """Yields batches of ids and features for all `files`, and computes those not yet cached.

        `files` is keyed by image id. A message for each unreadable file is appended to `problems`.
        """
        ids = sorted(files)

        def compute(is_missing: Mask) -> Iterator[Batch]:
            wanted = {id for id, missing in zip(ids, is_missing, strict=True) if missing}
            missing = {id: file for id, file in files.items() if id in wanted}
            results = machine.in_threads(self.one, missing.values(), machine.cores())
            for (id, file), row in zip(missing.items(), results, strict=True):
                if isinstance(row, str):
                    problems.append(f"{file.example.path}: {row}")
                else:
                    yield columnar.parse_ids([id]), np.asarray(row)[None]

        return _with_text_ids(
            self._stores[0].stream(columnar.parse_ids(ids), self.layout.names, compute)
        )


def _with_text_ids(batches: Iterable[Batch]) -> Iterator[tuple[list[str], Vectors]]:
    return ((columnar.format_ids(ids).to_pylist(), vectors) for ids, vectors in batches)
