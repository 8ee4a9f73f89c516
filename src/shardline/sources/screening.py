"""Settles what can be settled from a file's name alone."""

import fnmatch
import re
from collections.abc import Iterable

import numpy as np

from shardline import storage
from shardline.settings import Data
from shardline.sources import filenames
from shardline.sources.example import Example
from shardline.sources.examples import Examples
from shardline.sources.found import Found

EXCLUDED = "matches data.exclude"


def listed(files: Iterable[storage.FileInfo], base: str) -> Examples:
    """A row for each file of a folder."""
    return Examples.collect(screened(Example.from_file(file, base), file.problem) for file in files)


def screened(example: Example, problem: str) -> Example:
    """Ignores what is hidden or no image, and rejects what the listing could not open."""
    if filenames.is_hidden(example.path):
        return example.settled("ignored", "hidden or system file")
    if filenames.named_as_image(example.path) is False:
        return example.settled("ignored", "not an image")
    return example.settled("rejected", f"unreadable: {problem}") if problem else example


def without_excluded(found: Found, settings: Data) -> Found:
    """Applies `data.exclude`. Doing so twice changes nothing."""
    examples = found.examples
    if not settings.exclude:
        return found
    matched = examples.by_path(lambda path: tuple(globs_matching(path, settings)))
    used = {glob for globs in matched.values for glob in globs}
    unused = (f"data.exclude: {g!r} matches no file." for g in settings.exclude if g not in used)
    rows = np.flatnonzero(~matched.where(()))
    return found.having(
        examples.settled(rows, "ignored", EXCLUDED), *(n for n in unused if n not in found.notes)
    )


def globs_matching(path: str, settings: Data) -> list[str]:
    """Those of `data.exclude` that match the file or a folder above it, at any depth."""
    whole = f"/{path.lower()}/"
    return [
        glob
        for glob in settings.exclude
        if fnmatch.fnmatchcase(whole, f"*/{_middle(glob)}/*") or f"/{glob.lower()}/" in whole
    ]


def _middle(glob: str) -> str:
    return re.sub(r"^(\*{1,2}/|\./|/)+", "", glob.replace("\\", "/").lower()).rstrip("/")
