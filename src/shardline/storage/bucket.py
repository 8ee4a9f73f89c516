"""What the back ends of object stores share, and listing a large folder of one.

Each page of a listing names the next, so one listing cannot be hurried. But a listing can start at
any name: the folders' names cut it into spans, which are listed side by side and joined in order.
"""

import bisect
import errno
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from google.api_core.retry import Retry

from shardline.base import machine
from shardline.storage.backend import Backend, FileInfo

_THREADS = 16
_PAGES_AHEAD = 8
"""Of one span, which bounds the memory. The rest of a longer one comes page after page."""
_PAGES_PER_SPAN = 3
_ENOUGH_FOLDERS, _DEEPEST, _MOST_PAGES_OF_FOLDERS = 64, 4, 30


class Span(NamedTuple):
    """The names after one, up to and with another. The empty string leaves an end open."""

    after: str = ""
    until: str = ""


class Page(NamedTuple):
    """One answer to a request for a listing. Names are relative to the folder."""

    files: list[FileInfo]
    folders: list[str]
    """Each with its closing slash."""
    is_last: bool


Pages = Callable[[str, bool, Span], Iterator[Page]]


def walk_in_spans(pages: Pages, folder: str) -> Iterator[FileInfo]:
    """Every object below a folder, in the order that one listing would give."""
    plain = pages(folder, True, Span())
    for page in plain:
        yield from page.files
        names = [file.name for file in page.files]
        if not page.is_last and names:
            break
    else:
        return
    # S3's directory buckets list in no order, and cannot start at a name.
    cuts = _cuts(pages, folder, names[-1]) if names == sorted(names) else []
    if not cuts:
        yield from (file for page in plain for file in page.files)
        return

    def begin(span: Span) -> Iterator[list[FileInfo]]:
        rest = _within(span, pages(folder, True, span))
        return itertools.chain(list(itertools.islice(rest, _PAGES_AHEAD)), rest)

    spans = itertools.starmap(Span, itertools.pairwise([names[-1], *cuts, ""]))
    for begun in machine.in_threads(begin, spans, _THREADS):
        yield from itertools.chain.from_iterable(begun)


def _within(span: Span, pages: Iterator[Page]) -> Iterator[list[FileInfo]]:
    for files, _, _ in pages:
        names = [file.name for file in files]
        end = bisect.bisect(names, span.until) if span.until else len(names)
        yield files[bisect.bisect(names, span.after) : end]
        if end < len(names):
            return


def _cuts(pages: Pages, folder: str, first_page_end: str) -> list[str]:
    """Names of folders, a few pages apart if the first page is anything to go by."""

    def inside(parent: str) -> list[str]:
        found, listed = [], pages(f"{folder.rstrip('/')}/{parent}", False, Span())
        for page in itertools.islice(listed, _MOST_PAGES_OF_FOLDERS):
            found += [parent + name for name in page.folders]
            if len(page.files) > len(page.folders):
                break
        return found

    folders, level = set[str](), [""]
    for _ in range(_DEEPEST):
        level = list(itertools.chain.from_iterable(machine.in_threads(inside, level, _THREADS)))
        folders.update(level)
        if len(folders) >= _ENOUGH_FOLDERS:
            break
    later = sorted(name for name in folders if name > first_page_end)
    per_page = max(1, len(folders) - len(later))
    return later[:: 1 + _PAGES_PER_SPAN * (per_page - 1)]


def patient(retry: Retry) -> Retry:
    """With our pauses and deadline. Every write is create-only, or stores the same bytes again."""
    seconds = float(os.environ.get("SHARDLINE_RETRY_SECONDS", "180"))
    return retry.with_delay(initial=0.2, maximum=20).with_timeout(seconds)


def split(path: str) -> tuple[str, str]:
    """The bucket, and the object's name."""
    bucket, _, name = path.partition("://")[2].partition("/")
    return bucket, name


def prefix_of(folder: str) -> str:
    """What the names below a folder start with."""
    name = split(folder)[1]
    return f"{name.rstrip('/')}/" if name else ""


def is_marker(name: str, size: int) -> bool:
    """Some tools leave an empty object for each folder."""
    return not size and name.endswith(("/", "_$folder$"))


def content_type(path: str) -> str:
    """So that consoles and pipeline viewers show reports instead of downloading them."""
    types = {"html": "text/html; charset=utf-8", "json": "application/json", "csv": "text/csv"}
    return types.get(path.rpartition(".")[2], "application/octet-stream")


class Bucket(Backend, Protocol):
    """A `Backend` with no links and no empty folders, whose files can be downloaded."""

    def pages(self, folder: str, is_deep: bool, span: Span) -> Iterator[Page]:
        """The objects below a folder; unless `is_deep`, those in it and its folders' names.

        It may list more than the span.
        """

    def fetch(self, path: str, target: Path) -> None:
        """Copies one object to a local file."""

    def walk(self, folder: str) -> Iterator[FileInfo]:
        return walk_in_spans(self.pages, folder)

    def walk_without_links(self, folder: str) -> Iterator[FileInfo]:
        return self.walk(folder)

    def files(self, folder: str) -> Iterator[FileInfo]:
        return (file for page in self.pages(folder, False, Span()) for file in page.files)

    def children(self, folder: str) -> set[str]:
        pages = list(self.pages(folder, False, Span()))
        folders = {name.rstrip("/") for page in pages for name in page.folders}
        return folders | {file.name for page in pages for file in page.files}

    def move(self, path: str, target: str) -> None:
        with tempfile.TemporaryDirectory(prefix="shardline-") as scratch:
            self.publish(self.download(path, Path(scratch)), target)
        self.delete(path)

    def delete_if_empty(self, folder: str) -> None:
        return None

    def download(self, path: str, scratch: Path) -> Path:
        """Copies a file or a folder into `scratch`."""

        def fetch(name: str) -> None:
            source = f"{path.rstrip('/')}/{name}" if name else path
            if ".." in name.split("/") or name.startswith("/"):
                raise OSError(errno.EINVAL, "The name leads out of its folder", source)
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            self.fetch(source, target / name)

        target = scratch / path.rstrip("/").rpartition("/")[2]
        names = [] if self.stat(path) else [file.name for file in self.walk(path)]
        list(machine.in_threads(fetch, names or [""], 8))
        return target
