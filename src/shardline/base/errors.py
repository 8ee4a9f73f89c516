"""Failures that we expect. They are shown as a few lines, with no traceback."""

import functools
import importlib.util
import json
import shlex
from collections.abc import Iterable, Mapping

_EXTRAS = {
    "mlflow": ("mlflow",),
    "onnx": ("onnxruntime", "tf2onnx"),
    "s3": ("boto3",),
    "vertex": ("google_cloud_pipeline_components", "google.cloud.aiplatform", "apitools"),
}


class ShardlineError(Exception):
    """A failure that is not the fault of the input: a damaged shard, a lost connection."""

    exit_status = 1


class LastingError(ShardlineError):
    """A failure that trying again would only repeat."""


class InputError(LastingError):
    """Bad data or settings. The message names the file, row or setting, and the way out."""

    exit_status = 2


class NeedsChoice(InputError):
    """A source with no safe reading, and the change to the command that gives it one."""

    def __init__(
        self, message: str, settings: Mapping[str, object] | None = None, source: str = ""
    ) -> None:
        super().__init__(message, settings, source)
        self.message, self.settings, self.source = message, dict(settings or {}), source

    def __str__(self) -> str:
        change = (self.source and shlex.quote(self.source)) + set_flags(self.settings)
        return f"{self.message}\n  {change.strip()}"


class DamagedError(ShardlineError):
    """A file of a root is not as it was written. `problem` follows its name: "is missing"."""

    def __init__(self, root: str, file: str, problem: str) -> None:
        super().__init__(root, file, problem)
        self.root, self.file, self.problem = root, file, problem

    def __str__(self) -> str:
        return f"{self.root} is damaged: {self.file} {self.problem}.\n{repair_advice(self.root)}"


class MissingError(DamagedError):
    """A file of a root is not there."""

    def __init__(self, root: str, file: str, problem: str = "is missing") -> None:
        super().__init__(root, file, problem)


def repair_advice(root: str) -> str:
    """The sentence that ends every message about damage."""
    return (
        f"`shardline verify --repair --root {shlex.quote(root)}` sets damaged files aside and "
        "restores what it can."
    )


@functools.cache
def require_extra(name: str, *modules: str) -> None:
    """Names the extra to install, unless its modules, or only these of them, are there."""
    for module in modules or _EXTRAS[name]:
        if not importlib.util.find_spec(module):
            raise InputError(
                f"This needs {module}, which comes with Shardline's extra `{name}`. In a checkout: "
                f"pip install '.[{name}]'"
            )


def set_flags(settings: Mapping[str, object]) -> str:
    """As they are typed into a shell, each with a space before it."""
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
    """The gist of another library's error, for a message of our own."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
