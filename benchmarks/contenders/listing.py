"""Ways through a source's files: python -m ... NAME SOURCE [ROOT]"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path


def _entries(folder: str) -> Iterator[os.DirEntry]:
    for entry in os.scandir(folder):
        yield from _entries(entry.path) if entry.is_dir() else [entry]


def stat(folder: str) -> int:
    """The least that can tell whether a file has changed."""
    return sum(bool(entry.stat().st_ctime_ns) for entry in _entries(folder))


def read(folder: str) -> int:
    return sum(bool(Path(entry).read_bytes()) for entry in _entries(folder))


def client(uri: str) -> int:
    """Google's client, asked for the fields that a scan needs."""
    from google.cloud import storage

    bucket, _, prefix = uri.removeprefix("gs://").partition("/")
    fields = "items(name,size,md5Hash,generation,updated),nextPageToken"
    blobs = storage.Client.create_anonymous_client().list_blobs(
        bucket, prefix=f"{prefix}/", fields=fields
    )
    return sum(1 for _ in blobs)


def walk(folder: str) -> int:
    from shardline import storage

    return sum(1 for _ in storage.walk(folder))


def scan(source: str, root: str) -> int:
    """The whole step, as far as the stored listing."""
    from shardline.registry import journal
    from shardline.settings import Settings
    from shardline.steps import scanning

    return scanning.scan(journal.start(root, "run", Settings(), source=source)).found


if __name__ == "__main__":
    ways = {way.__name__: way for way in (stat, read, client, walk, scan)}
    print(ways[sys.argv[1]](*sys.argv[2:]))
