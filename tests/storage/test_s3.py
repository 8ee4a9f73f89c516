"""s3:// on a real MinIO server. test_gcs.py has the contract that all back ends keep."""

import hashlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardline
from shardline import storage
from shardline.base import machine
from shardline.datasets import listing as listings
from shardline.registry import champion
from shardline.settings import Data
from shardline.steps import maintaining
from tests import helpers
from tests.fakes import minio as fake


@pytest.fixture
def front(s3, minio, monkeypatch):
    with fake.Front(minio) as front:
        monkeypatch.setenv("AWS_ENDPOINT_URL", front.url)
        yield front


def upload(folder, uri):
    def send(file):
        storage.write(f"{uri}/{file.name}", (folder / file.name).read_bytes())

    list(machine.in_threads(send, storage.walk(str(folder)), 8))
    return uri


def test_throttling_cut_downloads_and_lost_answers_are_ridden_out(s3, front):
    front.fail("PUT", "entry", 503, 429, "lost")
    storage.create(f"{s3}/entry", data := bytes(range(256)) * 400)
    front.fail("GET", "entry", "cut", 500)
    assert storage.read(f"{s3}/entry") == data
    front.fail("GET", "entry", "cut")
    with storage.local_copy(f"{s3}/entry") as copy:
        assert copy.read_bytes() == data
    with pytest.raises(FileExistsError):
        storage.create(f"{s3}/entry", b"second")


def test_of_racing_writers_one_wins(s3):
    def create(attempt):
        try:
            storage.create(f"{s3}/{attempt // 6}", b"%d" % attempt)
        except FileExistsError:
            return None
        return attempt

    with ThreadPoolExecutor(6) as pool:
        winners = [attempt for attempt in pool.map(create, range(60)) if attempt is not None]
    assert winners == [int(storage.read(f"{s3}/{number}")) for number in range(10)]


def test_a_store_that_ignores_conditions_is_refused(s3, front):
    front.ignores_conditions = True
    with pytest.raises(OSError, match="ignores If-None-Match"):
        storage.create(f"{s3}/entry", b"first")


def test_ids_and_checksums_follow_the_bytes_whatever_the_etag(s3, minio, root):
    client, bucket = fake.client(minio), s3.removeprefix("s3://")
    pictures = {f"{name}/1.png": helpers.picture(name) for name in ("cat", "dog")}
    for key, data in pictures.items():
        sent = client.put_object(Bucket=bucket, Key=key, Body=data, ServerSideEncryption="aws:kms")
        assert hashlib.md5(data).hexdigest() not in sent["ETag"]
        assert storage.crc32c(f"{s3}/{key}") == storage.crc32c(
            str(helpers.put(root / "copy", data))
        )
    storage.write(f"{s3}/labels.csv", b"file,label\ncat/1.png,a\n./dog/1.png,b")

    def ids(source):
        found = listings.scan(source, str(root), Data(test=0, validation=0)).examples
        return {e.path: e.id for e in found if not e.outcome}

    expected = {key: hashlib.md5(data).hexdigest() for key, data in pictures.items()}
    assert ids(s3) == ids(f"{s3}/labels.csv") == ids(f"{s3}/*/*.png") == expected
    storage.write(f"{s3}/cat/1.png", helpers.picture("another"))
    assert ids(s3)["cat/1.png"] != expected["cat/1.png"]


def test_wrong_keys_and_none_are_named(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(PermissionError, match="SignatureDoesNotMatch"):
        storage.read(f"{s3}/a")
    for name in fake.KEYS:
        monkeypatch.delenv(name)
    with pytest.raises(PermissionError, match="set AWS_ACCESS_KEY_ID"):
        storage.read(f"{s3}/a")


def test_the_feeds_give_what_they_give_from_a_disk(s3, source, root):
    helpers.shard(source, root)
    upload(root, uri := f"{s3}/root")
    here, there = (
        [
            np.concatenate(p)
            for p in zip(*shardline.load(r, "train", 8, seed=1, cache="none"), strict=True)
        ]
        for r in (root, uri)
    )
    for ours, theirs in zip(here, there, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert helpers.train(uri, helpers.LINEAR)["steps"] == 4 * (len(here[0]) // 8)


@pytest.mark.slow
def test_the_whole_pipeline_survives_a_kill_and_two_runs_at_once(s3, source):
    source = upload(source, f"{s3}/my photos")
    root, model = f"{s3}/my root", {"model.name": "user_models:fragile"}
    settings = helpers.SMALL | model | {"train.epochs": 3, "train.augment": "none"}
    command = ["run", source, "--root", root, *helpers.flags(settings)]
    in_third_epoch = {"STOP": "SIGKILL 23"}  # The second checkpoint has waited for the first.
    killed = helpers.cli(*command, status=1, env=in_third_epoch)
    assert "The train step ended without a result" in killed.stderr

    both = [
        subprocess.Popen(helpers.command_line(*command, "--json"), stdout=subprocess.PIPE)
        for _ in range(2)
    ]
    ended = [json.loads(process.communicate()[0]) for process in both]
    assert {run["status"] for run in ended} <= {"promoted", "kept"}, ended
    assert {(run["dataset"]["counts"]["written"], run["dataset"]["decoded"]) for run in ended} == {
        (120, 0)
    }
    assert min(run["training"]["resumed_from_step"] for run in ended) > 0
    promoted = [run["training"]["model"] for run in ended if run["status"] == "promoted"]
    assert sorted(entry.model for entry in champion.history(root)) == sorted(promoted) != []
    assert maintaining.verify(root).ok
    assert helpers.run(source, root, settings)["status"] == "unchanged"
