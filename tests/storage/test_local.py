import json
from concurrent.futures import ThreadPoolExecutor

import google_crc32c
import pytest

from shardline import InputError, ShardlineError, storage
from shardline.storage import documents


def test_of_racing_writers_exactly_one_gets_each_log_entry(root):
    log = documents.Log(str(root), "champion")
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda writer: log.append_after(0, {"writer": writer}), range(8)))
        list(pool.map(lambda writer: log.append({"writer": writer}), range(8, 24)))
    assert won.count(True) == 1
    assert [entry["number"] for entry in log.newest_first()] == list(range(17, 0, -1))
    assert log.at(1)["writer"] == won.index(True)


def test_a_newer_format_is_refused_and_damage_is_named(tmp_path):
    file = tmp_path / "manifest.json"
    file.write_text(json.dumps({"format": documents.FORMAT + 1}))
    with pytest.raises(InputError, match="Upgrade Shardline"):
        documents.read(str(file))
    file.write_text('{"format": 1, "cla')
    with pytest.raises(ShardlineError, match=r"manifest\.json is damaged"):
        documents.read(str(file))


def test_other_schemes_are_refused():
    with pytest.raises(InputError, match="gs://"):
        storage.absolute("s3://bucket/images")


def test_crc32c_runs_in_c():
    assert google_crc32c.implementation == "c"
