"""Builds the `shardline` commands that messages suggest, such as a corrected one to retry."""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Mapping

from shardline.base import pod
from shardline.base.errors import InputError, NeedsChoice, set_flags
from shardline.settings import Settings, parsing

Way = dict[str, object]
"""Settings, by dotted key, with which a command can go on."""
Trial = Callable[[Settings], str]
"""Makes a dry run, and returns its classes and counts as text. Raises InputError if it fails."""

_FURTHER_QUESTIONS = 1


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
    name: str, source: str, root: str, settings: Settings, *flags: str, trial: Trial | None = None
) -> Iterator[None]:
    """Turns a `NeedsChoice` from the block into an `InputError` with a command for each way on.

    The arguments describe the user's command. With a `trial`, only ways that pass it are shown.
    """
    try:
        yield
    except NeedsChoice as choice:
        given, lines = dict(parsing.flatten(settings.changed())), [choice.message]
        ways, problems = [(way, "") for way in choice.ways], list[str]()
        if trial:
            ways = [found for way in choice.ways for found in _tried(way, given, trial, problems)]
        for number, (way, outcome) in enumerate(ways, 1):
            lines += [f"{number}. {outcome}".strip()] if len(ways) > 1 else []
            lines.append(f"  {command(name, source, root, given | way, *flags)}")
        if not ways:
            lines.append(f"With{set_flags(choice.ways[0])}, it would still stop: {problems[0]}")
        error = InputError("\n".join(lines))
        error.choices = [shlex.split(set_flags(way)) for way, _ in ways]
        raise error from choice


def _tried(
    way: Way, given: Way, trial: Trial, problems: list[str], further: int = _FURTHER_QUESTIONS
) -> list[tuple[Way, str]]:
    """Returns a way with its outcome if it works, with the answers to any further questions.

    If it does not work, the reason is added to `problems`.
    """
    try:
        return [(way, trial(parsing.build(given | way)))]
    except NeedsChoice as choice:
        problems.append(str(choice))
        more = (way | other for other in choice.ways if further and other.keys() - way.keys())
        return [found for w in more for found in _tried(w, given, trial, problems, further - 1)]
    except InputError as error:
        problems.append(str(error))
        return []
