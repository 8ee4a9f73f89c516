"""Builds the `shardline` commands that messages suggest, such as a corrected one to retry."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping

from shardline.base import pod
from shardline.base.errors import InputError, NeedsChoice, set_flags
from shardline.settings import Settings, parsing


def command(name: str, source: str, root: str, given: Mapping[str, object], *flags: str) -> str:
    """Returns a command line to paste into a shell. `given` holds settings by dotted key."""
    given = dict(given)
    if name == "run" and given.pop("vertex.enabled", False):
        flags = (*flags, "--on", "vertex")
    elif name == "run" and pod.is_ours():
        flags = (*flags, "--on", "kubeflow")
    words = ["shardline", name, *filter(None, [source]), "--root", root, *flags]
    return shlex.join(words) + set_flags(given)


@contextlib.contextmanager
def suggesting_command(
    name: str, source: str, root: str, settings: Settings, *flags: str
) -> Iterator[None]:
    """Turns a `NeedsChoice` from the block into an `InputError` that shows a working command.

    The arguments describe the user's command. The suggested one adds the settings, or uses the
    source, that the `NeedsChoice` proposes.
    """
    try:
        yield
    except NeedsChoice as choice:
        given = dict(parsing.flatten(settings.changed())) | choice.settings
        working = command(name, choice.source or source, root, given, *flags)
        raise InputError(f"{choice.message}\n  {working}") from choice
