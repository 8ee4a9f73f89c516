"""The input (`Source`) and output (`Found`) of a source reader, and checks on file names."""

import collections
import fnmatch
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError, first_few
from shardline.records.datasets import Manifest, Reading
from shardline.settings import Data
from shardline.table import filenames
from shardline.table.examples import UNREADABLE, Example, Examples
from shardline.table.filenames import FOREIGN_KINDS

_PEEKED_FILES = 10_000

EXCLUDED = "matches data.exclude"
COPIED = "in a second copy of its folder"


class Files:
    """A file listing that can be iterated only once. `first` allows a peek at its start."""

    def __init__(self, listed: Iterable[storage.FileInfo]) -> None:
        self._hash = hashlib.sha256()
        self._rest = itertools.chain.from_iterable(
            map(self._add_to_hash, machine.batched(listed, 500))
        )
        self.first = list(itertools.islice(self._rest, _PEEKED_FILES))

    def __iter__(self) -> Iterator[storage.FileInfo]:
        return itertools.chain(self.first, self._rest)

    def _add_to_hash(self, files: list[storage.FileInfo]) -> list[storage.FileInfo]:
        text = "".join([f"{file.name}\0{file.version}\0{file.problem}\0" for file in files])
        self._hash.update(text.encode(errors="surrogatepass"))
        return files

    def state(self) -> str:
        """Returns a hash that changes whenever a file is added, removed or may have been modified.

        This consumes the rest of the listing.
        """
        collections.deque(self._rest, 0)
        return self._hash.hexdigest()


@dataclass(frozen=True)
class Source:
    """What the user named: one file, or the files of a folder or a pattern."""

    path: str
    base: str
    """The folder that the names of `files` are relative to."""
    files: Files
    single_file: storage.FileInfo | None
    root: str
    """The folder that archives and other containers are unpacked into."""
    settings: Data
    normal: str = ""
    """The class of all the images, if nothing else gives them one."""
    earlier: Manifest | None = None
    """The root's newest dataset, if that is of the same source."""


@dataclass(frozen=True)
class Found:
    """A reader's result: a row for every file, with its label and any given split and group."""

    base: str
    """The folder that the paths are relative to."""
    examples: Examples
    """The rows. One with no outcome yet may have no label, or several.

    See `examples.encode_labels` for the encoding.
    """
    layout: str = ""
    """Where the labels came from, for the user: "class folders"."""
    notes: list[str] = field(default_factory=list)
    state: str = ""
    """The value of `Files.state`, or empty if the rows also depend on files outside the listing."""
    reading: Reading | None = None
    group_titles: frozenset[str] = frozenset()
    """The `group_title` of each label file."""

    def having(self, examples: Examples, *notes: str, layout: str = "") -> Self:
        """Returns a copy with the rows replaced, the notes appended, and any new `layout`."""
        return replace(
            self, examples=examples, layout=layout or self.layout, notes=[*self.notes, *notes]
        )


def screened_files(files: Iterable[storage.FileInfo], base: str) -> Examples:
    """Returns a table with a row for each file of a folder, after applying `screen`."""
    return Examples.collect(screen(Example.from_file(file, base), file.problem) for file in files)


def screen(example: Example, problem: str) -> Example:
    """Returns the row, ignored if hidden or not an image, or rejected if it has a `problem`.

    `problem` is the error that the listing met when it tried to open the file.
    """
    if filenames.is_hidden(example.path):
        return example.with_outcome("ignored", "hidden or system file")
    if filenames.named_as_image(example.path) is False:
        return example.with_outcome("ignored", filenames.what_else(example.path))
    return example.with_outcome("rejected", f"{UNREADABLE}: {problem}") if problem else example


def without_excluded(found: Found, settings: Data) -> Found:
    """Marks the rows that match `data.exclude` as ignored. Idempotent."""
    examples = found.examples
    if not settings.exclude:
        return found
    matched = examples.by_path(lambda path: tuple(globs_matching(path, settings)))
    used = {glob for globs in matched.values for glob in globs}
    unused = (f"data.exclude: {g!r} matches no file." for g in settings.exclude if g not in used)
    rows = np.flatnonzero(~matched.where(()))
    return found.having(
        examples.with_outcome(rows, "ignored", EXCLUDED),
        *(n for n in unused if n not in found.notes),
    )


def globs_matching(path: str, settings: Data) -> list[str]:
    """Returns the `data.exclude` globs that match the file or a parent folder, at any depth."""
    whole = f"/{path.lower()}/"
    return [
        glob
        for glob in settings.exclude
        if fnmatch.fnmatchcase(whole, f"*/{_normalised_glob(glob)}/*")
        or f"/{glob.lower()}/" in whole
    ]


def _normalised_glob(glob: str) -> str:
    return re.sub(r"^(\*{1,2}/|\./|/)+", "", glob.replace("\\", "/").lower()).rstrip("/")


_ANNOTATIONS = {
    "YOLO's boxes": r"(^|/)labels/.+\.txt$|(^|/)data\.ya?ml$|_darknet\.labels$",
    "COCO's boxes or outlines": r"coco[^/]*\.json$|(^|/)instances_[^/]*\.json$",
    "Pascal VOC's boxes": r"\.xml$",
}
_SNIFFED = 5


def refuse_foreign_files(found: Found, root: str) -> None:
    """Raises InputError if a source has no images, but a known unsupported format such as NIfTI."""
    examples = found.examples
    if examples.matching(filenames.IMAGE_EXTENSION).any():
        return
    unknown = itertools.islice(examples.take(examples.where("outcome", "")), _SNIFFED)
    starts = [
        storage.read(f.file(found.base, root), max(0, f.offset), filenames.SIGNATURE_BYTES)
        for f in unknown
    ]
    if any(map(filenames.starts_as_image, starts)):
        return
    for kind in FOREIGN_KINDS:
        if examples.matching(kind.suffix).any():
            raise InputError(
                f"{found.base} holds {kind.name} files, which Shardline does not read.\n"
                f"{kind.advice}."
            )


def notes_on_foreign_files(found: Found) -> list[str]:
    """Returns a note for each unsupported format that makes up over 5% of the files."""
    examples = found.examples
    if not examples.matching(filenames.FOREIGN_EXTENSION).any():
        return []
    counts = {kind: int(examples.matching(kind.suffix).sum()) for kind in FOREIGN_KINDS}
    return [
        f"{count:,} {kind.name} files are not read. {kind.advice}."
        for kind, count in counts.items()
        if count > len(examples) / 20
    ]


def refuse_annotations(found: Found) -> None:
    """Raises InputError if the source holds detection or segmentation annotations.

    Call it only for a source whose folders are not classes.
    """
    for what, pattern in _ANNOTATIONS.items():
        if (rows := found.examples.matching(pattern)).any():
            shown = first_few(found.examples.only().take(rows).values("path"), 1)
            raise InputError(for_another_job(found.base, f"{what} ({shown})"))


def for_another_job(name: str, what: str) -> str:
    """Returns the error message for a source that is meant for detection or segmentation."""
    return (
        f"{name} is for detection or segmentation: it holds {what}. Shardline labels whole "
        "images.\nCrop each object into a folder for its class; or list what each image shows in a "
        "CSV file, with the header `path,labels` and rows such as `1.jpg,cat;dog`."
    )
