"""Completes a refusal with the user's own command, changed so that it works."""

import contextlib
import os
import shlex
from collections.abc import Iterator

from shardline.errors import InputError, NeedsChoice, set_flags
from shardline.settings import Settings, parsing


@contextlib.contextmanager
def as_command(
    command: str, source: str, root: str, settings: Settings, *flags: str
) -> Iterator[None]:
    """For the block that reads the source of this command."""
    try:
        yield
    except NeedsChoice as choice:
        given = dict(parsing.flatten(settings.changed())) | choice.settings
        if command == "run" and given.pop("vertex.enabled", False):
            flags = (*flags, "--on", "vertex")
        elif command == "run" and "KFP_POD_NAME" in os.environ:
            flags = (*flags, "--on", "kubeflow")
        words = shlex.join(["shardline", command, choice.source or source, "--root", root, *flags])
        raise InputError(f"{choice.message}\n  {words}{set_flags(given)}") from choice
