"""Predictions into a table, and the images worth labelling."""

import csv
import os
import signal
import subprocess
import time

import pyarrow.parquet as pq
import pytest

import shardline
from shardline.settings import Settings, parsing
from shardline.steps import predicting
from tests import helpers
from tests.helpers import COLOURS, cli, make_source, picture, put


def rows_of(file):
    return list(csv.DictReader(file.read_text().splitlines()))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_after_a_kill_only_what_was_unfinished_or_has_changed_is_done(promoted, tmp_path, number):
    """A named pipe among the images holds the job up in its third part."""
    photos, table = make_source(tmp_path / "photos", 50), tmp_path / "out/labels.csv"
    os.mkfifo(pipe := tmp_path / "pipe.png")
    command = ["predict", photos, pipe, "--root", promoted, "--csv", table]
    with subprocess.Popen(
        helpers.command_line(*command), stderr=subprocess.PIPE, text=True
    ) as process:
        with open(pipe, "wb"):
            process.send_signal(number)
            time.sleep(0.2)
        said = process.communicate()[1]
    assert not table.exists()
    assert ("Finished work is kept" in said) == (number == signal.SIGTERM)
    pipe.unlink()
    put(photos / "blue/0.png", picture("another", COLOURS["red"]))
    notes = put(tmp_path / "out/labels.csv.parts/12.json", b"mine")

    assert "64 of 151 images were done" in cli(*command).stderr
    *rows, missing = rows_of(table)
    expected = {str(file): file.parent.name for file in photos.glob("*/*")} | {
        str(photos / "blue/0.png"): "red"
    }
    assert len(rows) == 150
    assert {row["source"]: row["label"] for row in rows} == expected
    assert missing["error"] == "No such file or directory"
    assert (missing["needs_review"], missing["reason"]) == ("1", "unreadable")
    assert list(notes.parent.iterdir()) == [notes]


@pytest.mark.slow
def test_two_dask_workers_write_the_parquet_that_one_process_does(promoted, tmp_path):
    from dask.distributed import LocalCluster

    photos = make_source(tmp_path / "photos", 90)
    put(photos / "bad.jpg", b"junk")

    def table(name, settings):
        result = predicting.to_file(
            str(promoted), str(photos), str(tmp_path / name), None, 2, settings
        )
        assert result.labelled == 270
        assert result.unreadable == 1
        return pq.read_table(result.path).to_pylist()

    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        options = f"--dask_client_address={cluster.scheduler_address} --dask_npartitions=4"
        distributed = table(
            "a.parquet", parsing.build({"beam.runner": "DaskRunner", "beam.options": options})
        )
        with cluster.get_client() as client:
            executed = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert [count > 0 for count in executed.values()] == [True, True]
    assert distributed == table("b.parquet", Settings())
    assert distributed[-1]["top"][0]["label"] == "red"
    assert len(distributed[-1]["top"]) == 2
    left = {path.name for path in tmp_path.iterdir() if path.suffix != ".shardline"}
    assert left == {"a.parquet", "b.parquet", "photos"}


def test_dataflow_refuses_local_paths(promoted, photos, tmp_path):
    settings = parsing.build(helpers.CLOUD, {"beam.runner": "dataflow", "beam.min_images": 0})
    with pytest.raises(shardline.InputError, match="cannot read this machine"):
        predicting.to_file(
            str(promoted), str(photos[0]), str(tmp_path / "a.csv"), None, 1, settings
        )


def test_picks_are_unsure_varied_and_new_and_once_filled_in_are_a_source(promoted, tmp_path):
    pool, file = make_source(tmp_path / "pool", 20), tmp_path / "to label.csv"
    blends = {"teal": (40, 120, 120), "olive": (120, 120, 40), "purple": (120, 40, 120)}
    make_source(pool, 12, blends)
    put(pool / "known.png", (promoted.with_name("source") / "red/0.png").read_bytes())
    put(pool / "copy.png", (pool / "teal/0.png").read_bytes())
    assert len(predicting.pick(str(promoted), [str(pool)], None, 1000)) == 96

    command = ["predict", pool, "--root", promoted, "--pick", 6]
    cli(*command, "--csv", file)
    assert cli(*command).stdout == file.read_text()
    rows = rows_of(file)
    assert {row["path"].split("/")[-2] for row in rows} == set(blends)
    assert [row["label"] for row in rows] == [""] * 6

    with file.open("w", newline="") as text:
        filled = [(row["path"], "ab"[at % 2], row["suggestion"]) for at, row in enumerate(rows)]
        csv.writer(text).writerows([rows[0], *filled])
    sharded = helpers.shard(file, tmp_path / "next", {"data.test": 0, "data.validation": 0})
    assert sharded["classes"] == ["a", "b"]
    assert sharded["counts"]["written"] == 6
    assert "has been edited" in cli(*command, "--csv", file, status=2).stderr


def test_an_outage_is_a_file_s_error_but_is_kept_out_of_a_table(
    promoted, photos, gcs, monkeypatch, tmp_path
):
    monkeypatch.setenv("SHARDLINE_RETRY_SECONDS", "0.5")
    uri = gcs.upload(photos[0].parent, "photos")
    gcs.fault = lambda request: 503 if request.path.endswith("red.png") else None
    command = ["predict", uri, "--root", promoted]
    blue, _, red = helpers.cli_json(*command)
    assert blue["label"] == "blue"
    assert "Cloud Storage failed" in red["error"]
    assert "Cloud Storage failed" in cli(*command, "--csv", tmp_path / "a.csv", status=1).stderr
    assert not (tmp_path / "a.csv").exists()
