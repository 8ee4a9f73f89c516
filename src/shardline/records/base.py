"""The base classes and field types of all records."""

import traceback
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue

from shardline import storage
from shardline.base.errors import InputError, ShardlineError

FORMAT = 1

_IN_ROOT = object()
RootPath = Annotated[str, _IN_ROOT]
"""A path relative to the root, so that a root can be moved."""
OptionalRootPath = Annotated[str | None, _IN_ROOT]
ONLY_IF_SET = Field(exclude_if=lambda value: value is None)
"""Annotates a field that is left out of the JSON when it is None."""


def stored_as(key: str) -> Any:
    """Annotates a field whose key in the JSON is not its name."""
    return Field(alias=key)


SettingValues = dict[str, JsonValue]
"""Settings as they were stored, which need not be valid under the current schema."""


def _checked_time(text: str) -> str:
    if datetime.fromisoformat(text).tzinfo is None:
        raise ValueError("expected a time with its zone")
    return text


Time = Annotated[str, AfterValidator(_checked_time)]


def now() -> Time:
    """Returns the current UTC time in ISO 8601, which sorts correctly as text."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def seconds_of(time: Time) -> float:
    """Returns a time as seconds since the epoch."""
    return datetime.fromisoformat(time).timestamp()


class Record(BaseModel):
    """A frozen value with a JSON form. Unknown keys, as from a later release, are ignored."""

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    def replace(self, **changes: object) -> Self:
        """Returns a copy with these fields changed."""
        return self.model_copy(update=changes)

    def paths(self) -> dict[str, str]:
        """Returns the root-relative paths that the record holds, by field name."""
        fields = type(self).model_fields
        return {name: path for name, path in self if path and _IN_ROOT in fields[name].metadata}

    def with_full_paths(self, root: str) -> Self:
        """Returns a copy whose root-relative paths are replaced by full paths."""
        return self.replace(**{n: storage.join(root, path) for n, path in self.paths().items()})


class Stored(Record):
    """A record that is stored as a file of its own."""

    format: int = FORMAT


class Failure(Record):
    """Why a step or a command failed."""

    kind: Literal["input", "failure", "crash"]
    """`input` is bad data or settings, `failure` an anticipated error, and `crash` a bug."""
    message: str
    step: Annotated[str | None, ONLY_IF_SET] = None
    choices: Annotated[list[list[str]] | None, ONLY_IF_SET] = None
    """For each command that the message offers, the words that it adds to the failed one."""

    @classmethod
    def from_error(cls, error: BaseException) -> Self:
        """Converts an exception into a failure with a message for the user."""
        if isinstance(error, ShardlineError):
            kind: Literal["input", "failure"] = "input" if error.exit_status == 2 else "failure"
            choices = list(map(list, getattr(error, "choices", ()))) or None
            return cls(kind=kind, message=str(error), choices=choices)
        if isinstance(error, KeyboardInterrupt):
            return cls(kind="failure", message="Interrupted.")
        if isinstance(error, OSError) and error.strerror:
            where = f": {error.filename}" if error.filename else ""
            return cls(kind="failure", message=f"{error.strerror}{where}")
        return cls(kind="crash", message=traceback.format_exception_only(error)[0].strip()[:1500])

    def as_error(self) -> ShardlineError:
        """Returns the exception that ends a command with this message and its exit status."""
        if self.kind != "input":
            return ShardlineError(self.message)
        error = InputError(self.message)
        error.choices = self.choices or ()
        return error
