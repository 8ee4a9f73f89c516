"""Compact Arrow columns, and their NumPy views."""

import binascii
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

Rows = npt.NDArray[np.integer[Any]]
"""Row indices into a table."""
Mask = npt.NDArray[np.bool_]
Digests = npt.NDArray[np.bytes_]
"""An array of 16-byte hashes. All zeros stands for a missing value."""

DIGEST = pa.binary(16)
_NO_ID = "0" * 32


class Coded(NamedTuple):
    """A dictionary-encoded column: row `n` has `values[codes[n]]`. Some values may be unused."""

    codes: Rows
    values: list[Any]

    def where(self, *wanted: object) -> Mask:
        """Returns a mask of the rows that have one of these values."""
        chosen = set(wanted)
        return np.array([value in chosen for value in self.values], bool)[self.codes]

    def numbered(self, names: Sequence[str]) -> Rows:
        """Returns the index in `names` of each row's value, or -1 if it is not there."""
        numbers = {name: number for number, name in enumerate(names)}
        table = np.array([numbers.get(value, -1) for value in self.values], np.int32)
        return narrow(table)[self.codes]

    def counts(self, rows: Rows | Mask | slice = slice(None)) -> dict[Any, int]:
        """Returns the count of each value that occurs in these rows."""
        counted = np.bincount(self.codes[rows], minlength=len(self.values))
        return {self.values[code]: int(counted[code]) for code in np.flatnonzero(counted)}

    def to_arrow(self, kind: pa.DataType) -> pa.Array:
        """Returns an Arrow dictionary array, merging any values that `values` repeats."""
        distinct = pa.array(self.values, kind).dictionary_encode()
        codes = narrow(distinct.indices.to_numpy())[self.codes]
        return pa.DictionaryArray.from_arrays(codes, distinct.dictionary, safe=False)


class Texts:
    """Joins text columns in one growing buffer. Concatenating would hold them all twice."""

    def __init__(self) -> None:
        self._data, self._offsets = bytearray(), bytearray(8)

    def append(self, column: pa.Array) -> None:
        """Adds the values of a column of strings."""
        _, ends, data = column.cast(pa.large_string()).buffers()
        offsets = np.frombuffer(ends, np.int64, len(column) + 1, 8 * column.offset)
        self._offsets += (offsets[1:] - offsets[0] + len(self._data)).tobytes()
        self._data += memoryview(data)[offsets[0] : offsets[-1]]

    def joined(self) -> pa.Array:
        """Returns all the appended values as one array, without copying them."""
        buffers = map(pa.py_buffer, (self._offsets, self._data))
        return pa.LargeStringArray.from_buffers(len(self._offsets) // 8 - 1, *buffers)


def narrow(numbers: Rows) -> Rows:
    """Returns the integers in the smallest signed type that holds them."""
    largest = max(int(numbers.max(initial=0)), ~int(numbers.min(initial=0)))
    return numbers.astype(np.min_scalar_type(~largest), copy=False)


def digests(column: pa.Array) -> Digests:
    """Returns a NumPy view of an Arrow column of type `DIGEST`."""
    if not len(column):
        return np.empty(0, "S16")
    return np.frombuffer(column.buffers()[1], "S16", len(column), 16 * column.offset)


def from_digests(values: Digests) -> pa.Array:
    """Returns an Arrow column of type `DIGEST`. The inverse of `digests`."""
    data = pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))
    return pa.Array.from_buffers(DIGEST, len(values), [None, data])


def parse_ids(ids: Sequence[str]) -> Digests:
    """Converts hexadecimal ids to digests. An empty id becomes all zeros."""
    return np.frombuffer(bytes.fromhex("".join(id or _NO_ID for id in ids)), "S16")


def ids_of(column: pa.Array | pa.ChunkedArray) -> Digests:
    """Converts an Arrow column of hexadecimal ids to digests, like `parse_ids`."""
    texts = pc.if_else(pc.equal(column, ""), _NO_ID, column).cast(pa.binary(32))
    texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    start = 32 * texts.offset
    digits = texts.buffers()[1][start : start + 32 * len(texts)] if len(texts) else b""
    return np.frombuffer(binascii.unhexlify(digits), "S16")


def format_ids(values: Digests) -> pa.Array:
    """Converts digests to an Arrow column of hexadecimal ids. The inverse of `parse_ids`."""
    offsets = pa.py_buffer(np.arange(0, 32 * len(values) + 1, 32, dtype=np.int32))
    text = pa.StringArray.from_buffers(
        len(values), offsets, pa.py_buffer(values.tobytes().hex().encode())
    )
    return pc.if_else(pc.equal(text, _NO_ID), "", text)


def sorting_order(values: Digests) -> Rows:
    """Returns a stable `argsort` of digests, several times faster than comparing them as bytes."""
    halves = values.view(">u8").reshape(-1, 2)
    return narrow(np.lexsort((halves[:, 1], halves[:, 0])))


def positions(ordered: Digests, wanted: Digests) -> Rows:
    """Returns the index of each wanted digest in the sorted array `ordered`, or -1."""
    if not len(ordered):
        return np.full(len(wanted), -1)
    places = np.minimum(np.searchsorted(ordered, wanted), len(ordered) - 1)
    return np.where(ordered[places] == wanted, places, -1)
