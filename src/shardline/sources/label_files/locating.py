"""Finds the files that a table's rows name, wherever they are in a listing."""

import collections
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from shardline.errors import first_few
from shardline.sources import filenames
from shardline.sources.example import Example
from shardline.sources.examples import Examples
from shardline.sources.label_files.rows import LabelRow

Candidates = list[int]
"""Rows of the listing. A table's row has found its file if it has exactly one."""

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
"""Label Studio puts this before the name of each file."""
_NEARLY_ALL = 0.9


def not_found(row: LabelRow, names: Sequence[str]) -> Example:
    """The example for a row that has no file, or could have any of these."""
    reason = f"could be any of {first_few(names)}" if names else "no such file"
    return row.applied_to(Example(row.path, row=row.number).settled("rejected", reason))


class Locator:
    """For the files of one listing."""

    def __init__(self, examples: Examples) -> None:
        self.paths: list[str] = examples.values("path")
        self._is_ignored = examples.where("outcome", "ignored")
        self._is_image = examples.matching(filenames.IMAGE_ENDING)
        self._exact = {path: at for at, path in enumerate(self.paths)}

    @cached_property
    def _by_ending(self) -> dict[str, Candidates]:
        """Under its name, with and without the extension, and with and without its folder."""
        found = collections.defaultdict(list)
        for at in np.flatnonzero(self._is_image | ~self._is_ignored).tolist():
            ending = "/".join(filenames.loose(self.paths[at]).split("/")[-2:])
            forms = {ending, posixpath.splitext(ending)[0] if self._is_image[at] else ending}
            for key in forms | {posixpath.basename(form) for form in forms}:
                found[key].append(at)
        return found

    def find(self, table: str, rows: Sequence[LabelRow]) -> list[Candidates]:
        """For each row of the table at this path in the listing.

        Names alone count only if no row is found by its path: a missing `cat/1.jpg` is not
        `dog/1.jpg`.
        """
        home, split = posixpath.dirname(table), filenames.split_of_path(table)
        for search in (self._by_path, self._by_name):
            found = [self._narrowed(search(row.path, home), row, home, split) for row in rows]
            if any(found):
                break
        return self._without_strays(found) if split else found

    def _by_path(self, written: str, home: str) -> Candidates:
        path = posixpath.normpath(written.replace("\\", "/"))
        for whole in (posixpath.normpath(posixpath.join(home, path)), path):
            if whole in self._exact:
                return [self._exact[whole]]
        *folders, name = filenames.loose(path).replace("../", "").split("/")

        def agrees(at: int) -> bool:
            theirs = filenames.loose(self.paths[at]).split("/")[:-1]
            return all(a == b for a, b in zip(folders[::-1], theirs[::-1], strict=False))

        return list(filter(agrees, self._by_ending.get("/".join([*folders[-1:], name]), ())))

    def _by_name(self, written: str, _home: str) -> Candidates:
        """As a labelling tool or another machine may have written it."""
        name = filenames.loose(re.split(r"[/\\]|\?d=", urllib.parse.unquote(written))[-1])
        name = name if filenames.named_as_image(name) else name.partition("?")[0]
        plain = _UPLOAD_PREFIX.sub("", name)
        stem = posixpath.splitext(plain)[0] if filenames.named_as_image(plain) else plain
        return next(filter(None, map(self._by_ending.get, (name, plain, stem))), [])

    def _narrowed(self, found: Candidates, row: LabelRow, home: str, split: str) -> Candidates:
        if len(found) < 2:
            return found
        hints: list[Callable[[int], object]] = [
            lambda at: not self._is_ignored[at],
            lambda at: self.paths[at].startswith(f"{home}/"),
            lambda at: self._split_of(at) == (row.split or split or None),
            lambda at: set(row.labels or ()) & set(self.paths[at].split("/")[:-1]),
        ]
        for hint in hints:
            found = list(filter(hint, found)) or found
        return found

    def _split_of(self, at: int) -> str:
        return filenames.split_of_path(posixpath.dirname(self.paths[at]))

    def _without_strays(self, found: list[Candidates]) -> list[Candidates]:
        """A file that is missing from `train/` is not its namesake in `test/`."""
        folders = [posixpath.dirname(self.paths[f[0]]) if len(f) == 1 else None for f in found]
        split_of = {
            name: filenames.split_of_path(name) for name in set(folders) if name is not None
        }
        counts = collections.Counter(split_of[name] for name in folders if name is not None)
        for usual, count in counts.most_common(1):
            if usual and count >= _NEARLY_ALL * counts.total():
                pairs = zip(found, folders, strict=True)
                return [
                    f if name is None or split_of[name] in (usual, "") else [] for f, name in pairs
                ]
        return found
