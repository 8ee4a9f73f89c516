"""Code shared by the object store back ends, including parallel listing of a large folder.

Each page of a listing holds the token for the next, so a single listing is sequential. But a
listing can start at any name. So subfolder names are used to cut it into spans, which are listed in
parallel and joined in order.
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
"""The pages prefetched per span, which bounds memory. Further pages are fetched on demand."""
_PAGES_PER_SPAN = 3
_ENOUGH_FOLDERS, _DEEPEST, _MOST_PAGES_OF_FOLDERS = 64, 4, 30


class Span(NamedTuple):
    """The range of object names `after < name <= until`. The empty string leaves an end open."""

    after: str = ""
    until: str = ""


class Page(NamedTuple):
    """One page of a bucket listing. Names are relative to the listed folder."""

    files: list[FileInfo]
    folders: list[str]
    """The subfolders' names, each with a trailing slash."""
    is_last: bool


Pages = Callable[[str, bool, Span], Iterator[Page]]


def walk_in_spans(pages: Pages, folder: str) -> Iterator[FileInfo]:
    """Yields every object below a folder in listing order, and lists its spans in parallel."""
    plain = pages(folder, True, Span())
    for page in plain:
        yield from page.files
        names = [file.name for file in page.files]
        if not page.is_last and names:
            break
    else:
        return
    # S3's directory buckets list in no order, and cannot start at a name.
    cuts = _cut_points(pages, folder, names[-1]) if names == sorted(names) else []
    if not cuts:
        yield from (file for page in plain for file in page.files)
        return

    def begin(span: Span) -> Iterator[list[FileInfo]]:
        rest = _files_within(span, pages(folder, True, span))
        return itertools.chain(list(itertools.islice(rest, _PAGES_AHEAD)), rest)

    spans = itertools.starmap(Span, itertools.pairwise([names[-1], *cuts, ""]))
    for begun in machine.in_threads(begin, spans, _THREADS):
        yield from itertools.chain.from_iterable(begun)


def _files_within(span: Span, pages: Iterator[Page]) -> Iterator[list[FileInfo]]:
    for files, _, _ in pages:
        names = [file.name for file in files]
        end = bisect.bisect(names, span.until) if span.until else len(names)
        yield files[bisect.bisect(names, span.after) : end]
        if end < len(names):
            return


def _cut_points(pages: Pages, folder: str, first_page_end: str) -> list[str]:
    """Returns folder names at which to cut a listing, a few pages apart judging by page one."""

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
    """Returns a retry policy with Shardline's backoff and deadline.

    Writes are safe to retry, because each is either create-only or stores the same bytes again.
    """
    seconds = float(os.environ.get("SHARDLINE_RETRY_SECONDS", "180"))
    return retry.with_delay(initial=0.2, maximum=20).with_timeout(seconds)


def split(path: str) -> tuple[str, str]:
    """Splits a URI into the bucket's name and the object's name."""
    bucket, _, name = path.partition("://")[2].partition("/")
    return bucket, name


def prefix_of(folder: str) -> str:
    """Returns the prefix of the names of the objects below a folder."""
    name = split(folder)[1]
    return f"{name.rstrip('/')}/" if name else ""


def is_marker(name: str, size: int) -> bool:
    """Returns whether an object is an empty placeholder, which some tools create for a folder."""
    return not size and name.endswith(("/", "_$folder$"))


def content_type(path: str) -> str:
    """Returns a file's MIME type, so that consoles and pipeline viewers can display reports."""
    types = {"html": "text/html; charset=utf-8", "json": "application/json", "csv": "text/csv"}
    return types.get(path.rpartition(".")[2], "application/octet-stream")


class Bucket(Backend, Protocol):
    """A `Backend` with no links and no empty folders, whose files can be downloaded."""

    def pages(self, folder: str, is_deep: bool, span: Span) -> Iterator[Page]:
        """Yields the pages of a folder's listing, which may extend beyond `span`.

        With `is_deep`, they hold every object below the folder. Otherwise they hold the objects
        directly in it, and the names of its subfolders.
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
        """Downloads a file or a folder into `scratch`, and returns its local path."""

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
