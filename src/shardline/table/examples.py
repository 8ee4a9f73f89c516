"""The examples table: one Arrow row per file, from a scan's listing to a dataset's index.

In memory, ids are 16 bytes, repeated text is dictionary-encoded, and integers are as narrow as
their values allow: about 45 bytes a row besides its path. On disk, every column has its plain type.
"""

import collections
import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardline import storage
from shardline.base import machine
from shardline.records import store
from shardline.records.datasets import Outcome, Split
from shardline.storage import local
from shardline.table import columnar, filenames
from shardline.table.columnar import DIGEST, Coded, Digests, Mask, Rows

IN_ROOT = b"root:"
"""The prefix of the `location` of an image that was unpacked into the root."""
NO_STAMP = bytes(16)
NO_LABEL, LABEL_CONFLICT, UNREADABLE = "no label", "label conflict", "unreadable"
"""Kinds of `reason`. Dataset indexes store them, so they must never be reworded."""
_LIST_SEPARATOR = "\0"
_ID_TRAILER, _TRAILER_BYTES = re.compile(rb"shardline:([0-9a-f]{32})([0-9a-f]{32})"), 74
_NUMBERS = ("size", "offset", "row", "width", "height", "phash")
_STORED_TYPES = {"location": pa.binary(), "stamp": DIGEST, **dict.fromkeys(_NUMBERS, pa.int64())}


class Example(NamedTuple):
    """One row of the examples table, as sources yield it and as iterating a table gives it.

    To save memory, rows are kept in `Examples`, and not as one Python object per file.
    """

    path: str
    """The path as the user knows it, relative to the source."""
    id: str = ""
    label: str = ""
    group: str = ""
    split: Split | Literal[""] = ""
    outcome: Outcome | Literal[""] = ""
    """What happened to the file. Empty in a listing if that depends on decoding the image."""
    reason: str = ""
    shard: str = ""
    size: int = 0
    location: bytes = b""
    """Where the file is, if not at `path` in the source. Bytes, as a name may not be UTF-8."""
    offset: int = -1
    """The byte offset of the image in a file that holds many, or -1."""
    row: int = 0
    """The number of the label file's row that named the image, or 0."""
    width: int = 0
    height: int = 0
    phash: int = 0
    given_split: Split | Literal[""] = ""
    """The split that the source named, if any."""
    listed_as: str = ""
    """The path as the label file writes it, if that differs from `path`."""
    placed_by: str = ""
    """The key that is hashed to choose the split, if not the id or a group from the source."""
    copy_group: str = ""
    """A key shared by images that are near-duplicates of each other."""
    before_review: str = ""
    """The source's original labels as JSON, if a review decision applies to the image."""
    stamp: bytes = NO_STAMP
    """A hash of the file's path and version, if the file must be read to compute its id.

    While the stamp stays the same, so does the id.
    """
    user_values: tuple[str, ...] = ()
    """The values in the label file's other columns."""

    @classmethod
    def from_file(cls, file: storage.FileInfo, base: str, row: int = 0) -> "Example":
        """Returns the row for a listed file, whose name is relative to `base` or is a full path."""
        path, location = filenames.printable(file.name), b""
        if file.name.startswith(("/", *storage.SCHEMES)):
            location = os.fsencode(file.name)
        elif path != file.name:
            location = os.fsencode(storage.join(base, file.name))
        is_known = file.md5 and (row or filenames.named_as_image(path))
        stamp = NO_STAMP if is_known else _stamp(path, file.version)
        return cls(path, file.md5, size=file.size, location=location, row=row, stamp=stamp)

    def with_outcome(self, outcome: Outcome, reason: str) -> "Example":
        """Returns a copy with this outcome and reason."""
        return self._replace(outcome=outcome, reason=with_row(reason, self.row))

    def reason_parts(self) -> tuple[str, str]:
        """Returns the kind of its reason, such as `UNREADABLE`, and the details that follow."""
        kind, _, details = self.reason.removeprefix(with_row("", self.row)).partition(": ")
        return kind, details

    def must_be_image(self) -> bool:
        """Returns whether the file has an image extension, or a label file lists it as an image."""
        return bool(self.row or filenames.named_as_image(self.path))

    def file(self, base: str, root: str) -> str:
        """Returns the full path of the file that holds the image. `path` is relative to `base`."""
        if self.location.startswith(IN_ROOT):
            return storage.join(root, self.location.removeprefix(IN_ROOT).decode())
        return os.fsdecode(self.location) or storage.join(base, self.path)

    def read(self, base: str, root: str) -> bytes:
        """Returns the image's current bytes, without checking that they match its id."""
        place = () if self.offset < 0 else (self.offset, self.size)
        return storage.read(self.file(base, root), *place)

    def read_original(self, base: str, root: str) -> bytes:
        """Returns the bytes that the scan saw. Raises OSError if they are gone or have changed."""
        data = self.read(base, root)
        is_same = self._has_same_stamp(self.file(base, root)) or content_id(data) == self.id
        if not is_same and md5_of(data) != self.id:  # A bucket's listing knows only the MD5.
            raise OSError(0, "it changed after the scan")
        return data

    def _has_same_stamp(self, file: str) -> bool:
        """Returns whether a local file is unchanged, by its stamp. Always false for a remote one.

        A `stat` is faster than hashing again on a disk, but not in a bucket.
        """
        if self.stamp == NO_STAMP or storage.is_remote(file):
            return False
        now = storage.stat(file)
        return now is not None and _stamp(self.path, now.version) == self.stamp


def encode_labels(names: Sequence[str] | None) -> str:
    """Encodes the labels that a source gives one image as a string, before the task is known.

    `names` is None for an unlabelled image, and an empty list for one that no label applies to.
    """
    if names is None:
        return ""
    distinct = list(dict.fromkeys(map(filenames.class_name, names)))
    return distinct[0] if len(distinct) == 1 else _LIST_SEPARATOR + _LIST_SEPARATOR.join(distinct)


def decode_labels(label: str) -> list[str] | None:
    """Decodes a label string into its class names. The inverse of `encode_labels`."""
    if label.startswith(_LIST_SEPARATOR):
        return list(filter(None, label.split(_LIST_SEPARATOR)))
    return [label] if label else None


def with_row(reason: str, row: int) -> str:
    """Returns a reason prefixed with the label file's row number, if there is one."""
    return f"row {row}: {reason}" if row else reason


def md5_of(data: bytes) -> str:
    """Returns the MD5 of some bytes, in hexadecimal."""
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


def content_id(data: bytes) -> str:
    """Returns an image's id: the MD5 of its bytes, or of those of the file that it is a copy of.

    Cloud Storage listings include the MD5, so most objects are identified without being read.
    """
    match = _ID_TRAILER.fullmatch(data[-_TRAILER_BYTES:])
    is_intact = match and match[2].decode() == md5_of(data[:-32])
    return match[1].decode() if match and is_intact else md5_of(data)


def with_id(copy: bytes, id: str) -> bytes:
    """Returns a JPEG or PNG file whose `content_id` is `id`, by adding a trailer if need be.

    So a copy without metadata is still known for the same image. Decoders ignore the trailer.
    """
    if md5_of(copy) == id:
        return copy
    marked = copy + f"shardline:{id}".encode()
    return marked + md5_of(marked).encode()


def _stamp(path: str, version: str) -> bytes:
    if not local.is_settled(version):
        return secrets.token_bytes(16)
    return hashlib.blake2b(f"{path}\0{version}".encode(), digest_size=16).digest()


_BUILT_IN_COLUMNS = Example._fields[:-1]
_STORED = [name for name in _BUILT_IN_COLUMNS if name != "stamp"]


@dataclass(frozen=True)
class Examples:
    """An immutable table with a column for each field of `Example`, and then the user's columns."""

    columns: dict[str, pa.Array]

    @classmethod
    def collect(cls, rows: Iterable[Example], user_titles: Sequence[str] = ()) -> Self:
        """Builds a table from rows, holding only one batch as Python objects at a time."""
        names = [*_BUILT_IN_COLUMNS, *_user_column_names(user_titles)]

        def as_batch(batch: list[Example]) -> pa.RecordBatch:
            *own, user_values = zip(*batch, strict=True) if batch else [()] * len(Example._fields)
            theirs = ([row[at] for row in user_values] for at in range(len(user_titles)))
            pairs = zip(names, (*own, *theirs), strict=True)
            return pa.record_batch({name: _as_array(name, values) for name, values in pairs})

        def batches() -> Iterator[pa.RecordBatch]:
            yield as_batch([])
            yield from map(as_batch, machine.batched(rows, store.BATCH_ROWS))

        with machine.gc_disabled():
            return cls._from_batches(batches())

    @classmethod
    def read(cls, root: str, file: str, data: bytes | None = None) -> Self:
        """Reads a stored table from `file` in the root, or from its bytes if `data` is given."""
        return cls._from_batches(store.table_batches(root, file, _STORED, data))

    @classmethod
    def _from_batches(cls, batches: Iterable[pa.RecordBatch]) -> Self:
        paths, parts = columnar.Texts(), collections.defaultdict(list)
        for batch in batches:
            for name, column in zip(batch.schema.names, batch.columns, strict=True):
                if name == "path":
                    paths.append(column)
                else:
                    parts[name].append(_compact(name, column))
        columns = {"path": paths.joined()}
        for name in list(parts):  # One at a time, so that only one is ever held twice.
            columns[name] = _concatenate(name, parts.pop(name))
            pa.default_memory_pool().release_unused()
        return cls(columns)

    def encode(self, order: Rows | None = None) -> bytes:
        """Returns the table as the bytes of a Parquet file, with the rows in `order` if given."""
        names = [*_STORED, *self.columns.keys() & {"stamp"}, *self.user_columns]
        schema = pa.schema([(name, _stored_type(name)) for name in names])
        parts = (pa.table([part.plain(n) for n in names], schema) for part in self.batches(order))
        return store.encode_table(schema, parts)

    def __len__(self) -> int:
        return len(self.columns["path"])

    def __iter__(self) -> Iterator[Example]:
        for part in self.batches():
            defaults = Example._field_defaults
            own = (
                part.values(n) if n in part.columns else [defaults[n]] * len(part)
                for n in _BUILT_IN_COLUMNS
            )
            theirs = list(zip(*map(part.values, self.user_columns), strict=True))
            yield from map(Example._make, zip(*own, theirs or [()] * len(part), strict=True))

    @property
    def user_columns(self) -> list[str]:
        """The names of the columns that came from the user's label file."""
        return [name for name in self.columns if name not in _BUILT_IN_COLUMNS]

    def take(self, rows: Rows | Mask) -> Self:
        """Returns a copy of the rows selected by indices or by a mask."""
        chosen = pa.array(np.flatnonzero(rows) if rows.dtype == bool else rows)
        return type(self)({name: column.take(chosen) for name, column in self.columns.items()})

    def extended(self, rows: Sequence[Example]) -> Self:
        """Returns the table with these rows appended. Their user columns are left blank."""
        if not rows:
            return self
        blank = ("",) * len(self.user_columns)
        more = self.collect((row._replace(user_values=blank) for row in rows), self.user_columns)
        return self._from_batches(
            pa.record_batch({name: part.plain(name) for name in self.columns})
            for table in (self, more)
            for part in table.batches()
        )

    def with_ids(self, ids: Iterable[str]) -> Self:
        """Returns a copy of the rows that have one of these ids."""
        return self.take(np.isin(self.digests("id"), columnar.parse_ids(list(ids))))

    def written(self) -> Self:
        """Returns a copy of the rows of an index whose images are in a shard."""
        return self.take(self.where("outcome", "written"))

    def by_id(self) -> Self:
        """Returns a copy sorted by id."""
        return self.take(columnar.sorting_order(self.digests("id")))

    def batches(self, rows: Rows | None = None) -> Iterator[Self]:
        """Yields tables of bounded size, covering all rows, or `rows` in the order given."""
        step = store.BATCH_ROWS
        for start in range(0, len(self if rows is None else rows), step):
            if rows is None:
                yield type(self)(
                    {n: column.slice(start, step) for n, column in self.columns.items()}
                )
            else:
                yield self.take(rows[start : start + step])

    def only(self, *names: str) -> Self:
        """Returns a table of just `path` and these columns, so that taking rows copies less."""
        return type(self)({name: self.columns[name] for name in ("path", *names)})

    def plain(self, name: str) -> pa.Array:
        """Returns a column as an Arrow array of its stored type."""
        if name == "id":
            return columnar.format_ids(self.digests("id"))
        return self.columns[name].cast(_stored_type(name))

    def values(self, name: str) -> list[Any]:
        """Returns a column as a list of Python objects."""
        column = self.columns[name]
        if pa.types.is_dictionary(column.type) and len(column.dictionary) <= len(column):
            codes, values = self.coded(name)
            return list(map(values.__getitem__, codes.tolist()))
        return list(self.plain(name).to_numpy(zero_copy_only=False).tolist())

    def digests(self, name: str) -> Digests:
        """Returns the column `id` or `stamp` as an array of 16-byte digests."""
        return columnar.digests(self.columns[name])

    def numbers(self, name: str) -> Rows:
        """Returns an integer column, in a type that may be too narrow for arithmetic."""
        return np.asarray(self.columns[name].to_numpy())

    def coded(self, name: str) -> Coded:
        """Returns a text column other than `path` and `id` as codes and their values."""
        column = self.columns[name]
        return Coded(column.indices.to_numpy(), column.dictionary.to_pylist())

    def where(self, name: str, *values: object) -> Mask:
        """Returns a mask of the rows in which a text column has one of these values."""
        return self.coded(name).where(*values)

    def by_path(self, function: Callable[[str], object]) -> Coded:
        """Applies a function to each path. The function should give few distinct values."""
        codes: dict[object, int] = {}
        parts = (
            np.array(
                [codes.setdefault(function(p), len(codes)) for p in part.values("path")], np.int32
            )
            for part in self.only().batches()
        )
        return Coded(columnar.narrow(np.concatenate([np.empty(0, np.int32), *parts])), list(codes))

    def matching(self, pattern: str) -> Mask:
        """Returns a mask of the paths that contain an RE2 pattern, ignoring case. Vectorised."""
        return np.asarray(pc.match_substring_regex(self.columns["path"], pattern, ignore_case=True))

    def folders(self) -> Coded:
        """Returns each file's folder, which is empty at the top. Vectorised."""
        paths = pc.replace_substring_regex(self.columns["path"], r"(?s)(?:^|/)[^/]*$", "")
        coded = pc.dictionary_encode(paths)
        return Coded(coded.indices.to_numpy(), coded.dictionary.to_pylist())

    def stems(self) -> pa.Array:
        """Returns each file's name without its folders and its extension. Vectorised."""
        parts = pc.split_pattern(self.columns["path"], "/", max_splits=1, reverse=True)
        names = parts.values.take(parts.offsets.to_numpy()[1:] - 1)
        return pc.list_element(pc.split_pattern(names, ".", max_splits=1, reverse=True), 0)

    def without(self, name: str) -> Self:
        """Returns the table without this column."""
        return type(self)({other: v for other, v in self.columns.items() if other != name})

    def with_column(self, name: str, column: Coded | Rows | Digests) -> Self:
        """Returns the table with this column replaced."""
        if isinstance(column, Coded):
            array = column.to_arrow(_stored_type(name))
        elif name in ("id", "stamp"):
            array = columnar.from_digests(np.asarray(column))
        else:
            array = pa.array(columnar.narrow(np.asarray(column)))
        return type(self)(self.columns | {name: array})

    def with_text(self, name: str, rows: Rows, texts: str | Sequence[str]) -> Self:
        """Returns the table with these rows of a column set to one text, or to one text each."""
        codes, values = self.coded(name)
        added = [texts] if isinstance(texts, str) else list(texts)
        codes = codes.astype(np.int32)
        codes[rows] = len(values) + np.arange(len(added))
        return self.with_column(name, Coded(codes, values + added))

    def with_outcome(self, rows: Rows, outcome: Outcome, reasons: str | Sequence[str]) -> Self:
        """Returns the table with an outcome set on these rows, and one reason or one for each."""
        if not len(rows):
            return self
        each = [reasons] * len(rows) if isinstance(reasons, str) else reasons
        texts = list(map(with_row, each, self.numbers("row")[rows].tolist()))
        return self.with_text("outcome", rows, outcome).with_text("reason", rows, texts)


def _stored_type(name: str) -> pa.DataType:
    return _STORED_TYPES.get(name, pa.string())


def _as_array(name: str, values: Sequence[Any]) -> pa.Array:
    if values and values[0] is values[-1] and values.count(values[0]) == len(values):
        return pa.repeat(
            pa.scalar(values[0], _stored_type(name)), len(values)
        )  # A constant column.
    return pa.array(values, _stored_type(name))


def _user_column_names(titles: Sequence[str]) -> list[str]:
    """Returns the names of the user's columns: each title, prefixed with `user_` if it is taken."""
    names: list[str] = []
    for title in titles:
        while title in _BUILT_IN_COLUMNS or title in names:
            title = f"user_{title}"
        names.append(title)
    return names


def _compact(name: str, column: pa.Array) -> Any:
    if name == "id":
        return columnar.from_digests(columnar.ids_of(column))
    if name in _NUMBERS:
        return columnar.narrow(column.to_numpy()).copy()
    return column if name == "stamp" else column.dictionary_encode()


def _concatenate(name: str, parts: list[Any]) -> pa.Array:
    if name in _NUMBERS:
        return pa.array(np.concatenate(parts))
    whole = pa.concat_arrays(parts)
    if name in ("id", "stamp"):
        return whole
    codes = columnar.narrow(whole.indices.to_numpy())
    return pa.DictionaryArray.from_arrays(codes, whole.dictionary, safe=False)
