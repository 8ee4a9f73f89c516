"""Numbered checkpoints. Each attempt writes its own folder; a JSON file, written last, commits."""

import contextlib
import io
import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any

import google_crc32c
import numpy as np

from shardline import progress, storage
from shardline.errors import InputError, ShardlineError
from shardline.storage import documents
from shardline.storage.documents import Document

Arrays = list[Any]

_KEPT = 2
"""The one before the newest is what a run falls back on if the newest turns out damaged."""


@dataclass
class Position:
    """How far training has come."""

    step: int = 0
    history: list[Document] = field(default_factory=list)
    """One entry per finished epoch."""
    best_epoch: int = 0
    totals: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])
    """Of the epoch under way."""
    seconds: float = 0.0
    timed_steps: int = 0
    """The steps that `seconds` covers: all but each attempt's first call, which traces."""


@dataclass
class Checkpoint:
    position: Position
    variables: Arrays
    """The model's, with its random state, and then the optimiser's."""
    best: Arrays


class Checkpoints:
    def __init__(self, folder: str, writes: bool) -> None:
        self._folder, self._writes = folder, writes
        self._attempt = secrets.token_hex(4)
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def _committed(self) -> list[str]:
        """Their paths without an extension, newest first."""
        names = [f.name[:-5] for f in storage.walk(self._folder) if f.name.endswith(".json")]
        names.sort(key=lambda name: name.rpartition("/")[2], reverse=True)
        return [storage.join(self._folder, name) for name in names]

    def newest(self) -> Checkpoint | None:
        for path in self._committed():
            try:
                return _read(path)
            except InputError:  # A newer format is not damage.
                raise
            except (FileNotFoundError, ShardlineError) as error:
                progress.say(f"Skipped a damaged checkpoint: {error}")
                if self._writes:
                    _delete(path)
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        """Returns at once and writes in the background, so that the accelerator does not wait."""
        self.wait()
        if self._writes:
            about = {
                "position": asdict(checkpoint.position),
                "variables": len(checkpoint.variables),
            }
            arrays = [*checkpoint.variables, *checkpoint.best]
            self._writing = self._writer.submit(
                self._write, checkpoint.position.step, about, arrays
            )

    def wait(self) -> None:
        """Waits for the write under way, and raises its error if it failed."""
        writing, self._writing = self._writing, None
        if writing:
            # Another attempt at the same training has finished, and has deleted the folder.
            with contextlib.suppress(FileNotFoundError):
                writing.result()

    def _write(self, step: int, about: Document, arrays: Arrays) -> None:
        path = storage.join(self._folder, self._attempt, f"{step:010}")
        with storage.staging(self._folder) as scratch:
            staged = scratch / "arrays.npz"
            np.savez(staged, *arrays)
            checksum = storage.crc32c(str(staged))
            storage.publish(staged, f"{path}.npz")
        documents.write(f"{path}.json", {**about, "crc32c": checksum})
        for old in self._committed()[_KEPT:]:
            _delete(old)


def _read(path: str) -> Checkpoint:
    about = documents.read(f"{path}.json")
    data = storage.read(f"{path}.npz")
    if google_crc32c.value(data) != about["crc32c"]:
        raise ShardlineError(f"{path}.npz fails its checksum")
    with np.load(io.BytesIO(data)) as archive:
        arrays = [archive[f"arr_{number}"] for number in range(len(archive.files))]
    count = about["variables"]
    return Checkpoint(Position(**about["position"]), arrays[:count], arrays[count:])


def _delete(path: str) -> None:
    storage.delete(f"{path}.json")
    storage.delete(f"{path}.npz")
