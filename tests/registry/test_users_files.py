"""Only what Shardline wrote is ever deleted."""

import json
import shutil

import pytest

from shardline import InputError, ShardlineError
from shardline.datasets import build
from shardline.datasets import listing as listings
from shardline.registry import champion
from shardline.settings import Retention
from shardline.steps import promoting, scanning
from shardline.steps.maintaining import prune, verify
from tests import helpers
from tests.helpers import QUICK, SMALL, age, cli, cli_json, contents, flags, put

AT_ONCE = Retention(days=0, predecessors=0)
AUTOMATIC = {"retention.auto": True, "retention.days": 0}
MINE = (
    *("models/my_model.py", "models/v1/model.keras", "models/0123456789-abcd/model.keras"),
    *("checkpoints/epoch-3.json", "datasets/0123456789abcdef/photo.jpg", "shards/train.tfrecord"),
    *("features/notes.parquet", "work/todo.json", "tensorboard/mine/events.out.tfevents.1"),
    *("runs/exp1/train.json", "scans/chest.png", "unpacked/a.pack", "log/champion/notes.txt"),
)


def test_a_project_folder_as_the_root_keeps_its_photos_and_its_code(tmp_path):
    helpers.make_source(tmp_path / "datasets/photos")
    for name in MINE:
        put(tmp_path / name, b"precious")
    age(tmp_path)
    mine = contents(tmp_path)
    cli("shard", "datasets/photos", "--root", ".", *flags(SMALL | AUTOMATIC), cwd=tmp_path)
    helpers.shard(tmp_path / "datasets/photos", tmp_path, {"data.image_size": 8})
    pruned = cli_json("prune", "--root", ".", "--set", "retention.days=0", cwd=tmp_path)
    assert len(pruned["removed"]["datasets"]) == 1
    assert mine.items() <= contents(tmp_path).items()
    assert verify(str(tmp_path)).ok


@pytest.mark.parametrize("command", [["prune"], ["verify"], ["verify", "--repair"]])
def test_a_project_folder_that_has_runs_is_no_root(tmp_path, command):
    for name in (*MINE, "runs/exp1/run.json"):
        put(tmp_path / name, b'{"format": 1}')
    age(tmp_path)
    before = contents(tmp_path)
    assert "not a Shardline root" in cli(*command, "--root", tmp_path, status=2).stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("place", ["red", "red/out", "."])
def test_a_root_that_overlaps_a_class_folder_is_refused_before_anything_is_written(source, place):
    before = sorted(source.rglob("*"))
    done = cli("shard", source, "--root", source / place, status=2)
    assert "Give --root a folder of its own" in done.stderr
    assert sorted(source.rglob("*")) == before


def test_a_source_that_the_root_would_write_into_is_refused(tmp_path):
    with pytest.raises(InputError, match="one of the folders that the root writes to"):
        helpers.shard(helpers.make_source(tmp_path / "datasets", 2), tmp_path)


def test_links_are_never_followed_and_a_user_s_file_outlives_the_model_beside_it(used, tmp_path):
    outside = tmp_path / "outside"
    shutil.move(used.root / "datasets" / used.datasets[0], outside / "dataset")
    (used.root / "datasets" / used.datasets[0]).symlink_to(outside / "dataset")
    shutil.move(used.root / "scans", outside / "scans")
    (used.root / "scans").symlink_to(outside / "scans")
    (used.root / "datasets/photos").symlink_to(put(outside / "photos/1.jpg", b"mine").parent)
    note = put(used.root / "models" / used.models[0] / "notes.txt", b"mine")
    before = contents(outside)
    assert prune(str(used.root), AT_ONCE).removed["models"] == [used.models[0]]
    assert contents(outside) == before
    assert list(note.parent.iterdir()) == [note]


@pytest.mark.parametrize("typed", ["{}/", "{:.8}"])
def test_an_id_with_a_slash_or_cut_short_is_promoted_as_the_id_itself(used, typed):
    assert (
        promoting.promote_by_hand(str(used.root), typed.format(used.models[0])).champion
        == used.models[0]
    )
    prune(str(used.root), AT_ONCE)
    assert (used.root / "models" / used.models[0] / "head.npz").exists()


def test_an_id_that_the_first_release_logged_with_its_slash_still_protects_the_champion(used):
    entry = {"format": 1, "action": "promote", "model": f"{used.models[0]}/", "best": None}
    entry |= {"reason": "By hand.", "run": None, "number": 3, "time": "2026-01-01T00:00:00+00:00"}
    put(used.root / "log/champion/00000003.json", json.dumps(entry).encode())
    assert prune(str(used.root), AT_ONCE).removed["models"] == []
    assert champion.current(str(used.root)).model == used.models[0]


@pytest.mark.parametrize("typed", ["", "/", ".", "../../x", "../models/{}", "ffffffff"])
def test_anything_else_is_an_unknown_id(used, typed):
    with pytest.raises(InputError, match="There is no model"):
        promoting.promote_by_hand(str(used.root), typed.format(used.models[0]))
    assert champion.current(str(used.root)).number == 2


def test_the_short_ids_that_status_prints_work(used):
    row = cli("status", "--root", used.root).stdout.splitlines()[2].split()
    result = cli_json("evaluate", "--root", used.root, "--dataset", row[3], "--model", row[5][:6])
    assert result["dataset"] == used.datasets[0]
    assert result["model"] == used.models[0]


@pytest.mark.parametrize("lost", ["models/{}/model.json", "log/champion/00000002.json"])
def test_nothing_is_pruned_while_the_root_is_damaged(used, lost):
    (used.root / lost.format(used.models[1])).unlink()
    before = contents(used.root)
    with pytest.raises(ShardlineError, match=r"(?s)Nothing was pruned.*verify --repair"):
        prune(str(used.root), AT_ONCE)
    assert contents(used.root) == before


@pytest.mark.slow
def test_a_promotion_stands_when_pruning_then_fails(used):
    (used.root / "datasets" / used.datasets[0] / "manifest.json").write_text("{")
    settings = SMALL | QUICK | AUTOMATIC | {"train.seed": 1}
    done = cli("run", used.source, "--root", used.root, *flags(settings))
    assert "\nPromoted " in done.stdout
    assert "Warning   Could not prune" in done.stdout


def test_a_dataset_between_its_index_and_its_manifest_is_safe(used):
    run = helpers.start(used.root, "shard", used.source, {"data.image_size": 8})
    listing = listings.load(run.root, scanning.scan(run).listing)
    dataset, _, _ = build.build(listing, run.root, run.settings, None)
    assert prune(run.root, AT_ONCE).running == [run.id]
    dataset.commit()
    assert verify(run.root).ok


def test_a_prune_that_was_killed_is_no_damage_and_the_next_one_finishes_it(used):
    folder = used.root / "models" / used.models[0]
    (folder / "model.json").rename(folder / "pruned.json")
    (folder / "head.npz").unlink()
    assert verify(str(used.root)).ok
    prune(str(used.root), AT_ONCE)
    assert not folder.exists()
