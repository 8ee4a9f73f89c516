import json
import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import google_crc32c
import pytest

from shardline import InputError, ShardlineError, storage
from shardline.records import logs, store
from shardline.records.base import FORMAT, Stored
from shardline.records.logs import ModelEntry


def test_of_racing_writers_exactly_one_gets_each_log_entry(root):
    log = logs.models(str(root))
    with ThreadPoolExecutor(8) as pool:
        won = list(
            pool.map(lambda writer: log.append_after(0, ModelEntry(model=str(writer))), range(8))
        )
        list(pool.map(lambda writer: log.append(ModelEntry(model=str(writer))), range(8, 24)))
    assert won.count(True) == 1
    assert [entry.number for entry in log.newest_first()] == list(range(17, 0, -1))
    assert log.read(1).model == str(won.index(True))


def test_a_newer_format_is_refused_and_damage_is_named(tmp_path):
    file = tmp_path / "manifest.json"
    file.write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(InputError, match="Upgrade Shardline"):
        store.read(str(tmp_path), file.name, Stored)
    file.write_text('{"format": 1, "cla')
    with pytest.raises(ShardlineError, match=r"is damaged: manifest\.json is cut short"):
        store.read(str(tmp_path), file.name, Stored)


def test_other_schemes_are_refused():
    with pytest.raises(InputError, match="gs://"):
        storage.absolute("ftp://bucket/images")


def test_a_checksum_follows_a_change_that_keeps_the_size_and_the_time(tmp_path):
    file, before = tmp_path / "model", (0, 0)
    for content, seconds in ((b"one", 0), (b"two", 2.1), (b"six", 2.1)):
        file.write_bytes(content)
        os.utime(file, ns=before)
        time.sleep(seconds)  # Only that of an older file is remembered.
        assert storage.crc32c(str(file)) == google_crc32c.value(content)


def test_crc32c_runs_in_c():
    assert google_crc32c.implementation == "c"


@pytest.mark.parametrize("is_staged", [False, True])
def test_a_failed_write_names_its_file(tmp_path, is_staged):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        with pytest.raises(OSError, match="too large") as failure:  # noqa: PT012
            if is_staged:
                with storage.staging(str(tmp_path / "shards")) as scratch:
                    (scratch / "shard").write_bytes(bytes(2 << 20))
            else:
                storage.write(str(tmp_path / "card.json"), bytes(2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert failure.value.filename == str(tmp_path / ("shards/shard" if is_staged else "card.json"))
