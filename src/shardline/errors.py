"""Failures that we expect. They are shown as a few lines, with no traceback."""

from collections.abc import Iterable


class ShardlineError(Exception):
    """A failure that is not the fault of the input: a damaged shard, a lost connection."""

    exit_status = 1


class InputError(ShardlineError):
    """Bad data or settings. The message names the file, row or setting, and the way out."""

    exit_status = 2


def some(names: Iterable[str], most: int = 5) -> str:
    """Quotes the first few names for a message: `'a', 'b' and 7 more`."""
    names = list(names)
    shown = ", ".join(repr(name) for name in names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown
