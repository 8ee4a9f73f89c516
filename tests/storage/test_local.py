import json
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


def test_crc32c_runs_in_c():
    assert google_crc32c.implementation == "c"
