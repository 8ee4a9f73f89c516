"""Finds the images that `forget` was asked to erase, and their near-duplicates."""

import contextlib
import itertools
import os
import posixpath
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError, first_few
from shardline.datasets import dataset as datasets
from shardline.datasets import stored_images
from shardline.datasets.dataset import Dataset
from shardline.datasets.decision_log import Decisions
from shardline.erasing import from_reviews
from shardline.imaging import decoding, likeness
from shardline.records.datasets import Preprocessing, Reading
from shardline.registry import removals
from shardline.settings import Data
from shardline.table import columnar, filenames
from shardline.table.columnar import Mask
from shardline.table.examples import Examples, content_id

_HASH_DISTANCE = 8


class _Picture(NamedTuple):
    id: str
    phash: int
    read: Callable[[], bytes]
    """Returns the image as a shard would hold it."""


@dataclass
class Selection:
    """The images to erase."""

    ids: set[str] = field(default_factory=set)
    paths: set[str] = field(default_factory=set)
    """The paths of the selected files that have no id, such as those without a label."""
    values: set[str] = field(default_factory=set)
    """The values that selected them in the user's columns."""
    near_duplicates: set[str] = field(default_factory=set)
    """Those of `ids` that were added for looking the same as a selected image."""


class Selector:
    """Selects images from all datasets, captures and decisions of a root."""

    def __init__(self, root: str) -> None:
        self._root, self.selection = root, Selection()
        self._indexes = [(dataset, dataset.index()) for dataset in datasets.stored(root)]
        self.copies = list(from_reviews.copies(root))
        entries = Decisions(root).entries.values()
        self._named = [(d.image, d.path) for entry in entries for d in entry.decisions]
        self._named += [(copy.id, copy.name) for copy in self.copies]
        self._named += [(copy.id, storage.join(root, copy.file)) for copy in self.copies]
        for row in removals.read(root) or ():
            self._named += [(row.id, row.path), (row.id, os.fsdecode(row.file))]
        self._files: dict[str, str] = {}
        """By id, the files that the user named and that still exist."""

    def add_path(self, typed: str) -> None:
        """Selects a file, or all files below a folder. Raises InputError if there is none.

        `typed` may also be a path as reports show it, a client's name for a captured image, or the
        id of an image or of an answer. The file need not exist any more.
        """
        full, shown = storage.absolute(typed), filenames.printable(typed).rstrip("/")
        files = [full] if storage.exists(full) else _images_below(full)
        ids = list(machine.in_threads(lambda file: content_id(storage.read(file)), files, 8))
        self._files |= dict(zip(ids, files, strict=True))
        is_found = bool(files)
        # A path that exists here means that file, and not another of the same name in the source.
        starts = [filenames.printable(full), *([] if files else [shown])]
        for dataset, index in self._indexes:
            is_found |= self._add_rows(index, _rows_at(dataset, index, starts))
            ids += index.with_ids([shown[:32]] if _is_id(shown) else []).values("id")
        ids += [
            id
            for id, name in self._named
            if id and (any(_is_at(name, s) for s in starts) or (_is_id(shown) and id == shown[:32]))
        ]
        if not (is_found or ids):
            raise InputError(
                f"There is no image at {typed}, and {self._root} has none that was. "
                "Nothing was erased."
            )
        self.selection.ids.update(ids)

    def add_where(self, condition: str) -> None:
        """Selects the images that have a value in a column, given as `COLUMN=VALUE`."""
        column, _, value = (part.strip() for part in condition.partition("="))
        if not (column and value):
            raise InputError(
                f"--where expects COLUMN=VALUE, such as patient=17; got {condition!r}."
            )
        known, is_found = set[str](), False
        named = [(one.manifest.reading or Reading()).group_titles or [] for one, _ in self._indexes]
        for (_, index), group_titles in zip(self._indexes, named, strict=True):
            # A dataset of an earlier release does not record them.
            titles = dict.fromkeys(["group", *(group_titles or itertools.chain(*named))], "group")
            titles |= {name.removeprefix("user_"): name for name in index.user_columns}
            titles |= {name: name for name in index.user_columns}
            known.update(titles)
            if name := titles.get(column):
                cells, wanted = index.coded(name).values, filenames.class_name(value)
                same = [cell for cell in cells if filenames.class_name(cell) == wanted]
                self.selection.values.update(same)
                is_found |= self._add_rows(index, index.where(name, *same))
        if column not in known:
            raise InputError(
                f"There is no column {column!r}. There are {first_few(sorted(known), 20)}. If it "
                f"gives the images' groups, use --where {shlex.quote(f'group={value}')}."
            )
        if not is_found:
            raise InputError(
                f"No image has {value!r} in the column {column!r}. Nothing was erased."
            )

    def _add_rows(self, index: Examples, is_chosen: Mask) -> bool:
        for id, path in zip(
            *map(index.only("id").take(is_chosen).values, ("id", "path")), strict=True
        ):
            (self.selection.ids if id else self.selection.paths).add(id or path)
        return bool(is_chosen.any())

    def add_related(self) -> None:
        """Selects the near-duplicates of the selected images, and files such as their masks."""
        before = set(self.selection.ids)
        self.selection.ids |= self._same_pictures()
        for _, index in self._indexes:
            groups = set(index.with_ids(self.selection.ids).values("copy_group")) - {""}
            self._add_rows(index, index.where("copy_group", *groups))
        self.selection.near_duplicates = self.selection.ids - before
        for _, index in self._indexes:
            stems = {_stem(path) for path in index.with_ids(self.selection.ids).values("path")}
            others = index.only().take(index.digests("id") == b"").values("path")
            self.selection.paths.update(path for path in others if _stem(path) in stems)

    def _same_pictures(self) -> set[str]:
        """Compares the selected images with the captures, and with all others if that is new.

        Within a dataset, the near-duplicates are known already.
        """
        own = {copy.id: partial(self._read_copy, copy) for copy in self.copies}
        own |= {id: partial(storage.read, file) for id, file in self._files.items()}
        for _, index in self._indexes:
            for id in index.with_ids(own).written().values("id"):
                own.pop(id, None)
        if not own:
            return set()
        loose = list(filter(None, machine.in_threads(self._picture, own.items(), machine.cores())))
        stored = list({picture.id: picture for picture in self._stored_pictures()}.values())
        found = _matches([p for p in loose if p.id in self.selection.ids], loose + stored)
        selected = self.selection.ids | found
        return found | _matches([p for p in stored if p.id in selected], loose)

    def _read_copy(self, copy: from_reviews.Copy) -> bytes:
        return copy.pixels or storage.read(storage.join(self._root, copy.file))

    def _picture(self, image: tuple[str, Callable[[], bytes]]) -> _Picture | None:
        newest = self._indexes[-1][0].preprocessing if self._indexes else None
        with contextlib.suppress(FileNotFoundError, decoding.UnreadableImage):
            small = decoding.prepare(image[1](), newest or Preprocessing.from_settings(Data()))
            return _Picture(image[0], small.phash, partial(bytes, small.encoded))
        return None

    def _stored_pictures(self) -> Iterator[_Picture]:
        access = stored_images.RandomAccess(self._root)
        for _, index in self._indexes:
            columns = map(index.written().values, ("id", "phash", "shard"))
            for id, phash, shard in zip(*columns, strict=True):
                yield _Picture(id, phash, partial(access.read, shard, id))


def _matches(selected: Sequence[_Picture], others: Sequence[_Picture]) -> set[str]:
    """Returns the ids of those `others` that show the same picture as a selected image."""
    ours, theirs = ([picture.phash for picture in side] for side in (selected, others))
    found = set()
    for first, second in zip(*likeness.close_pairs(ours, theirs, _HASH_DISTANCE), strict=True):
        pair = selected[first], others[second]
        if likeness.is_same(*(likeness.detail_vector(picture.read()) for picture in pair)):
            found.add(pair[1].id)
    return found


def _images_below(folder: str) -> list[str]:
    names = (file.name for file in storage.walk(folder) if not file.problem)
    return [storage.join(folder, name) for name in names if filenames.named_as_image(name)]


def _rows_at(dataset: Dataset, index: Examples, starts: Sequence[str]) -> Mask:
    """Marks the rows whose path, or whose full path, is one of `starts` or lies below one."""
    base, paths = storage.join(dataset.manifest.base, ""), index.columns["path"]
    found = np.zeros(len(index), bool)
    for start in starts:
        if _is_at(base.rstrip("/"), start):
            return ~found
        for name in {start, start.removeprefix(base)}:
            found |= np.asarray(
                pc.or_(
                    pc.equal(paths, pa.scalar(name, paths.type)), pc.starts_with(paths, f"{name}/")
                )
            )
        locations = index.coded("location")
        found |= locations.where(*(at for at in locations.values if _is_at(os.fsdecode(at), start)))
    return found


def _is_at(path: str, start: str) -> bool:
    return path == start or path.startswith(f"{start}/")


def _is_id(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return text[32:33] in ("", "-") and len(columnar.parse_ids([text[:32]])) == 1
    return False


def _stem(path: str) -> str:
    return posixpath.splitext(path)[0]
