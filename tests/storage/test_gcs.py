import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardline import storage
from shardline.datasets import dataset as datasets
from shardline.records import logs
from shardline.records.logs import ModelEntry
from shardline.registry import champion, journal, outcomes
from shardline.steps import evaluating, promoting, scanning, sharding, training
from tests import helpers
from tests.helpers import SMALL, cli, cli_json, flags

ROOT = "gs://bucket/my root"


@pytest.fixture(params=["local", "gcs", "s3"])
def folder(request, tmp_path):
    if request.param == "local":
        return str(tmp_path / "data [v2]")
    store = request.getfixturevalue(request.param)
    return f"{store if request.param == 's3' else 'gs://bucket'}/data [v2]"


def test_the_back_ends_keep_one_contract(folder):
    names = ["a[1].jpg", "b/100%?#*.png", "b/é.png"]
    for name in names:
        storage.write(f"{folder}/{name}", name.encode())
    storage.write(f"{folder}-beside/other", b"shares only a prefix")
    assert [(file.name, file.size) for file in storage.walk(folder)] == [
        (n, len(n.encode())) for n in names
    ]
    assert storage.children(folder) == ["a[1].jpg", "b"]
    assert storage.read(f"{folder}/{names[1]}", 2, 4) == b"100%"
    assert storage.is_folder(f"{folder}/b")
    assert not storage.exists(f"{folder}/b")
    with pytest.raises(FileExistsError):
        storage.create(f"{folder}/{names[0]}", b"second")
    with pytest.raises(FileNotFoundError):
        storage.read(f"{folder}/absent")

    large = random.Random(0).randbytes(9 << 20)  # Large enough for a resumable upload.
    with storage.staging(folder) as scratch:
        helpers.put(scratch / "deep/large", large)
        checksum = storage.crc32c(str(scratch / "deep/large"))
        storage.publish(scratch, f"{folder}/c")
    assert storage.crc32c(f"{folder}/c/deep/large") == checksum
    with storage.local_copy(f"{folder}/c") as copy:
        assert (copy / "deep/large").read_bytes() == large
    storage.move(f"{folder}/c/deep/large", f"{folder}/d/moved")
    assert storage.read(f"{folder}/d/moved") == large
    for file in list(storage.walk_without_links(folder)):
        storage.delete(f"{folder}/{file.name}")
    for name in ("b", "c/deep", "c", "d", ""):
        storage.delete_if_empty(storage.join(folder, name))
    assert not storage.is_folder(folder)


def test_a_scan_takes_ids_from_the_listing_and_they_equal_local_ones(gcs, source, root):
    uri = gcs.upload(source, "photos")
    storage.write(f"{uri}/red_$folder$", b"")
    gcs.page_size = 50
    gcs.requests.clear()
    scanning.scan(helpers.start(root, "shard", uri))
    assert {path for _, path in gcs.requests} <= {
        "/storage/v1/b/bucket/o",
        "/storage/v1/b/bucket/o/photos",
    }
    remote, local = helpers.shard(uri, root), helpers.shard(source, root)
    assert remote["counts"]["found"] == 120
    assert remote["decoded"] == 120
    assert local["decoded"] == 0


def test_a_log_entry_whose_answer_was_lost_still_counts_as_won(gcs):
    log = logs.models(ROOT)
    gcs.fail("POST", "upload", "lost")
    assert log.append_after(0, ModelEntry(model="first"))
    assert not log.append_after(0, ModelEntry(model="second"))


@pytest.mark.slow
def test_the_whole_pipeline_survives_paging_throttling_and_cut_connections(gcs, source):
    uri = gcs.upload(source, "my photos [v2]")
    rng, injected = random.Random(0), []

    def fault(request):
        injected.append(rng.choice([429, 503, "cut", "lost"]) if rng.random() < 0.05 else None)
        return injected[-1]

    gcs.page_size, gcs.fault = 50, fault
    ended = cli_json("run", uri, "--root", ROOT, *flags(SMALL))
    assert ended["status"] == "promoted"
    assert ended["evaluation"]["accuracy"] == 1
    assert ended["dataset"]["counts"]["written"] == 120
    assert {429, 503, "cut", "lost"} <= set(injected)
    assert any(path.startswith("/bucket/my root/shards/") for _, path in gcs.requests), (
        "tf.data streamed"
    )
    assert storage.exists(ended["log"])
    assert cli_json("run", uri, "--root", ROOT, *flags(SMALL))["status"] == "unchanged"
    assert {answer["label"] for answer in cli_json("predict", f"{uri}/red", "--root", ROOT)} == {
        "red"
    }


@pytest.mark.slow
def test_two_runs_racing_to_promote_leave_one_champion_and_both_in_the_history(gcs, source, root):
    judged = {}
    for seed in (1, 2):
        run = helpers.start(root, "run", source, {"train.seed": seed})
        scanning.scan(run)
        dataset = sharding.shard(run).id
        judged[run.id] = evaluating.evaluate(run, training.train(run, dataset).model, dataset)
    moved = gcs.upload(root, "root")
    gcs.latency = 0.02
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda id: promoting.promote(helpers.rejoin(moved, id), judged[id]), judged))

    ended = {run.status: run for run in map(outcomes.summary, journal.all_runs(moved))}
    assert ended.keys() == {"promoted", "kept"}
    assert "champion changed" in ended["kept"].reason
    (entry,) = champion.history(moved)
    assert entry.model == ended["promoted"].training.model


def test_an_upload_that_keeps_failing_fails_the_step_and_publishes_nothing(gcs, source):
    gcs.fault = lambda request: 503 if b'.tfrecord"' in request.body[:600] else None
    brief = {"SHARDLINE_RETRY_SECONDS": "1"}
    done = cli("shard", source, "--root", ROOT, *flags(SMALL), status=1, env=brief)
    assert "Cloud Storage failed" in done.stderr
    assert datasets.previous(ROOT) is None
    assert list(storage.walk(f"{ROOT}/shards")) == []


def test_a_refusal_says_how_to_sign_in(gcs, root):
    gcs.fault = lambda request: 403
    done = cli("shard", "gs://bucket/private", "--root", root, status=1)
    assert "gcloud auth application-default login" in done.stderr


def test_without_credentials_a_bucket_is_read_anonymously(gcs, tmp_path):
    """Not through the emulator's variable, which would make the client anonymous by itself."""
    storage.write("gs://bucket/public/a", b"open to all")
    script = "from shardline import storage; print(storage.read('gs://bucket/public/a'))"
    environment = {**gcs.environment, "HOME": str(tmp_path), "NO_GCE_CHECK": "true"}
    del environment["STORAGE_EMULATOR_HOST"]
    environment["REQUESTS_CA_BUNDLE"] = environment["CURL_CA_BUNDLE"]
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, check=True
    )
    assert b"open to all" in done.stdout


@pytest.mark.parametrize(
    ("kind", "suits"), [("authorized_user", True), ("external_account", False)]
)
def test_tensorflow_reads_a_bucket_itself_only_with_credentials_that_it_knows(
    tmp_path, kind, suits
):
    nowhere = "http://127.0.0.1:1"
    described = dict.fromkeys(("client_id", "client_secret", "refresh_token", "audience"), "x") | {
        "type": kind,
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": nowhere,
        "credential_source": {"file": str(tmp_path / "token")},
    }
    key = helpers.put(tmp_path / "key.json", json.dumps(described).encode())
    script = "from shardline import storage; print(storage.suits_tensorflow('gs://b/root'))"
    variables = {"GOOGLE_APPLICATION_CREDENTIALS": str(key), "GOOGLE_CLOUD_PROJECT": "p"}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | variables | {"https_proxy": nowhere}
    )
    assert printed.strip() == str(suits).encode()


def test_a_requester_pays_bucket_is_read_once_a_project_is_named(gcs, source, root, monkeypatch):
    uri = gcs.upload(source, "photos")
    gcs.is_requester_pays = True
    with pytest.raises(PermissionError, match="set GOOGLE_CLOUD_QUOTA_PROJECT"):
        helpers.shard(uri, root)
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "my-project")
    assert helpers.shard(uri, root)["counts"]["written"] == 120
