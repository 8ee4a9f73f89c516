"""Reads and writes records as JSON files of a root. A file's name is relative to the root."""

import contextlib
import json
from collections.abc import Mapping
from typing import TypeVar

import pydantic

from shardline import storage
from shardline.errors import DamagedError, InputError, MissingError
from shardline.records import migrations
from shardline.records.base import FORMAT, Stored
from shardline.storage import seals

Kind = TypeVar("Kind", bound=Stored)

SPARES = "cache/spares"
"""Holds a second copy of each small record that nothing else could rebuild."""


def check_format(version: object, root: str, file: str) -> None:
    """Refuses a file that a later release wrote."""
    if not isinstance(version, int) or version < 1:
        raise DamagedError(root, file, "has no format number")
    if version > FORMAT:
        raise InputError(
            f"{storage.join(root, file)} has format {version}, and this Shardline reads up to "
            f"{FORMAT}. Upgrade Shardline to open it."
        )


def read_bytes(root: str, file: str) -> bytes:
    """The bytes of a file that must be there."""
    try:
        return storage.read(storage.join(root, file))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise MissingError(root, file) from None


def read_json(root: str, file: str, *, check_seal: bool = True) -> dict[str, pydantic.JsonValue]:
    """A file's keys as they stand, for records whose shape is not yet known."""
    data = read_bytes(root, file)
    try:
        values = json.loads(data)
    except ValueError:
        raise DamagedError(root, file, "is cut short, or is not JSON") from None
    if not isinstance(values, dict):
        raise DamagedError(root, file, "is not a record")
    if check_seal and not seals.is_intact(data):
        spare = storage.join(root, spare_of(file))
        if not migrations.record_predates_seals(file, values, spare):
            raise DamagedError(root, file, "fails its checksum")
    values.pop("checksum", None)
    check_format(values.get("format"), root, file)
    return values


def parse(values: migrations.Values, kind: type[Kind], root: str, file: str) -> Kind:
    """Checks what `read_json` gave against a schema."""
    try:
        return kind.model_validate(migrations.upgraded(kind.__name__, values, root, file))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where, why = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise DamagedError(root, file, f"has a bad {where or 'record'} ({why})") from None


def read(root: str, file: str, kind: type[Kind], *, check_seal: bool = True) -> Kind:
    """Raises DamagedError unless the file is there, whole, and of this kind."""
    return parse(read_json(root, file, check_seal=check_seal), kind, root, file)


def read_if_present(root: str, file: str, kind: type[Kind]) -> Kind | None:
    """`read`, for a file that need not be there."""
    try:
        return read(root, file, kind)
    except MissingError:
        return None


def write(root: str, file: str, record: Stored, *, spare: bool = False, new: bool = False) -> None:
    """With `new`, all but one of racing writers get FileExistsError."""
    text = json.dumps({**record.model_dump(), "checksum": seals.BLANK}, indent=1, allow_nan=False)
    data = bytearray(text.encode())
    seals.seal(memoryview(data))
    (storage.create if new else storage.write)(storage.join(root, file), bytes(data))
    if spare:
        with contextlib.suppress(OSError):  # The record itself is committed.
            storage.write(storage.join(root, spare_of(file)), bytes(data))


def spare_of(file: str) -> str:
    """Where a record's second copy is."""
    return f"{SPARES}/{file}"


def require_checksums(root: str, checksums: Mapping[str, int]) -> None:
    """Raises DamagedError for the first of these files that does not have its CRC32C."""
    for file, checksum in checksums.items():
        if not storage.exists(storage.join(root, file)):
            raise MissingError(root, file)
        if storage.crc32c(storage.join(root, file)) != checksum:
            raise DamagedError(root, file, "fails its checksum")
