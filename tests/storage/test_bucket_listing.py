"""A large folder is listed in spans, side by side, and must come out as one listing would."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline import storage
from shardline.base import machine
from shardline.storage import FileInfo, bucket
from shardline.storage.bucket import Page

PARTS = st.text("ab!- 0~é", min_size=1, max_size=2)
NAMES = st.sets(st.lists(PARTS, min_size=1, max_size=4).map("/".join), max_size=120)


def listing_of(names, page_size):
    """As S3 documents it: by name, from a name on, with each folder once in place of its files."""

    def pages(folder, is_deep, span):
        prefix = folder.removeprefix("top").strip("/")
        prefix += "/" * bool(prefix)
        below = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        entries = {name if is_deep else "".join(name.partition("/")[:2]) for name in below}
        batches = list(machine.batched(sorted(e for e in entries if e > span.after), page_size))
        for number, batch in enumerate(batches or [[]], 1):
            files = [FileInfo(name, 1, 0.0, "1") for name in batch if not name.endswith("/")]
            yield Page(files, [e for e in batch if e.endswith("/")], number >= len(batches))

    return pages


@settings(max_examples=150)
@given(NAMES, st.integers(1, 9))
def test_every_object_comes_once_and_in_order(names, page_size):
    listed = bucket.walk_in_spans(listing_of(names, page_size), "top")
    assert [file.name for file in listed] == sorted(names)


def fill(folder, names):
    list(machine.in_threads(lambda name: storage.write(f"{folder}/{name}", b"x"), names, 4))


def test_cloud_storage_is_asked_for_spans_and_a_failed_one_fails_the_listing(gcs):
    folders = ["a", "a b", "a!", "a/deep", "a0", "é"]
    names = ["a.png", "z.png", *(f"{f}/{n}.png" for f, n in itertools.product(folders, range(7)))]
    fill("gs://bucket/my photos", names)
    gcs.page_size, starts = 4, set()
    gcs.fault = lambda request: starts.add(request.query.get("startOffset"))
    assert [file.name for file in storage.walk("gs://bucket/my photos")] == sorted(names)
    assert len(starts) > 3

    gcs.fault = lambda request: 403 if "é" in request.query.get("startOffset", "") else None
    with pytest.raises(PermissionError):
        list(storage.walk("gs://bucket/my photos"))


@pytest.mark.slow
def test_minio_lists_in_spans_too(s3):
    names = [f"{folder}/{n}.png" for folder in ("a", "a b", "a0", "b", "é") for n in range(300)]
    fill(f"{s3}/photos", names)
    assert [file.name for file in storage.walk(f"{s3}/photos")] == sorted(names)
