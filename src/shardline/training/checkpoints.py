"""Saves and restores numbered checkpoints.

Each attempt writes to its own folder. A JSON header, written last, commits a checkpoint.
"""

import contextlib
import io
import secrets
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np

from shardline import storage
from shardline.base import progress
from shardline.base.errors import DamagedError
from shardline.nn import variables
from shardline.nn.variables import Arrays
from shardline.records import layout, migrations, store
from shardline.records.models import CheckpointHeader, Position
from shardline.training.engine import LOSS_SCALE

_CHECKPOINTS_KEPT = 2
"""The number of checkpoints kept. A run falls back on the older one if the newest is damaged."""


class DoesNotFit(Exception):
    """Raised if a checkpoint's variables do not match the network that it is restored into."""


@dataclass(frozen=True)
class Checkpoint:
    """Everything that training needs to resume."""

    position: Position
    names: list[str] | None
    arrays: Arrays
    """The model's variables, with its random state, and then the optimiser's."""
    best: Arrays
    """The model's variables at its best epoch so far."""

    def restore_into(self, state: Mapping[str, Any]) -> None:
        """Assigns the stored values to the variables in `state`, by name. Raises DoesNotFit.

        Loss-scale variables exist only under float16. They are skipped if only one side has them.
        """
        names = self.names or migrations.checkpoint_names(list(state), len(self.arrays), LOSS_SCALE)
        stored = dict(zip(names, self.arrays, strict=False))
        for name in sorted({*state, *stored}):
            ours, theirs = (tuple(s[name].shape) if name in s else "none" for s in (state, stored))
            if ours != theirs and not name.startswith(LOSS_SCALE):
                raise DoesNotFit(f"{name} has shape {theirs} there, and {ours} here")
        shared = [name for name in state if name in stored]
        variables.assign((state[name] for name in shared), [stored[name] for name in shared])


class Checkpoints:
    """The checkpoints of one phase of one training, in a folder of the root."""

    def __init__(self, root: str, folder: str, writes: bool) -> None:
        self._root, self._folder, self._writes = root, folder, writes
        self._attempt = secrets.token_hex(4)
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def _committed_stems(self) -> list[str]:
        """Returns the paths of the committed checkpoints, without an extension, newest first."""
        files = layout.own_files(self._root, self._folder)
        stems = (file.name.removesuffix(".json") for file in files if file.name.endswith(".json"))
        return sorted(stems, key=lambda stem: stem.rpartition("/")[2], reverse=True)

    def newest(self) -> Checkpoint | None:
        """Returns the newest intact checkpoint, or None. Any newer, damaged ones are deleted."""
        for stem in self._committed_stems():
            try:
                return self._read(stem)
            except DamagedError as error:
                progress.say(f"Skipped a damaged checkpoint: {error.file} {error.problem}.")
                self._delete(stem)
        return None

    def discard(self) -> None:
        """Deletes all checkpoints, so that none seems newer than those of a fresh start."""
        for stem in self._committed_stems():
            self._delete(stem)

    def save(self, checkpoint: Checkpoint) -> None:
        """Writes a checkpoint in the background, so that the accelerator does not wait."""
        self.wait()
        if self._writes:
            self._writing = self._writer.submit(self._write, checkpoint)

    def wait(self) -> None:
        """Waits for the write under way, and raises its error if it failed."""
        writing, self._writing = self._writing, None
        if writing:
            # Another attempt at the same training has finished, and has deleted the folder.
            with contextlib.suppress(FileNotFoundError):
                writing.result()

    def _write(self, checkpoint: Checkpoint) -> None:
        stem = f"{self._folder}/{self._attempt}/{checkpoint.position.step:010}"
        with storage.staging(storage.join(self._root, self._folder)) as scratch:
            staged = scratch / "arrays.npz"
            np.savez(staged, *checkpoint.arrays, *checkpoint.best)
            checksum = storage.crc32c(str(staged))
            storage.publish(staged, storage.join(self._root, f"{stem}.npz"))
        header = CheckpointHeader(
            position=checkpoint.position,
            variables=len(checkpoint.arrays),
            names=checkpoint.names,
            crc32c=checksum,
        )
        store.write(self._root, f"{stem}.json", header)
        for old in self._committed_stems()[_CHECKPOINTS_KEPT:]:
            self._delete(old)

    def _read(self, stem: str) -> Checkpoint:
        header = store.read(self._root, f"{stem}.json", CheckpointHeader)
        data = store.read_bytes(self._root, f"{stem}.npz")
        if google_crc32c.value(data) != header.crc32c:
            raise DamagedError(self._root, f"{stem}.npz", "fails its checksum")
        with np.load(io.BytesIO(data)) as archive:
            arrays = [archive[f"arr_{number}"] for number in range(len(archive.files))]
        count = header.variables
        return Checkpoint(header.position, header.names, arrays[:count], arrays[count:])

    def _delete(self, stem: str) -> None:
        for suffix in (".json", ".npz") if self._writes else ():
            storage.delete(storage.join(self._root, stem + suffix))
        if self._writes:
            storage.delete_if_empty(storage.join(self._root, stem.rpartition("/")[0]))
