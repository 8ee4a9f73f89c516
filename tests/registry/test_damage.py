"""Damage is seen, blocks as little as it can, and is repaired."""

import json
import random
import re
import shlex
import shutil
import signal

import pyarrow.parquet as pq
import pytest

from shardline import ShardlineError
from shardline.records import store
from shardline.records.runs import RunRequest
from shardline.registry import champion, journal, outcomes
from shardline.settings import Retention
from shardline.steps import promoting
from shardline.steps.maintaining import prune, repair, verify
from tests import helpers
from tests.helpers import QUICK, SMALL, cli, cli_json, contents, flags, put
from tests.release.conftest import FIXTURES


def cut(file, rng=None):
    data = file.read_bytes()
    file.write_bytes(data[: rng.randrange(1, len(data)) if rng else len(data) // 2])


def flip(file, rng):
    data = bytearray(file.read_bytes())
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    file.write_bytes(data)


def swap_classes(file):
    record = json.loads(file.read_text())
    file.write_text(json.dumps(record | {"classes": record["classes"][::-1]}, indent=1))


def damaged(root):
    return [damage.path for damage in verify(str(root)).damaged]


HARMS = {
    "cut": cut,
    "emptied": lambda file, _: file.write_bytes(b""),
    "deleted": lambda file, _: file.unlink(),
    "flipped": flip,
}
ONLY_A_CACHE_OR_A_LOG = re.compile(r"cache/|tensorboard/|features/|runs/.*/log\.txt")


def is_a_cache_s_absence(name, harm):
    """A killed job leaves the same: data that no record has committed."""
    uncommitted = r"checkpoints/.*\.json|unpacked/.*\.parquet|shards/.*/none-"
    return harm == "deleted" and re.match(uncommitted, name)


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """A root with a file of nearly every kind, and some of the user's among them."""
    folder = tmp_path_factory.mktemp("varied")
    source, root = helpers.make_source(folder / "source", 20), folder / "root"
    put(source / "red/bad.jpg", b"junk")
    helpers.run(source, root, helpers.TRAINED)
    archive = shutil.make_archive(folder / "photos", "zip", helpers.make_source(source, 24))
    helpers.run(archive, root, QUICK)
    assert helpers.run(archive, root, QUICK)["status"] == "unchanged"
    fragile = flags(SMALL | {"model.name": "user_models:fragile"})
    cli("train", "--root", root, *fragile, env={"STOP": f"{signal.SIGTERM.name} 9"}, status=1)
    ours = sorted(str(path.relative_to(root)) for path in contents(root))
    for place in {path.parent for path in contents(root)}:
        put(place / "mine.json", b"mine")
    assert verify(str(root)).ok
    return root, archive, ours


def harm_one(varied, root, name, harm, rng):
    """Returns the user's files."""
    shutil.copytree(varied[0], root)
    HARMS[harm](root / name, rng)
    if not ONLY_A_CACHE_OR_A_LOG.match(name) and not is_a_cache_s_absence(name, harm):
        assert not verify(str(root)).ok, (name, harm)
    before = contents(root)
    assert repair(str(root)).ok, (name, harm)
    kept = set(contents(root).values())
    lost = [p for p, data in before.items() if data not in kept and p.parent.parent.name != "runs"]
    assert [path for path in lost if "spares" not in path.parts] == [], "a repair deletes nothing"
    return {path: data for path, data in before.items() if path.name == "mine.json"}


def kinds(names):
    by_kind = {}
    for name in names:
        by_kind.setdefault(re.sub(r"[0-9a-f-]{8,}", "*", name), []).append(name)
    return list(by_kind.values())


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
def test_verify_notices_and_repairs_any_harm_to_each_kind_of_file(varied, tmp_path, harm):
    rng = random.Random(harm)
    for number, names in enumerate(kinds(varied[2])):
        name = rng.choice([name for name in names if (varied[0] / name).stat().st_size > 1] or [""])
        mine = name and harm_one(varied, tmp_path / str(number), name, harm, rng)
        assert not name or mine.items() <= contents(tmp_path / str(number)).items()


@pytest.mark.parametrize("seed", range(10))
def test_after_any_one_file_is_harmed_and_repaired_a_run_works(varied, root, seed):
    rng = random.Random(seed)
    names = [name for name in varied[2] if not ONLY_A_CACHE_OR_A_LOG.match(name)]
    mine = harm_one(varied, root, rng.choice(rng.choice(kinds(names))), rng.choice([*HARMS]), rng)
    ended = helpers.run(varied[1], root, QUICK | {"retention.auto": True, "retention.days": 0})
    assert ended["status"] in outcomes.FINISHED
    assert ended["warnings"] == []
    assert champion.model(str(root), champion.current(str(root)).model)
    assert verify(str(root)).ok
    assert mine.items() <= contents(root).items()


def remove_checksum(file):
    if file.suffix == ".json":
        record = json.loads(file.read_text())
        del record["checksum"]
        file.write_text(json.dumps(record, indent=1))
    else:
        table = pq.read_table(file)
        pq.write_table(table.replace_schema_metadata({"format": "1"}), file)


def test_a_record_whose_checksum_was_removed_is_damaged(varied, root):
    shutil.copytree(varied[0], root)
    with_checksum = [
        name for name in varied[2] if re.fullmatch(r"(?!cache|unpacked).*\.(json|parquet)", name)
    ]
    for name, *_ in kinds(with_checksum):
        whole = (root / name).read_bytes()
        remove_checksum(root / name)
        assert name in damaged(root)
        (root / name).write_bytes(whole)
    assert len(kinds(with_checksum)) > 20


def test_a_deleted_champion_is_named_and_the_printed_advice_restores_the_one_before(used):
    shutil.rmtree(used.root / "models" / used.models[1])
    assert damaged(used.root) == [f"models/{used.models[1]}/model.json"]
    with pytest.raises(ShardlineError, match="is missing") as refusal:
        helpers.run(used.source, used.root, QUICK)
    advice = shlex.split(re.search("`shardline (.*)`", str(refusal.value))[1])
    assert f"the champion is {used.models[0]}" in cli(*advice).stdout
    ended = helpers.run(used.source, used.root, QUICK)
    assert ended["status"] == "promoted"
    assert ended["training"]["reused"] is False


@pytest.mark.parametrize("harm", [cut, swap_classes, lambda file: file.unlink()])
def test_a_manifest_comes_back_from_its_backup_copy(used, harm):
    file = used.root / "datasets" / used.datasets[1] / "manifest.json"
    before = file.read_bytes()
    harm(file)
    assert damaged(used.root) == [str(file.relative_to(used.root))]
    with pytest.raises(ShardlineError, match="verify --repair"):
        helpers.train(used.root, QUICK)
    (done,) = cli_json("verify", "--repair", "--root", used.root)["repaired"]
    assert done["action"] == "Restored from its backup copy."
    assert file.read_bytes() == before


@pytest.mark.parametrize("gone", [["datasets", "shards"], ["shards"]])
def test_a_run_rebuilds_what_is_gone_and_does_not_train_again(used, gone):
    for area in gone:
        shutil.rmtree(used.root / area)
    ended = helpers.run(used.source, used.root, QUICK)
    assert ended["dataset"]["decoded"] == 126
    assert ended["training"]["reused"]
    assert helpers.run(used.source, used.root, QUICK)["status"] == "unchanged"


def test_a_shard_whose_images_have_left_the_source_takes_its_datasets_aside(source, root):
    first = helpers.shard(source, root)["id"]
    (shard,) = sorted(root.glob("shards/*/test-*.tfrecord"))[:1]
    cut(shard)
    moved = shutil.move(source, source.with_name("moved"))
    result = repair(str(root))
    assert result.ok
    assert list(root.glob("datasets/*")) == []
    assert (root / result.set_aside / "datasets" / first / "manifest.json").exists()
    assert 0 < helpers.shard(moved, root)["decoded"] < 120


@pytest.mark.parametrize("record", ["run", "scan", "train", "promote"])
def test_an_old_run_s_damage_blocks_nothing(used, record):
    for id in used.runs:
        (used.root / "runs" / id / f"{record}.json").write_bytes(b"")
    statuses = [run["status"] for run in cli_json("status", "--root", used.root)["runs"]]
    assert statuses == ["damaged" if record == "promote" else "promoted"] * 2
    assert prune(str(used.root), Retention(days=0, predecessors=0)).bytes > 0
    assert helpers.run(used.source, used.root, QUICK)["status"] == "unchanged"
    assert len(damaged(used.root)) == 2


def test_settings_that_are_not_today_s_stop_neither_status_nor_prune(used):
    file = f"runs/{used.runs[0]}/run.json"
    request = store.read(str(used.root), file, RunRequest)
    request.given["train"]["momentum"] = request.settings["train"]["momentum"] = 0.9
    store.write(str(used.root), file, request)
    assert [outcomes.summary(run).status for run in journal.all_runs(str(used.root))] == [
        "promoted"
    ] * 2
    assert prune(str(used.root), Retention(days=0, predecessors=0)).bytes > 0
    assert verify(str(used.root)).ok


def test_a_damaged_model_is_trained_again_and_cannot_be_promoted(used):
    worse = helpers.TRAINED | {"train.learning_rate": 1e-9}
    first = helpers.run(used.source, used.root, worse)["training"]["model"]
    cut(used.root / "models" / first / "model.keras")
    with pytest.raises(ShardlineError, match="fails its checksum"):
        promoting.promote_by_hand(str(used.root), first)
    again = helpers.run(used.source, used.root, worse)["training"]
    assert again["reused"] is False
    assert again["model"] != first


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("log/champion/*2.json", cut),
        ("log/champion/*2.json", lambda file: file.unlink()),
        ("log/champion/*4.json", lambda file: file.write_text(file.read_text()[:-40])),
        ("datasets/*/manifest.json", swap_classes),
        ("datasets/*/index.parquet", cut),
    ],
)
def test_a_root_of_the_first_release_is_repaired_without_checksums_or_backups(
    tmp_path, pattern, harm
):
    shutil.unpack_archive(FIXTURES["ba2deb9"], tmp_path)
    root = tmp_path / "root"
    before, file = list(champion.in_force(str(root))), sorted(root.glob(pattern))[0]
    harm(file)
    assert damaged(root) == [str(file.relative_to(root))]
    assert repair(str(root)).ok
    assert [entry.model for entry in champion.in_force(str(root))] == [e.model for e in before]


def test_a_root_in_a_bucket_is_repaired_and_pruned_too(used, gcs):
    cut(used.root / "log/champion/00000002.json")
    cut(used.root / "models" / used.models[0] / "head.npz")
    root = gcs.upload(used.root, "root")
    result = repair(root)
    assert result.ok
    assert len(result.repaired) == 2
    assert champion.current(root).model == used.models[1]
    assert prune(root, Retention(days=0)).removed["datasets"] == [used.datasets[0]]
    assert verify(root).ok
