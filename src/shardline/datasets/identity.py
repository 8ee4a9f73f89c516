"""Gives each file its content id, reading only the files that are new or have changed."""

import contextlib

import numpy as np
import pyarrow as pa

from shardline import keys, limits, machine, progress, storage
from shardline.errors import DamagedError
from shardline.records import tables
from shardline.roots import privacy
from shardline.sources import columnar, filenames
from shardline.sources.columnar import Digests, Rows
from shardline.sources.example import Example, content_id
from shardline.sources.examples import Examples
from shardline.storage import read_ahead

_NOT_AN_IMAGE = b"\xff" * 16


def identified(examples: Examples, base: str, root: str) -> Examples:
    """Every file has its id, or its outcome where it is no image or cannot be read."""
    privacy.match_listing(root, examples, base)  # Before the root holds so much as their names.
    large = np.flatnonzero(
        examples.where("outcome", "") & (examples.numbers("size") > limits.FILE_BYTES)
    )
    large = large[np.array([file.must_be_image() for file in examples.take(large)], bool)]
    sizes = examples.numbers("size")[large].tolist()
    examples = examples.settled(
        large, "rejected", [f"unreadable: {limits.too_big(n)}" for n in sizes]
    )

    stamps = examples.digests("stamp")
    wanted = np.flatnonzero(examples.where("outcome", "") & (stamps != b""))
    if not len(wanted):
        return examples.without("stamp")
    cache = f"cache/ids-{keys.digest(base)}.parquet"
    found = _remembered(root, cache, stamps[wanted])
    problems: dict[int, str] = {}
    if len(unknown := np.flatnonzero(found == b"")):
        found[unknown], problems = _read_ids(examples, wanted[unknown], base, root)
        _remember(root, cache, stamps[wanted], found)

    others = wanted[found == _NOT_AN_IMAGE]
    ids = examples.digests("id").copy()
    ids[wanted], ids[others] = found, b""
    return (
        examples.without("stamp")
        .with_column("id", ids)
        .with_text("label", others, "")
        .with_text("split", others, "")
        .settled(others, "ignored", "not an image")
        .settled(np.array(list(problems), int), "rejected", list(problems.values()))
    )


def _remembered(root: str, cache: str, stamps: Digests) -> Digests:
    ids = np.zeros(len(stamps), "S16")
    with contextlib.suppress(DamagedError):  # Only a cache: without it, files are read again.
        table = tables.read(root, cache, ("stamp", "id"))
        known, their_ids = (columnar.digests(table[n].combine_chunks()) for n in ("stamp", "id"))
        places = columnar.positions(known, stamps)
        ids[places >= 0] = their_ids[places[places >= 0]]
    return ids


def _remember(root: str, cache: str, stamps: Digests, ids: Digests) -> None:
    order = columnar.sorting_order(stamps)
    columns = {"stamp": stamps[order], "id": ids[order]}
    tables.write(root, cache, pa.table({n: columnar.from_digests(v) for n, v in columns.items()}))


def _read_ids(
    examples: Examples, rows: Rows, base: str, root: str
) -> tuple[Digests, dict[int, str]]:
    """The ids of these rows, and by row why some could not be read."""

    def read(file: Example) -> bytes | OSError:
        try:
            return _read_id(file, file.file(base, root))
        except ConnectionError:  # An outage says nothing about the file.
            raise
        except OSError as error:
            return error

    ids, problems, at = np.zeros(len(rows), "S16"), {}, 0
    with progress.Bar("Scan", len(rows), "files") as bar:
        for files in map(list, examples.batches(rows)):
            if storage.is_remote(files[0].file(base, root)):
                results = machine.in_threads(read, files, machine.REMOTE_THREADS)
            else:
                ahead = read_ahead.in_order(files, lambda file: file.file(base, root))
                results = machine.in_threads_if_slow(read, ahead)
            for id in bar.track(results):
                if isinstance(id, OSError):
                    problems[int(rows[at])] = f"unreadable: {id.strerror}"
                else:
                    ids[at] = id
                at += 1
    return ids, problems


def _read_id(example: Example, file: str) -> bytes:
    if not example.must_be_image():
        start = storage.read(file, 0, filenames.SIGNATURE_BYTES)
        if example.size < filenames.SIGNATURE_BYTES or not filenames.starts_as_image(start):
            return _NOT_AN_IMAGE
        if example.size > limits.FILE_BYTES:
            raise OSError(0, limits.too_big(example.size))
    return bytes.fromhex(example.id or content_id(storage.read(file)))
