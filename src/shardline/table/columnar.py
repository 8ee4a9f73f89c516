"""Compact Arrow columns, and their NumPy views."""

import binascii
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

Rows = npt.NDArray[np.integer[Any]]
"""Positions in a table."""
Mask = npt.NDArray[np.bool_]
Digests = npt.NDArray[np.bytes_]
"""16 bytes each. All zeros stands for none."""

DIGEST = pa.binary(16)
_NO_ID = "0" * 32


class Coded(NamedTuple):
    """A column of few distinct values: row `n` has `values[codes[n]]`. Some may be unused."""

    codes: Rows
    values: list[Any]

    def where(self, *wanted: object) -> Mask:
        """The rows that have one of these values."""
        chosen = set(wanted)
        return np.array([value in chosen for value in self.values], bool)[self.codes]

    def numbered(self, names: Sequence[str]) -> Rows:
        """Each row's position in `names`, or -1."""
        numbers = {name: number for number, name in enumerate(names)}
        table = np.array([numbers.get(value, -1) for value in self.values], np.int32)
        return narrow(table)[self.codes]

    def counts(self, rows: Rows | Mask | slice = slice(None)) -> dict[Any, int]:
        """How many of these rows have each value that occurs among them."""
        counted = np.bincount(self.codes[rows], minlength=len(self.values))
        return {self.values[code]: int(counted[code]) for code in np.flatnonzero(counted)}

    def to_arrow(self, kind: pa.DataType) -> pa.Array:
        """With each value once, however often `values` repeats it."""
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
        """All that were added, without a copy."""
        buffers = map(pa.py_buffer, (self._offsets, self._data))
        return pa.LargeStringArray.from_buffers(len(self._offsets) // 8 - 1, *buffers)


def narrow(numbers: Rows) -> Rows:
    """In the smallest signed type that holds them."""
    largest = max(int(numbers.max(initial=0)), ~int(numbers.min(initial=0)))
    return numbers.astype(np.min_scalar_type(~largest), copy=False)


def digests(column: pa.Array) -> Digests:
    """A view of a column of `DIGEST`."""
    if not len(column):
        return np.empty(0, "S16")
    return np.frombuffer(column.buffers()[1], "S16", len(column), 16 * column.offset)


def from_digests(values: Digests) -> pa.Array:
    """The inverse of `digests`."""
    data = pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))
    return pa.Array.from_buffers(DIGEST, len(values), [None, data])


def parse_ids(ids: Sequence[str]) -> Digests:
    """From hexadecimal, or the empty string."""
    return np.frombuffer(bytes.fromhex("".join(id or _NO_ID for id in ids)), "S16")


def ids_of(column: pa.Array | pa.ChunkedArray) -> Digests:
    """`parse_ids` for a column of text."""
    texts = pc.if_else(pc.equal(column, ""), _NO_ID, column).cast(pa.binary(32))
    texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    start = 32 * texts.offset
    digits = texts.buffers()[1][start : start + 32 * len(texts)] if len(texts) else b""
    return np.frombuffer(binascii.unhexlify(digits), "S16")


def format_ids(values: Digests) -> pa.Array:
    """The inverse of `parse_ids`."""
    offsets = pa.py_buffer(np.arange(0, 32 * len(values) + 1, 32, dtype=np.int32))
    text = pa.StringArray.from_buffers(
        len(values), offsets, pa.py_buffer(values.tobytes().hex().encode())
    )
    return pc.if_else(pc.equal(text, _NO_ID), "", text)


def sorting_order(values: Digests) -> Rows:
    """A stable `argsort`, several times faster than comparing them as bytes."""
    halves = values.view(">u8").reshape(-1, 2)
    return narrow(np.lexsort((halves[:, 1], halves[:, 0])))


def positions(ordered: Digests, wanted: Digests) -> Rows:
    """Where each wanted value is in a sorted array, or -1."""
    if not len(ordered):
        return np.full(len(wanted), -1)
    places = np.minimum(np.searchsorted(ordered, wanted), len(ordered) - 1)
    return np.where(ordered[places] == wanted, places, -1)
