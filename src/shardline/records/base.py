"""What all records share."""

import traceback
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue

from shardline import storage
from shardline.base.errors import InputError, ShardlineError

FORMAT = 1

_IN_ROOT = object()
RootPath = Annotated[str, _IN_ROOT]
"""Relative to the root, so that a root can be moved."""
OptionalRootPath = Annotated[str | None, _IN_ROOT]
ONLY_IF_SET = Field(exclude_if=lambda value: value is None)
"""For a key that the JSON has only where it applies."""


def stored_as(key: str) -> Any:
    """Annotates a field whose key in the JSON is not its name."""
    return Field(alias=key)


SettingValues = dict[str, JsonValue]
"""Settings as they were at the time, which need not be valid today."""


def _checked_time(text: str) -> str:
    if datetime.fromisoformat(text).tzinfo is None:
        raise ValueError("expected a time with its zone")
    return text


Time = Annotated[str, AfterValidator(_checked_time)]


def now() -> Time:
    """In UTC, and in a form that sorts as text."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class Record(BaseModel):
    """A frozen value with a JSON form. Keys that a later release added are passed over."""

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    def replace(self, **changes: object) -> Self:
        """A copy with these fields changed."""
        return self.model_copy(update=changes)

    def paths(self) -> dict[str, str]:
        """The files and folders that it names, by field."""
        fields = type(self).model_fields
        return {name: path for name, path in self if path and _IN_ROOT in fields[name].metadata}

    def with_full_paths(self, root: str) -> Self:
        """A copy whose paths people can open."""
        return self.replace(**{n: storage.join(root, path) for n, path in self.paths().items()})


class Stored(Record):
    """A record that is a file of its own."""

    format: int = FORMAT


class Failure(Record):
    """Why a step or a command failed."""

    kind: Literal["input", "failure", "crash"]
    """Bad data or settings; something that we expect may happen; or a fault in the code."""
    message: str
    step: Annotated[str | None, ONLY_IF_SET] = None

    @classmethod
    def from_error(cls, error: BaseException) -> Self:
        """Puts an exception into the user's terms."""
        if isinstance(error, ShardlineError):
            return cls(kind="input" if error.exit_status == 2 else "failure", message=str(error))
        if isinstance(error, KeyboardInterrupt):
            return cls(kind="failure", message="Interrupted.")
        if isinstance(error, OSError) and error.strerror:
            where = f": {error.filename}" if error.filename else ""
            return cls(kind="failure", message=f"{error.strerror}{where}")
        return cls(kind="crash", message=traceback.format_exception_only(error)[0].strip()[:1500])

    def as_error(self) -> ShardlineError:
        """The exception that ends a command with this message and the right exit status."""
        return (InputError if self.kind == "input" else ShardlineError)(self.message)
