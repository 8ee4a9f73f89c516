import shlex
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from shardline import InputError
from shardline.datasets import dataset as datasets
from shardline.records import store
from shardline.registry import journal
from shardline.settings import Retention
from shardline.steps import scanning
from shardline.steps.maintaining import prune, verify
from tests import helpers


@pytest.fixture(scope="module")
def four_runs(tmp_path_factory):
    """Four champions in a row, each with a dataset of its own."""
    folder, ended = tmp_path_factory.mktemp("four_runs"), []
    for day in range(4):
        source = helpers.make_source(folder / "source", each=40 + day)
        ended.append(helpers.run(source, folder / "root", helpers.QUICK))
    assert {run["status"] for run in ended} == {"promoted"}
    return (
        folder,
        [run["training"]["model"] for run in ended],
        [run["dataset"]["id"] for run in ended],
    )


@pytest.fixture
def root(four_runs, tmp_path):
    return shutil.copytree(four_runs[0] / "root", tmp_path / "root")


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_prune_keeps_the_champion_its_predecessors_and_all_they_need(four_runs, root):
    folder, models, ids = four_runs
    assert prune(str(root), Retention()).bytes == 0, "everything is recent"
    before = sorted(root.rglob("*"))
    options = ["--root", root, "--set", "retention.days=0", "--set", "retention.predecessors=1"]
    planned = helpers.cli_json("prune", "--dry-run", *options)
    assert sorted(root.rglob("*")) == before
    assert helpers.cli_json("prune", *options) == {**planned, "dry_run": False}

    assert names(root / "models") == set(models[2:])
    assert names(root / "datasets") == set(ids[2:])
    used = {root / shard.path for id in ids[2:] for shard in datasets.load(str(root), id).shards()}
    assert set(root.glob("shards/*/*.tfrecord")) == used
    assert verify(str(root)).ok
    assert helpers.run(folder / "source", root, helpers.QUICK)["status"] == "unchanged"
    assert helpers.shard(folder / "source", root)["decoded"] == 0


def test_a_running_job_keeps_the_shards_that_it_may_be_reusing(four_runs, root):
    running = helpers.start(root, "run", four_runs[0] / "source", {"train.seed": 5})
    scanning.scan(running)
    result = prune(str(root), Retention(days=0, predecessors=0))
    assert result.running == [running.id]
    assert result.removed["shards"] == []
    assert result.removed["scans"] == []


def test_a_dataset_that_is_younger_than_its_run_keeps_its_shards(four_runs, root):
    """A daily run starts just before the cutoff of a week later, and stores its data just after."""
    long_ago = (datetime.now(UTC) - timedelta(days=30)).isoformat()
    for run in journal.all_runs(str(root)):
        store.write(str(root), run.file("run.json"), run.request.replace(time=long_ago))
    helpers.age(root / "shards")
    prune(str(root), Retention(predecessors=0))
    assert names(root / "datasets") == set(four_runs[2])
    assert verify(str(root)).ok


def test_a_step_after_sharding_keeps_the_files_of_its_job(root):
    helpers.start(root, "evaluate")
    task = helpers.put(root / "work/0123456789abcdef/0.json", b"[]")
    prune(str(root), Retention(days=0))
    assert task.exists()


def test_retention_can_prune_after_each_run(four_runs, root):
    settings = {
        **helpers.QUICK,
        "train.seed": 1,
        "retention.auto": True,
        "retention.days": 0,
        "retention.predecessors": 0,
    }
    ended = helpers.run(four_runs[0] / "source", root, settings)
    assert names(root / "models") == {ended["training"]["model"]}


def test_verify_names_a_damaged_model_file(four_runs, root):
    (root / "models" / four_runs[1][0] / "head.npz").write_bytes(b"gone")
    (damaged,) = verify(str(root)).damaged
    assert damaged.path == f"models/{four_runs[1][0]}/head.npz"
    assert damaged.problem == "fails its checksum"


def test_a_folder_that_is_no_root_is_left_alone(tmp_path):
    helpers.put(tmp_path / "models/mine.h5", b"precious")
    with pytest.raises(InputError, match="not a Shardline root"):
        prune(str(tmp_path), Retention(days=0))


def test_a_pinned_model_outlasts_pruning_and_gets_its_score_again(four_runs, root):
    _, (first, *_, last), ids = four_runs
    before = journal.last_evaluation(str(root), first)
    printed = helpers.cli("pin", first[:12], "--root", root, "--reason", "an audit").stdout
    everything = Retention(days=0, predecessors=0)
    prune(str(root), everything)
    assert names(root / "models") == {first, last}
    assert helpers.cli_json("status", "--root", root)["pinned"] == [first]
    again = helpers.cli_json(*shlex.split(printed.partition("shardline ")[2]))
    assert (again["dataset"], again["count"]) == (ids[0], before.count)
    assert again["log_loss"] == pytest.approx(before.log_loss)

    assert helpers.cli_json("unpin", first, "--root", root)["pinned"] == []
    assert "is not pinned" in helpers.cli("unpin", first, "--root", root, status=2).stderr
    prune(str(root), everything)
    assert names(root / "models") == {last}
    assert verify(str(root)).ok
