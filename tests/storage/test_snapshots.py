import contextvars

import pytest

from shardline import storage
from shardline.records import logs
from shardline.records.logs import ModelEntry

ROOT = "gs://bucket/root"


def elsewhere(function, *arguments):
    """Calls a function outside any snapshot, as another process would."""
    return contextvars.Context().run(function, *arguments)


def downloads(gcs, name):
    return sum(path.startswith("/download/") and path.endswith(name) for _, path in gcs.requests)


def test_a_file_is_downloaded_once_by_all_threads_and_again_after_the_block(gcs):
    storage.write(file := f"{ROOT}/a.json", b"old")
    with storage.snapshot(ROOT):
        assert set(storage.overlapped(ROOT, storage.read, [file] * 40)) == {b"old"}
        assert storage.read(file, 1, 1) == b"l"
    assert downloads(gcs, "a.json") == 2
    storage.write(file, b"new")
    assert storage.read(file) == b"new"


def test_large_files_other_folders_and_failures_are_not_remembered(gcs):
    files = {f"{ROOT}/large": bytes(1 << 20), f"{ROOT}-images/small": b"x"}
    storage.write(refused := f"{ROOT}/refused", b"there")
    for file, data in files.items():
        storage.write(file, data)
    with storage.snapshot(ROOT):
        assert all(storage.read(file) == data for file, data in [*files.items()] * 2)
        gcs.fail("GET", "refused", 403)
        with pytest.raises(PermissionError):
            storage.read(refused)
        assert storage.read(refused) == b"there"
    assert downloads(gcs, "large") == downloads(gcs, "small") == 2


def test_a_block_sees_its_own_changes_even_those_of_a_block_inside_it(gcs, tmp_path):
    file, moved = f"{ROOT}/a/b/file", f"{ROOT}/a/moved"

    def seen():
        contents = [storage.read(one) if storage.exists(one) else None for one in (file, moved)]
        return storage.children(f"{ROOT}/a"), *contents

    with storage.snapshot(ROOT):
        assert seen() == ([], None, None)
        storage.create(file, b"1")
        assert seen() == (["b"], b"1", None)
        with storage.snapshot(ROOT):
            storage.write(file, b"2")
        assert seen() == (["b"], b"2", None)
        (tmp_path / "staged").write_bytes(b"3")
        storage.publish(tmp_path / "staged", file)
        assert seen() == (["b"], b"3", None)
        storage.move(file, moved)
        assert seen() == (["moved"], None, b"3")
        storage.delete(moved)
        assert seen() == ([], None, None)


def test_a_log_that_another_process_extends_during_the_block_loses_no_entry(gcs):
    log = logs.models(ROOT)
    with storage.snapshot(ROOT):
        assert log.last() is None
        for model in ("a", "b"):
            elsewhere(log.append, ModelEntry(model=model))
        log.append(ModelEntry(model="c"))
    assert [entry.model for entry in log.newest_first()] == ["c", "b", "a"]
