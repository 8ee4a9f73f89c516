"""Stored JSON documents. Each carries the version of its format."""

import hashlib
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from shardline import storage
from shardline.errors import InputError, ShardlineError

FORMAT = 1

Document = dict[str, Any]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def digest(*values: object) -> str:
    """A short name that depends only on the JSON form of the values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def check_format(version: object, path: str) -> None:
    if not isinstance(version, int):
        raise ShardlineError(f"{path} is damaged: it has no format number.")
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this Shardline reads up to {FORMAT}. "
            "Upgrade Shardline to open it."
        )


def read(path: str) -> Document:
    try:
        document = json.loads(storage.read(path))
    except ValueError as error:
        raise ShardlineError(f"{path} is damaged: {error}.") from error
    check_format(document.get("format") if isinstance(document, dict) else None, path)
    return dict(document)


def read_if_present(path: str) -> Document | None:
    try:
        return read(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def write(path: str, document: Document) -> None:
    storage.write(path, _encode(document))


def _encode(document: Document) -> bytes:
    return json.dumps({"format": FORMAT, **document}, indent=1, allow_nan=False).encode()


class Log:
    """A numbered, create-only sequence of documents, safe for racing writers."""

    def __init__(self, root: str, name: str) -> None:
        self._folder = storage.join(root, "log", name)

    def _numbers(self) -> list[int]:
        stems = (name.removesuffix(".json") for name in storage.children(self._folder))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def _path(self, number: int) -> str:
        return storage.join(self._folder, f"{number:08}.json")

    def newest_first(self) -> Iterator[Document]:
        return (read(self._path(number)) for number in reversed(self._numbers()))

    def at(self, number: int) -> Document | None:
        return read_if_present(self._path(number))

    def last(self) -> Document | None:
        return next(self.newest_first(), None)

    def append_after(self, number: int, entry: Document) -> bool:
        """Appends only if entry `number` is still the last one; 0 stands for an empty log."""
        entry = {**entry, "number": number + 1, "time": now()}
        try:
            storage.create(self._path(number + 1), _encode(entry))
        except FileExistsError:
            return False
        return True

    def append(self, entry: Document) -> None:
        """Appends, unless the last entry already says the same."""
        while True:
            last = self.last() or {"number": 0}
            if entry.items() <= last.items() or self.append_after(last["number"], entry):
                return
