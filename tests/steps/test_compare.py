"""Leaderboards, and trials."""

import signal

import pytest

from shardline import InputError
from shardline.datasets import dataset as datasets
from shardline.registry import journal
from shardline.settings import Settings, parsing
from shardline.steps import comparing
from tests import helpers
from tests.helpers import cli, cli_json, flags


@pytest.mark.slow
def test_killed_trials_resume_and_the_winners_file_trains_nothing_again(source, root):
    helpers.shard(source, root, {"data.validation": 0.2})
    settings = {"model.name": "user_models:fragile", "train.batch_size": 8}
    command = ["compare", "--root", root, "--try", "train.epochs=1,4", *flags(settings)]
    command += ["--try", "train.learning_rate=1e-9,0.01"]
    cli(*command, env={"STOP": "SIGKILL 25"}, status=-signal.SIGKILL)

    board = cli_json(*command)
    status = cli_json("status", "--root", root)
    resumed = [run["training"] for run in status["runs"][-4:]]
    assert [training["reused"] for training in resumed] == [True, True, False, False]
    assert resumed[2]["resumed_from_step"] > 0
    assert status["champion"] is None
    assert not list(root.glob("runs/*/evaluate.json"))
    scores = [entry["validation_score"] for entry in board["models"]]
    assert scores == sorted(scores, reverse=True)
    assert scores[0] > scores[-1]
    best = board["models"][0]
    assert best["settings"].keys() == {"train.epochs", "train.learning_rate"}
    assert best["name"] == settings["model.name"]
    assert best["settings"]["train.learning_rate"] == 0.01
    assert min(best["size_bytes"], best["latency_ms"]) > 0

    winner = parsing.from_command_line(board["settings_file"], None)
    ended = helpers.run(source, root, winner.changed())
    assert ended["training"]["model"] == best["model"]
    assert ended["training"]["reused"]
    assert "user_models:fragile" in (table := cli("status", "--root", root).stdout)
    assert "[train.epochs=1 train.learning_rate=0.01] It is the first model" in table
    listed = comparing.rank_stored(str(root), [entry["model"] for entry in board["models"][::-3]])
    assert [entry.champion for entry in listed.models] == [True, False]


def test_trials_of_the_image_size_leave_the_newest_dataset_and_survive_a_failure(source, root):
    newest = helpers.shard(source, root)["id"]
    settings = parsing.build({"train.epochs": 1})
    choices = ["data.image_size=8", "model.name=user_models:wrong_width, user_models:linear"]
    board = comparing.run_trials(
        str(root), comparing.trials(choices, settings), settings, journal.new_id()
    )
    ((trained,), (failed,)) = board.models, board.failed
    assert datasets.load(str(root), trained.dataset).preprocessing.image_size == 8
    assert "gives outputs of shape" in failed.error
    assert datasets.load(str(root)).id == newest


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("train.epochs", "expects key=a,b"),
        ("train.epochs=,", "expects key=a,b"),
        ("train.epoch=1,2", "Did you mean 'train.epochs'"),
        ("train.epochs=1,many", "train.epochs='many'"),
        ("data.validation=0.1,0.2", "cannot be tried"),
        ("gate.margin=0,1", "cannot be tried"),
        ("train.replicas=1,2", "cannot be tried"),
    ],
)
def test_a_bad_trial_is_refused_before_any_is_trained(choice, message):
    with pytest.raises(InputError, match=message):
        comparing.trials([choice], Settings())


def test_a_list_of_backbones_is_one_trial_however_it_is_written():
    grid = comparing.trials(["model.name=resnet18,[dinov2_small, resnet18]"], Settings())
    assert grid == [{"model.name": "resnet18"}, {"model.name": "dinov2_small + resnet18"}]
    for text in ("dinov2_small,resnet18", "dinov2_small + resnet18"):
        settings = parsing.from_command_line(None, [f"model.name={text}"])
        assert settings.model.name == grid[1]["model.name"]
