"""Finds the file, or the folder of files, that a row of a label file names."""

import collections
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from shardline.base.errors import first_few
from shardline.sources.roles import LabelRow
from shardline.table import filenames
from shardline.table.examples import Example, Examples

Candidates = list[int]
"""The rows of the listing that a label row could refer to. Exactly one means a match."""
Located = list[tuple[LabelRow, Candidates]]

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
"""The prefix that Label Studio adds to the name of each uploaded file."""
_NEARLY_ALL = 0.9


def not_found(row: LabelRow, names: Sequence[str]) -> Example:
    """Returns a rejected example for a row that matches no file, or all the files in `names`."""
    reason = f"could be any of {first_few(names)}" if names else "no such file"
    return row.applied_to(Example(row.path, row=row.number).with_outcome("rejected", reason))


def _have_same_suffix(some: list[str], others: list[str]) -> bool:
    return all(a == b for a, b in zip(some[::-1], others[::-1], strict=False))


class Locator:
    """Matches the paths written in label files to the files of one listing."""

    def __init__(self, examples: Examples) -> None:
        self.paths: list[str] = examples.values("path")
        self._is_ignored = examples.where("outcome", "ignored")
        self._is_image = examples.matching(filenames.IMAGE_EXTENSION)
        self._exact = {path: at for at, path in enumerate(self.paths)}

    @cached_property
    def _by_path_suffix(self) -> dict[str, Candidates]:
        """The files indexed by name, with and without the extension and the parent folder."""
        found = collections.defaultdict(list)
        for at in np.flatnonzero(self._is_image | ~self._is_ignored).tolist():
            suffix = "/".join(filenames.normalised_name(self.paths[at]).split("/")[-2:])
            forms = {suffix, posixpath.splitext(suffix)[0] if self._is_image[at] else suffix}
            for key in forms | {posixpath.basename(form) for form in forms}:
                found[key].append(at)
        return found

    @cached_property
    def _folders(self) -> dict[str, dict[str, Candidates]]:
        """Each folder's images at any depth, indexed by its name with and without its parent."""
        inside = collections.defaultdict(list)
        for at in np.flatnonzero(self._is_image & ~self._is_ignored).tolist():
            inside[posixpath.dirname(self.paths[at])].append(at)
        found: dict[str, dict[str, Candidates]] = collections.defaultdict(dict)
        for folder, files in inside.items():
            parts = filenames.normalised_name(folder).split("/") if folder else []
            for end in range(1, len(parts) + 1):
                for key in {parts[end - 1], "/".join(parts[:end][-2:])}:
                    found[key].setdefault("/".join(parts[:end]), []).extend(files)
        return found

    def find(self, table: str, rows: Sequence[LabelRow]) -> Located:
        """Returns each row with its candidate files. `table` is the label file's listed path.

        A row that names a folder is repeated for each image in it. Bare file names are matched only
        if no row is found by its path, because a missing `cat/1.jpg` is not `dog/1.jpg`.
        """
        home, split = posixpath.dirname(table), filenames.split_of_path(table)
        for search in (self._by_path, self._by_name):
            found = [self._disambiguate(search(row.path, home), row, home, split) for row in rows]
            if any(found):
                break
        if not any(len(candidates) == 1 for candidates in found):
            below = [self._images_in_folder(row.path) for row in rows]
            if any(below):
                each = ([[at] for at in files] or [[]] for files in below)
                return [(row, one) for row, some in zip(rows, each, strict=True) for one in some]
        return list(zip(rows, self._drop_other_splits(found) if split else found, strict=True))

    def _images_in_folder(self, written: str) -> Candidates:
        if filenames.named_as_image(written):
            return []
        parts = filenames.normalised_name(posixpath.normpath(written.replace("\\", "/"))).split("/")
        similar = self._folders.get("/".join(parts[-2:])) or self._folders.get(parts[-1], {})
        found = [
            files
            for folder, files in similar.items()
            if _have_same_suffix(parts, folder.split("/"))
        ]
        return found[0] if len(found) == 1 else []

    def _by_path(self, written: str, home: str) -> Candidates:
        path = posixpath.normpath(written.replace("\\", "/"))
        for whole in (posixpath.normpath(posixpath.join(home, path)), path):
            if whole in self._exact:
                return [self._exact[whole]]
        *folders, name = filenames.normalised_name(path).replace("../", "").split("/")

        def agrees(at: int) -> bool:
            return _have_same_suffix(
                folders, filenames.normalised_name(self.paths[at]).split("/")[:-1]
            )

        return list(filter(agrees, self._by_path_suffix.get("/".join([*folders[-1:], name]), ())))

    def _by_name(self, written: str, _home: str) -> Candidates:
        """Matches by file name alone, for a path written by a labelling tool or another machine."""
        name = filenames.normalised_name(re.split(r"[/\\]|\?d=", urllib.parse.unquote(written))[-1])
        name = name if filenames.named_as_image(name) else name.partition("?")[0]
        plain = _UPLOAD_PREFIX.sub("", name)
        stem = posixpath.splitext(plain)[0] if filenames.named_as_image(plain) else plain
        return next(filter(None, map(self._by_path_suffix.get, (name, plain, stem))), [])

    def _disambiguate(self, found: Candidates, row: LabelRow, home: str, split: str) -> Candidates:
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

    def _drop_other_splits(self, found: list[Candidates]) -> list[Candidates]:
        """Drops matches in another split's folder, if nearly all matches are in one split.

        A file that is missing from `train/` is not the file with the same name in `test/`.
        """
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
