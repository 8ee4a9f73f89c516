"""Failures that we expect. They are shown as a few lines, with no traceback."""

import shlex
from collections.abc import Iterable


class ShardlineError(Exception):
    """A failure that is not the fault of the input: a damaged shard, a lost connection."""

    exit_status = 1


class InputError(ShardlineError):
    """Bad data or settings. The message names the file, row or setting, and the way out."""

    exit_status = 2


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


def first_few(names: Iterable[str], most: int = 5) -> str:
    """Quotes the first few names for a message: `'a', 'b' and 7 more`."""
    names = list(names)
    shown = ", ".join(repr(name) for name in names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for a message of our own."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
