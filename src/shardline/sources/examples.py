"""The examples table: one Arrow row per file, from a scan's listing to a dataset's index.

In memory, ids are 16 bytes, repeated text is coded, and numbers are as narrow as their values
allow: about 45 bytes a row besides its path. Stored, every column has its plain type.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardline import machine
from shardline.records import tables
from shardline.records.datasets import Outcome
from shardline.sources import columnar
from shardline.sources.columnar import DIGEST, Coded, Digests, Mask, Rows
from shardline.sources.example import Example, with_row

_OWN = Example._fields[:-1]
_STORED = [name for name in _OWN if name != "stamp"]
_NUMBERS = ("size", "offset", "row", "width", "height", "phash")
_STORED_TYPES = {"location": pa.binary(), "stamp": DIGEST, **dict.fromkeys(_NUMBERS, pa.int64())}


@dataclass(frozen=True)
class Examples:
    """A column for each field of `Example`, and then the user's own. Changes give a new table."""

    columns: dict[str, pa.Array]

    @classmethod
    def collect(cls, rows: Iterable[Example], user_titles: Sequence[str] = ()) -> Self:
        """Holds only a batch of the rows as Python objects at a time."""
        names = [*_OWN, *_free_names(user_titles)]

        def as_batch(batch: list[Example]) -> pa.RecordBatch:
            *own, user_values = zip(*batch, strict=True) if batch else [()] * len(Example._fields)
            theirs = ([row[at] for row in user_values] for at in range(len(user_titles)))
            pairs = zip(names, (*own, *theirs), strict=True)
            return pa.record_batch({name: _as_array(name, values) for name, values in pairs})

        def batches() -> Iterator[pa.RecordBatch]:
            yield as_batch([])
            yield from map(as_batch, machine.batched(rows, tables.BATCH_ROWS))

        with machine.without_collecting():
            return cls._from_batches(batches())

    @classmethod
    def read(cls, root: str, file: str, data: bytes | None = None) -> Self:
        """A stored table."""
        return cls._from_batches(tables.batches(root, file, _STORED, data))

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
            columns[name] = _joined(name, parts.pop(name))
            pa.default_memory_pool().release_unused()
        return cls(columns)

    def encode(self, order: Rows | None = None) -> bytes:
        """The bytes of its Parquet file, with the rows in this order."""
        names = [*_STORED, *self.user_columns]
        schema = pa.schema([(name, _stored_type(name)) for name in names])
        parts = (pa.table([part.plain(n) for n in names], schema) for part in self.batches(order))
        return tables.encode(schema, parts)

    def __len__(self) -> int:
        return len(self.columns["path"])

    def __iter__(self) -> Iterator[Example]:
        for part in self.batches():
            defaults = Example._field_defaults
            own = (part.values(n) if n in part.columns else [defaults[n]] * len(part) for n in _OWN)
            theirs = list(zip(*map(part.values, self.user_columns), strict=True))
            yield from map(Example._make, zip(*own, theirs or [()] * len(part), strict=True))

    @property
    def user_columns(self) -> list[str]:
        """The names of the columns that came from the user's label file."""
        return [name for name in self.columns if name not in _OWN]

    def take(self, rows: Rows | Mask) -> Self:
        """A copy of some rows."""
        chosen = pa.array(np.flatnonzero(rows) if rows.dtype == bool else rows)
        return type(self)({name: column.take(chosen) for name, column in self.columns.items()})

    def with_ids(self, ids: Iterable[str]) -> Self:
        """A copy of the rows of these images."""
        return self.take(np.isin(self.digests("id"), columnar.parse_ids(list(ids))))

    def by_id(self) -> Self:
        """A copy in order of id."""
        return self.take(columnar.sorting_order(self.digests("id")))

    def batches(self, rows: Rows | None = None) -> Iterator[Self]:
        """All rows, or these in this order, a bounded number at a time."""
        step = tables.BATCH_ROWS
        for start in range(0, len(self if rows is None else rows), step):
            if rows is None:
                yield type(self)(
                    {n: column.slice(start, step) for n, column in self.columns.items()}
                )
            else:
                yield self.take(rows[start : start + step])

    def only(self, *names: str) -> Self:
        """Without the other columns, so that taking rows copies less. `path` always stays."""
        return type(self)({name: self.columns[name] for name in ("path", *names)})

    def plain(self, name: str) -> pa.Array:
        """A column as it is stored."""
        if name == "id":
            return columnar.format_ids(self.digests("id"))
        return self.columns[name].cast(_stored_type(name))

    def values(self, name: str) -> list[Any]:
        """A column as Python objects."""
        column = self.columns[name]
        if pa.types.is_dictionary(column.type) and len(column.dictionary) <= len(column):
            codes, values = self.coded(name)
            return list(map(values.__getitem__, codes.tolist()))
        return list(self.plain(name).to_numpy(zero_copy_only=False).tolist())

    def digests(self, name: str) -> Digests:
        """The column `id` or `stamp`."""
        return columnar.digests(self.columns[name])

    def numbers(self, name: str) -> Rows:
        """A column of numbers, in a type that may be too narrow for arithmetic."""
        return np.asarray(self.columns[name].to_numpy())

    def coded(self, name: str) -> Coded:
        """A column of text other than `path` and `id`."""
        column = self.columns[name]
        return Coded(column.indices.to_numpy(), column.dictionary.to_pylist())

    def where(self, name: str, *values: object) -> Mask:
        """The rows in which a column of text has one of these values."""
        return self.coded(name).where(*values)

    def by_path(self, function: Callable[[str], object]) -> Coded:
        """What a function says of each path. It should give few distinct values."""
        codes: dict[object, int] = {}
        parts = (
            np.array(
                [codes.setdefault(function(p), len(codes)) for p in part.values("path")], np.int32
            )
            for part in self.only().batches()
        )
        return Coded(columnar.narrow(np.concatenate([np.empty(0, np.int32), *parts])), list(codes))

    def matching(self, pattern: str) -> Mask:
        """The rows in whose path an RE2 expression is found, in any case. It is quick."""
        return np.asarray(pc.match_substring_regex(self.columns["path"], pattern, ignore_case=True))

    def without(self, name: str) -> Self:
        """Drops a column that has served its purpose."""
        return type(self)({other: v for other, v in self.columns.items() if other != name})

    def with_column(self, name: str, column: Coded | Rows | Digests) -> Self:
        """Replaces a column."""
        if isinstance(column, Coded):
            array = column.to_arrow(_stored_type(name))
        elif name == "id":
            array = columnar.from_digests(np.asarray(column))
        else:
            array = pa.array(columnar.narrow(np.asarray(column)))
        return type(self)(self.columns | {name: array})

    def with_text(self, name: str, rows: Rows, texts: str | Sequence[str]) -> Self:
        """Sets these rows of a column to one text, or to one each."""
        codes, values = self.coded(name)
        added = [texts] if isinstance(texts, str) else list(texts)
        codes = codes.astype(np.int32)
        codes[rows] = len(values) + np.arange(len(added))
        return self.with_column(name, Coded(codes, values + added))

    def settled(self, rows: Rows, outcome: Outcome, reasons: str | Sequence[str]) -> Self:
        """Decides the fate of these rows, for one reason or for one each."""
        if not len(rows):
            return self
        each = [reasons] * len(rows) if isinstance(reasons, str) else reasons
        texts = list(map(with_row, each, self.numbers("row")[rows].tolist()))
        return self.with_text("outcome", rows, outcome).with_text("reason", rows, texts)


def _stored_type(name: str) -> pa.DataType:
    return _STORED_TYPES.get(name, pa.string())


def _as_array(name: str, values: Sequence[Any]) -> pa.Array:
    if values and values[0] is values[-1] and values.count(values[0]) == len(values):
        return pa.repeat(pa.scalar(values[0], _stored_type(name)), len(values))  # As most are.
    return pa.array(values, _stored_type(name))


def _free_names(titles: Sequence[str]) -> list[str]:
    """A user's column keeps its title, with `user_` before it if that is taken."""
    names: list[str] = []
    for title in titles:
        while title in _OWN or title in names:
            title = f"user_{title}"
        names.append(title)
    return names


def _compact(name: str, column: pa.Array) -> Any:
    if name == "id":
        return columnar.from_digests(columnar.ids_of(column))
    if name in _NUMBERS:
        return columnar.narrow(column.to_numpy()).copy()
    return column if name == "stamp" else column.dictionary_encode()


def _joined(name: str, parts: list[Any]) -> pa.Array:
    if name in _NUMBERS:
        return pa.array(np.concatenate(parts))
    whole = pa.concat_arrays(parts)
    if name in ("id", "stamp"):
        return whole
    codes = columnar.narrow(whole.indices.to_numpy())
    return pa.DictionaryArray.from_arrays(codes, whole.dictionary, safe=False)
