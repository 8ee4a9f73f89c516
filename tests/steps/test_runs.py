"""When a run trains, and how it ends."""

import shutil

import pytest

from shardline import InputError, ShardlineError
from shardline.registry import champion, journal, outcomes
from shardline.steps import evaluating, promoting, scanning, sharding, training
from tests import helpers


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    ended = helpers.run(helpers.make_source(folder / "source"), folder / "root")
    assert ended["status"] == "promoted"
    return folder


@pytest.fixture
def root(finished, tmp_path):
    return shutil.copytree(finished / "root", tmp_path / "root")


def changed(source, root, settings=None, **options):
    return scanning.scan(helpers.start(root, "run", source, settings, **options)).changed


@pytest.mark.parametrize(
    "change",
    [
        lambda source: helpers.put(source / "red/new.png", helpers.picture("new")),
        lambda source: helpers.put(source / "red/0.png", helpers.picture("new")),
        lambda source: (source / "red/0.png").rename(source / "blue/moved.png"),
        lambda source: (source / "red/0.png").unlink(),
    ],
    ids=["added", "replaced", "relabelled", "deleted"],
)
def test_one_changed_image_retrains(source, root, change):
    assert not changed(source, root)
    change(source)
    assert changed(source, root)


def test_paths_copies_ignored_files_and_infrastructure_do_not_retrain(source, root):
    (source / "red/0.png").rename(source / "red/renamed.png")
    shutil.copy(source / "red/2.png", source / "red/copy.png")
    helpers.put(source / "red/Thumbs.db", b"junk")
    settings = {"train.steps_per_execution": 3, "train.cache": "none", "train.accelerator": "cpu"}
    ended = helpers.run(source, root, settings)
    assert ended["status"] == "unchanged"
    assert ended["training"]["model"] == champion.current(str(root)).model


@pytest.mark.parametrize(
    "settings", [{"train.epochs": 5}, {"data.image_size": 12}, {"data.test": 0.4}]
)
def test_a_setting_that_affects_the_result_retrains(source, root, settings):
    assert changed(source, root, settings)


def test_force_trains_a_new_model(source, root):
    first = champion.current(str(root)).model
    forced = helpers.run(source, root, force=True)["training"]
    assert forced["model"] != first
    assert forced["reused"] is False
    assert forced["resumed_from_step"] == 0


def test_a_run_that_failed_after_sharding_sets_no_baseline(source, root):
    helpers.put(source / "red/new.png", helpers.picture("new"))
    run = helpers.start(root, "run", source)
    scanning.scan(run)
    sharding.shard(run)
    assert outcomes.summary(run).status == "unfinished"
    with pytest.raises(ShardlineError, match="train step ended without a result"):
        outcomes.require_outcome(str(root), run.id)
    assert outcomes.summary(run).status == "failed"
    assert changed(source, root)


@pytest.mark.slow
def test_a_verdict_against_a_former_champion_promotes_nothing_and_is_judged_again(source, root):
    slow = helpers.start(root, "run", source, {"train.seed": 1})
    scanning.scan(slow)
    dataset = sharding.shard(slow).id
    evaluation = evaluating.evaluate(slow, training.train(slow, dataset).model, dataset)
    assert evaluation.verdict.promote
    quick = helpers.run(source, root, {"train.seed": 2})

    ended = promoting.promote(slow, evaluation)
    assert ended.status == "kept"
    assert ended.champion == quick["training"]["model"]
    again = helpers.run(source, root, {"train.seed": 1})
    assert again["status"] == "promoted"
    assert again["training"]["reused"]


def test_a_retried_promote_step_recognises_its_own_entry(root):
    (run,) = journal.all_runs(str(root))
    assert (
        promoting.promote(helpers.rejoin(root, run.id), run.result(journal.EVALUATE)).status
        == "promoted"
    )
    assert champion.current(str(root)).number == 1


def test_a_worse_challenger_is_kept_out(source, root):
    first = champion.current(str(root)).model
    ended = helpers.run(source, root, {"train.learning_rate": 1e-9})
    assert ended["status"] == "kept"
    assert champion.current(str(root)).model == first
    assert not changed(source, root, {"train.learning_rate": 1e-9})


@pytest.mark.parametrize(
    ("folder", "settings", "message"),
    [
        ("missing", {}, "does not exist"),
        ("empty", {}, "it is empty"),
        ("one", {}, "'blue' had 40 images: 40 are missing"),
        ("source/red", {}, "no class folders"),
        ("source", {"train.batch_size": 128}, "fewer than one batch of 128"),
        ("source", {"data.test": 0}, "raise data.test"),
        ("source", {"model.name": "resnet18", "model.weights": "nowhere"}, "nothing at"),
        ("source", {"model.name": "nowhere:build"}, "no module 'nowhere'"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(source, root, folder, settings, message):
    (source.parent / "empty").mkdir()
    shutil.copytree(source / "red", source.parent / "one/red")
    before = helpers.stored_files(root)
    with pytest.raises(InputError, match=message):
        helpers.run(source.parent / folder, root, settings)
    assert helpers.stored_files(root) == before
    assert outcomes.summary(journal.all_runs(str(root))[-1]).status == "failed"


def test_changes_add_up_until_they_reach_the_minimum(source, root):
    settings = {"data.min_changed": 3}
    (source / "red/0.png").rename(source / "blue/relabelled.png")
    helpers.put(source / "red/new.png", helpers.picture("new"))
    ended = helpers.run(source, root, settings)
    assert ended["status"] == "unchanged"
    assert "2 images changed" in ended["reason"]
    assert changed(source, root, {**settings, "train.seed": 1})
    (source / "red/2.png").unlink()
    assert changed(source, root, settings)
