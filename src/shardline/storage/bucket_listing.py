"""Lists a large folder of a bucket, with many requests under way at once.

Each page of a listing names the next, so one listing cannot be hurried. But a listing can start at
any name: the folders' names cut it into spans, which are listed side by side and joined in order.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardline import machine
from shardline.storage.backend import FileInfo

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


def walk(pages: Pages, folder: str) -> Iterator[FileInfo]:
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
