"""What a root already holds of the wanted images, going by the receipts of its shards."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardline import machine, storage
from shardline.datasets import shards
from shardline.datasets.images import Images
from shardline.errors import DamagedError
from shardline.records.datasets import Preprocessing, Shard
from shardline.sources import columnar
from shardline.sources.columnar import Rows
from shardline.sources.examples import Examples

MEASURES = ("width", "height", "phash")
"""The columns of the examples that only decoding can fill."""


class Kept(NamedTuple):
    """A shard in which every record is still exact."""

    images: Rows
    pixels: int


class Inventory:
    """Arrays are by image number. Where shards overlap, the first that is added wins."""

    def __init__(self, root: str, examples: Examples, images: Images, class_numbers: Rows) -> None:
        self._root, self._images, self._class_numbers = root, images, class_numbers
        self._examples = examples.only("label", "split")
        self._is_claimed = images.is_conflicted.copy()
        self.whole: dict[Shard, Kept] = {}
        self.damaged: dict[str, Rows] = {}
        """By path, the images of shards that would be exact if their file were whole."""
        self.is_judged = np.zeros(len(images), bool)
        """Whether an image has been through the decoder."""
        self.problems: dict[int, str] = {}
        """Why those failed that did."""
        self.measures = {name: np.zeros(len(images), np.int64) for name in MEASURES}
        self.bits = np.zeros(len(images), np.int8)
        """In use in each 16-bit file, where a receipt says."""
        self.shard_paths = [""]
        self.copy_from = np.zeros(len(images), np.int32)
        """The place in `shard_paths` of a shard that holds the image's record; 0 if none does."""
        self.offsets = np.zeros(len(images), np.int64)
        self.sizes = np.zeros(len(images), np.int32)

    def add_stored(self, preprocessing: Preprocessing, preferred: list[str], budget: int) -> None:
        """Adds the shards in `preferred`, and then the others, newest first."""
        paths = _committed(self._root, preprocessing, preferred)
        for path, receipt in zip(paths, machine.in_threads(self._read, paths, 2), strict=True):
            if receipt is not None:
                self._add_verdicts(receipt, budget)
                self._add_records(path, shards.held(receipt), path in preferred)

    def _read(self, path: str) -> pa.Table | None:
        try:
            return shards.read_receipt(self._root, path)
        except DamagedError:  # Its images are then decoded again.
            return None

    def _numbers(self, receipt: pa.Table) -> Rows:
        return self._images.find(columnar.ids_of(receipt["id"]))

    def _add_verdicts(self, receipt: pa.Table, budget: int) -> None:
        numbers, needed = self._numbers(receipt), receipt["needed_bytes"].to_numpy()
        is_final = (needed == 0) | (needed > budget)
        problems = np.array(receipt["problem"].to_pylist(), object)
        # That an image once fitted the budget outweighs that it once did not.
        for at in np.flatnonzero((numbers >= 0) & is_final & (problems != "")):
            if not self.is_judged[numbers[at]]:
                self.problems[int(numbers[at])] = problems[at]
        is_good = (numbers >= 0) & (problems == "")
        for number in self.problems.keys() & set(numbers[is_good].tolist()):
            del self.problems[number]
        self.is_judged[numbers[(numbers >= 0) & is_final]] = True
        np.maximum.at(self.bits, numbers[is_good], np.int8(receipt["bits"].to_numpy()[is_good]))
        for name, values in self.measures.items():
            values[numbers[is_good]] = receipt[name].to_numpy()[is_good]

    def _add_records(self, path: str, held: pa.Table, is_preferred: bool) -> None:
        numbers = self._numbers(held)
        is_new = (numbers >= 0) & (self.copy_from[numbers] == 0)
        is_exact = self._is_exact(held, numbers)
        if not is_exact and not is_new.any():
            return
        shard = shards.describe(path, held)
        is_damaged = bool(shards.damage(self._root, shard))
        if is_exact and (is_preferred or not is_damaged):
            self._is_claimed[numbers] = True
            if is_damaged:
                self.damaged[path] = numbers
            else:
                self.whole[shard] = Kept(
                    columnar.narrow(numbers), int(held["pixels"].to_numpy().sum())
                )
        if not is_damaged:
            self.copy_from[numbers[is_new]] = len(self.shard_paths)
            self.offsets[numbers[is_new]] = held["offset"].to_numpy()[is_new]
            self.sizes[numbers[is_new]] = held["size"].to_numpy()[is_new]
            self.shard_paths.append(path)

    def _is_exact(self, held: pa.Table, numbers: Rows) -> bool:
        if not len(numbers) or (numbers < 0).any() or self._is_claimed[numbers].any():
            return False
        now = self._examples.take(self._images.rows[numbers])
        return np.array_equal(held["number"].to_numpy(), self._class_numbers[numbers]) and all(
            held[name].combine_chunks().equals(now.plain(name))
            for name in ("path", "label", "split")
        )


def _committed(root: str, preprocessing: Preprocessing, preferred: list[str]) -> list[str]:
    folder = shards.folder(preprocessing)
    written = {
        f"{folder}/{file.name.removesuffix(shards.RECEIPT_SUFFIX)}{shards.SUFFIX}": file.modified
        for file in storage.walk(storage.join(root, folder))
        if file.name.endswith(shards.RECEIPT_SUFFIX)
    }
    others = sorted(written, key=lambda path: (-written[path], path))
    return [path for path in dict.fromkeys([*preferred, *others]) if path in written]
