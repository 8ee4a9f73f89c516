"""What the back ends of object stores share."""

import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from google.api_core.retry import Retry

from shardline import machine
from shardline.storage import bucket_listing
from shardline.storage.backend import Backend, FileInfo
from shardline.storage.bucket_listing import Page, Span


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
        return bucket_listing.walk(self.pages, folder)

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
