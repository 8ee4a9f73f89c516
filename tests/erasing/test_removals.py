"""Images that leave the source are erased after the retention time, and no others."""

import shutil

import pytest

from shardline import Classifier, InputError
from shardline.datasets import dataset as datasets
from shardline.datasets.decision_log import Decisions
from shardline.registry import accepted, champion, models, pins
from shardline.settings import Retention
from shardline.steps import maintaining, promoting
from tests import helpers
from tests.erasing.conftest import SIZE, plant, use_everything
from tests.erasing.traces import NAME, Traces, planted
from tests.helpers import QUICK, put

AT_ONCE = QUICK | {"retention.days": 0}
NEVER_PROMOTED = {"gate.min_images": 10_000}


def erased_now(root):
    result = maintaining.prune(str(root), Retention(days=0))
    assert maintaining.verify(str(root)).ok
    return result.erased


@pytest.mark.parametrize("place", ["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def test_a_deleted_image_and_an_unwanted_capture_go_after_the_retention_time(
    place, tmp_path, request
):
    root = tmp_path / "root" if place == "folder" else "gs://bucket/root"
    if place == "bucket":
        request.getfixturevalue("gcs")
    files = plant(source := helpers.make_source(tmp_path / "source", **SIZE))
    served = use_everything(source, root, QUICK)
    traces = Traces(root, [*(file.read_bytes() for file in files), *served[:2]])
    for file in files:
        file.unlink()
    Decisions(str(root)).withdraw(Decisions(str(root)).feedback().popitem()[1], "Ada")
    assert helpers.run(source, root, QUICK | NEVER_PROMOTED)["status"] == "kept"
    assert "shards" in traces.areas("pixels"), "they are kept for the retention time"

    pins.pin(str(root), best := champion.current(str(root)).model, "")
    assert helpers.run(source, root, AT_ONCE | NEVER_PROMOTED)["status"] == "unchanged"
    left = {name for _, name in traces.find()}
    assert {name.rpartition("/")[0] for name in left if "/decisions/" not in name} <= {
        "review/captured",
        "review/recent",
        *(name.rpartition("/")[0] for name in left if name.endswith("report.html")),
    }, "only the capture that still waits for review"
    assert maintaining.verify(str(root)).ok
    assert accepted.find(str(root)).lost_images == {"green": 1, "red": 1}, "losses still add up"
    assert promoting.rollback(str(root)).previous == best
    assert Classifier.load(root).predict([source / "red/0.png"])[0].label == "red"


def test_the_run_says_that_erasing_wins_over_a_pin(source, root):
    first = helpers.run(source, root, QUICK)["training"]["model"]
    pins.pin(str(root), first, "")
    (source / "red/0.png").unlink()
    assert pins.lost_images(first) in helpers.run(source, root, AT_ONCE)["warnings"]
    assert len(datasets.read(str(root), models.read(str(root), first).card.dataset).index()) == 119


def test_a_deletion_too_small_to_train_for_is_erased_too(source, root):
    file, settings = put(source / f"red/{NAME}.png", planted(0)), {"data.min_changed": 5}
    helpers.run(source, root, QUICK | settings)
    traces = Traces(root, [file.read_bytes()])
    file.unlink()
    assert helpers.run(source, root, AT_ONCE | settings)["status"] == "unchanged"
    assert traces.find() == set()
    assert helpers.run(source, root, QUICK | settings)["dataset"]["decoded"] == 0


def test_an_image_whose_file_was_overwritten_goes_and_its_name_stays(source, root):
    file = put(source / f"red/{NAME}.png", planted(0))
    helpers.shard(source, root)
    traces = Traces(root, [file.read_bytes()])
    put(file, helpers.picture("another", helpers.COLOURS["red"]))
    helpers.shard(source, root)
    assert erased_now(root) == 1
    assert {kind for kind, _ in traces.find()} == {"name"}


def unmount(source, _):
    shutil.rmtree(source)
    source.mkdir()


def copy_half(source, _):
    for file in source.glob("*/*.png"):
        file.unlink()


@pytest.mark.parametrize("mishap", [unmount, copy_half])
def test_a_source_that_is_refused_costs_nothing(mishap, source, root):
    helpers.run(source, root, QUICK)
    before = helpers.stored_files(root)
    mishap(source, root)
    with pytest.raises(InputError):
        helpers.run(source, root, AT_ONCE)
    assert erased_now(root) == 0
    assert helpers.stored_files(root) == before


def test_only_what_is_really_gone_is_erased(source, root, tmp_path):
    pins.pin(str(root), first := helpers.run(source, root, QUICK)["training"]["model"], "")
    (source / "red/0.png").rename(source / "red/renamed.png")
    (source / "red/1.jpeg").write_bytes((source / "red/1.jpeg").read_bytes()[:300])
    away = (source / "green/0.png").rename(tmp_path / "away.png")
    settings = QUICK | {"data.exclude": ["blue/0.png"]}
    helpers.run(source, root, settings)
    away.rename(source / "green/0.png")
    helpers.run(source, root, settings)
    assert erased_now(root) == 0

    other = helpers.make_source(tmp_path / "other")
    with pytest.raises(InputError) as refused:
        helpers.shard(other, root)
    helpers.shard(
        other, root, {"data.accept_change": refused.value.choices[0][1].partition("=")[2]}
    )
    assert erased_now(root) == 0, "the first source is still there"
    assert len(datasets.read(str(root), models.read(str(root), first).card.dataset).index()) == 120


def test_the_features_of_an_evicted_capture_go(used):
    for file in used.root.glob("review/captured/*"):
        file.unlink()
    traces = Traces(used.root, [planted("waiting")])
    maintaining.prune(str(used.root), Retention())
    assert traces.areas("features")
    helpers.age(used.root)
    (used.root / "cache/pruned.json").unlink()
    maintaining.prune(str(used.root), Retention())
    assert not traces.areas("features")
    assert helpers.train(used.root, QUICK | {"train.seed": 3})["embedded"] == 0


def test_the_only_copy_of_an_image_stays_even_if_its_decision_is_lost(used):
    (copy,) = used.root.glob("review/images/*")
    for file in used.root.glob("**/log/decisions/00000001.json"):
        file.write_bytes(b"")
    assert maintaining.repair(str(used.root)).ok
    helpers.shard(used.source, used.root, {"retention.days": 0})
    assert copy.exists()
