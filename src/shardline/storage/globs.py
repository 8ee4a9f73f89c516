"""Expands glob patterns in sources, such as `gs://bucket/*/*.jpg`.

A path that exists is never treated as a pattern.
"""

import fnmatch
import re

from shardline import storage
from shardline.base.errors import InputError


def is_pattern(source: str) -> bool:
    """Returns whether a source contains a wildcard."""
    return re.search(r"[*?\[]", source) is not None


def split(source: str) -> tuple[str, list[str]]:
    """Splits a pattern into the folder to list and the pattern's components below that folder."""
    parts = source.split("/")
    literal = 3 if storage.is_remote(source) else 1
    while literal < len(parts) - 1 and (
        not is_pattern(parts[literal]) or storage.is_folder("/".join(parts[: literal + 1]))
    ):
        literal += 1
    return "/".join(parts[:literal]) or "/", parts[literal:]


def match(source: str) -> tuple[str, list[storage.FileInfo]]:
    """Returns the folder that a pattern starts in, and the files below it that match."""
    base, pattern = split(source)
    listed = storage.files(base) if len(pattern) == 1 and pattern != ["**"] else storage.walk(base)
    files = [file for file in listed if _matches(file.name.split("/"), pattern)]
    if not files:
        raise InputError(
            f"The source {source} does not exist, and as a pattern it matches nothing."
        )
    return base, files


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Returns whether a path's components match a pattern's, ignoring case.

    `*` stays within one folder, and `**` crosses any number of folders.
    """
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return len(pattern) == 1 or _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0].lower(), pattern[0].lower()) and _matches(
        parts[1:], pattern[1:]
    )
