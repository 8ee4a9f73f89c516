"""A model's features for images that lie anywhere. The root keeps them, for training too."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError
from shardline.datasets import listing as listings
from shardline.evaluation import embeddings
from shardline.registry import champion, models
from shardline.registry.features import Batch, Compute, FeatureStore, Vectors
from shardline.registry.models import Model
from shardline.serving import loading
from shardline.serving.classifier import Classifier
from shardline.settings import Data
from shardline.sources import reading
from shardline.table import columnar
from shardline.table.columnar import Digests, Mask
from shardline.table.examples import Example


class File(NamedTuple):
    """An image, and the folder that its path starts from."""

    example: Example
    base: str

    def path(self, root: str) -> str:
        """Its whole path; or the source's name for it, if it lies in a container."""
        return self.example.file(self.base, root) if self.example.offset < 0 else self.example.path

    def read(self, root: str) -> bytes:
        """Raises OSError if it is gone or has changed."""
        return self.example.read_original(self.base, root)


def files_at(path: str, root: str) -> tuple[list[File], list[str]]:
    """The images of a file, a folder or a pattern; and for each that cannot be read, why."""
    found = reading.without_labels(storage.absolute(path), root, Data())
    examples = listings.identified(found.examples, found.base, root)
    files = [File(example, found.base) for example in examples.take(examples.where("outcome", ""))]
    bad = examples.take(examples.where("outcome", "rejected"))
    problems = [f"{example.path}: {example.reason}" for example in bad]
    if not files:
        raise InputError("\n".join([f"There are no images in {path}.", *problems[:5]]))
    return files, problems


def model_for(root: str, typed_id: str | None) -> Model:
    """The one named, the champion, or else the newest; for a small one, its teacher."""
    model = (
        champion.or_named(root, typed_id)
        if champion.current(root).model
        else models.load(root, typed_id)
    )
    return model.teacher() or model


class Embedder:
    """Threads may share it."""

    def __init__(self, model: Model) -> None:
        self.model, self.runtime = model, loading.with_features(model)
        self.classifier = Classifier(self.runtime)
        self._store = FeatureStore(model.root, embeddings.key_of(model), model.card.layout)

    def stored(self, ids: Digests) -> Iterator[tuple[list[str], Vectors]]:
        """The features of those of the images that have been looked at, a part at a time."""
        return self._stream(ids[columnar.sorting_order(ids)])

    def _stream(
        self, ids: Digests, compute: Compute | None = None
    ) -> Iterator[tuple[list[str], Vectors]]:
        for found, vectors in self._store.stream(ids, self._store.layout.names, compute):
            yield columnar.format_ids(found).to_pylist(), vectors

    def one(self, file: File) -> Vectors | str:
        """Its features, or why it is unreadable."""
        try:
            return self.classifier.one(self.runtime.features, file.read(self.model.root))
        except ConnectionError:  # An outage says nothing about the file.
            raise
        except OSError as error:
            return str(error.strerror)

    def features(
        self, files: Mapping[str, File], problems: list[str]
    ) -> Iterator[tuple[list[str], Vectors]]:
        """Of all these files, which are by id. The unreadable ones are added to `problems`."""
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

        return self._stream(columnar.parse_ids(ids), compute)
