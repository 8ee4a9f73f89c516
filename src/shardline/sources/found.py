"""What a source's reader is given and what it yields, with what a file's name alone settles."""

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
from shardline.settings import Data
from shardline.table import filenames
from shardline.table.examples import UNREADABLE, Example, Examples
from shardline.table.filenames import FOREIGN_KINDS

_LOOKED_AT = 10_000

EXCLUDED = "matches data.exclude"


class Files:
    """A listing that can be gone through once. Its start can be looked at before."""

    def __init__(self, listed: Iterable[storage.FileInfo]) -> None:
        self._seen = hashlib.sha256()
        self._rest = itertools.chain.from_iterable(map(self._noted, machine.batched(listed, 500)))
        self.first = list(itertools.islice(self._rest, _LOOKED_AT))

    def __iter__(self) -> Iterator[storage.FileInfo]:
        return itertools.chain(self.first, self._rest)

    def _noted(self, files: list[storage.FileInfo]) -> list[storage.FileInfo]:
        text = "".join([f"{file.name}\0{file.version}\0{file.problem}\0" for file in files])
        self._seen.update(text.encode(errors="surrogatepass"))
        return files

    def state(self) -> str:
        """Differs whenever a file has come or gone, or may have changed. It ends the listing."""
        collections.deque(self._rest, 0)
        return self._seen.hexdigest()


@dataclass(frozen=True)
class Source:
    """What the user named: one file, or the files of a folder or a pattern."""

    path: str
    base: str
    """The folder that the names of `files` are relative to."""
    files: Files
    single_file: storage.FileInfo | None
    root: str
    """Where containers are unpacked."""
    settings: Data


@dataclass(frozen=True)
class Found:
    """A row for every file, with its label and any split and group that it was given."""

    base: str
    """The folder that the paths are relative to."""
    examples: Examples
    """An open row may have no label, or several: see `examples.written_label`."""
    layout: str = ""
    """Where the labels came from, for the user: "class folders"."""
    notes: list[str] = field(default_factory=list)
    state: str = ""
    """`Files.state`, if the rows rest on no other file."""

    def having(self, examples: Examples, *notes: str, layout: str = "") -> Self:
        """With these rows instead, and further notes."""
        return replace(
            self, examples=examples, layout=layout or self.layout, notes=[*self.notes, *notes]
        )


def screened_files(files: Iterable[storage.FileInfo], base: str) -> Examples:
    """A row for each file of a folder."""
    return Examples.collect(screened(Example.from_file(file, base), file.problem) for file in files)


def screened(example: Example, problem: str) -> Example:
    """Ignores what is hidden or no image, and rejects what the listing could not open."""
    if filenames.is_hidden(example.path):
        return example.settled("ignored", "hidden or system file")
    if filenames.named_as_image(example.path) is False:
        return example.settled("ignored", "not an image")
    return example.settled("rejected", f"{UNREADABLE}: {problem}") if problem else example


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


_ANNOTATIONS = {
    "YOLO's boxes": r"(^|/)labels/.+\.txt$|(^|/)data\.ya?ml$|_darknet\.labels$",
    "COCO's boxes or outlines": r"coco[^/]*\.json$|(^|/)instances_[^/]*\.json$",
    "Pascal VOC's boxes": r"\.xml$",
}
_SNIFFED = 5
START_BYTES = 132


def refuse_foreign_files(found: Found, root: str) -> None:
    """Refuses a source that has no images, and whose files are of a kind that we know."""
    examples = found.examples
    if examples.matching(filenames.IMAGE_ENDING).any():
        return
    unknown = itertools.islice(examples.take(examples.where("outcome", "")), _SNIFFED)
    starts = [
        storage.read(f.file(found.base, root), max(0, f.offset), START_BYTES) for f in unknown
    ]
    if any(map(filenames.starts_as_image, starts)):
        return
    for kind in FOREIGN_KINDS:
        if examples.matching(kind.ending).any() or any(re.match(kind.start, s) for s in starts):
            raise InputError(
                f"{found.base} holds {kind.name} files, which Shardline does not read.\n"
                f"{kind.advice}."
            )


def notes_on_foreign_files(found: Found) -> list[str]:
    """On such files beside the images, where they are too many to be stray."""
    examples = found.examples
    if not examples.matching(filenames.FOREIGN_ENDING).any():
        return []
    counts = {kind: int(examples.matching(kind.ending).sum()) for kind in FOREIGN_KINDS}
    return [
        f"{count:,} {kind.name} files are not read. {kind.advice}."
        for kind, count in counts.items()
        if count > len(examples) / 20
    ]


def refuse_annotations(found: Found) -> None:
    """For a source whose folders are no classes: refuses it if it has boxes or outlines."""
    for what, pattern in _ANNOTATIONS.items():
        if (rows := found.examples.matching(pattern)).any():
            shown = first_few(found.examples.only().take(rows).values("path"), 1)
            raise InputError(for_another_job(found.base, f"{what} ({shown})"))


def for_another_job(name: str, what: str) -> str:
    """The message for annotations that say where things are."""
    return (
        f"{name} is for detection or segmentation: it holds {what}. Shardline labels whole "
        "images.\nCrop each object into a folder for its class; or list what each image shows in a "
        "CSV file, with the header `path,labels` and rows such as `1.jpg,cat;dog`."
    )
