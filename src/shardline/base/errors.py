"""Expected failures, which are shown as a short message with no traceback."""

import functools
import importlib.util
import json
import shlex
from collections.abc import Iterable, Mapping, Sequence

_EXTRAS = {
    "dicom": ("pydicom",),
    "jax": ("jax",),
    "mlflow": ("mlflow",),
    "notify": ("apprise",),
    "onnx": ("tf2onnx",),
    "s3": ("boto3",),
    "vertex": ("google_cloud_pipeline_components", "google.cloud.aiplatform", "apitools"),
    "video": ("av",),
}


class ShardlineError(Exception):
    """A failure that is not the fault of the input: a damaged shard, a lost connection."""

    exit_status = 1


class PermanentError(ShardlineError):
    """A permanent failure: a retry would fail in the same way."""


class InputError(PermanentError):
    """Bad data or settings. The message names the file, row or setting, and how to fix it."""

    exit_status = 2
    choices: Sequence[Sequence[str]] = ()
    """For each way on that the message numbers, the words that it adds to the command."""


class NeedsChoice(InputError):
    """Input that the user must decide how to read, with a suggested change to the command.

    `settings` are suggested as `--set` flags, and each of `others` as another way.
    """

    def __init__(
        self,
        message: str,
        settings: Mapping[str, object],
        others: Sequence[Mapping[str, object]] = (),
    ) -> None:
        super().__init__(message, settings, others)
        self.message, self.ways = message, [dict(way) for way in (settings, *others)]

    def __str__(self) -> str:
        return "\n ".join([self.message, *map(set_flags, self.ways)])


class DamagedError(ShardlineError):
    """A file in a root is corrupt or missing.

    `problem` is the phrase that follows the file's name in the message, such as "is missing".
    """

    def __init__(self, root: str, file: str, problem: str) -> None:
        super().__init__(root, file, problem)
        self.root, self.file, self.problem = root, file, problem

    def __str__(self) -> str:
        return f"{self.root} is damaged: {self.file} {self.problem}.\n{repair_advice(self.root)}"


class MissingError(DamagedError):
    """A file in a root is missing."""

    def __init__(self, root: str, file: str, problem: str = "is missing") -> None:
        super().__init__(root, file, problem)


def repair_advice(root: str) -> str:
    """Returns the advice on repairing a root, which ends every message about damage."""
    return (
        f"`shardline verify --repair --root {shlex.quote(root)}` sets damaged files aside and "
        "restores what it can."
    )


@functools.cache
def require_extra(name: str) -> None:
    """Raises an InputError that names the extra to install if one of its modules is missing."""
    for module in _EXTRAS[name]:
        if not importlib.util.find_spec(module):
            raise InputError(
                f"This needs {module}, which comes with Shardline's extra `{name}`. In a checkout: "
                f"pip install '.[{name}]'"
            )


def set_flags(settings: Mapping[str, object]) -> str:
    """Returns the settings as shell-quoted `--set` flags, each with a leading space."""
    texts = (
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in settings.items()
    )
    return "".join(f" --set {shlex.quote(text)}" for text in texts)


def first_few(names: Iterable[str], most: int = 5) -> str:
    """Quotes the first few names for a message: `'a', 'b' and 7 more`."""
    names = list(names)
    shown = ", ".join(repr(name) for name in names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, to quote in our own message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
