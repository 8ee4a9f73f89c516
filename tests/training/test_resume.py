import functools
import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from shardline.registry import models
from tests import helpers
from tests.helpers import SMALL, cli, cli_json, flags
from tests.training import probe

SETTINGS = {
    **SMALL,
    "model.name": "user_models:fragile",
    "train.steps_per_execution": 3,
}


def weights(root):
    model = helpers.keras_model(root)
    return np.concatenate([array.ravel() for array in model.get_weights()])


@pytest.fixture(scope="module")
def unbroken(sharded, tmp_path_factory):
    root = shutil.copytree(sharded, tmp_path_factory.mktemp("unbroken") / "root")
    assert helpers.train(root, SETTINGS)["steps"] == 40
    return weights(root)


def committed(root):
    return sorted(
        helpers.matching(root, "checkpoints/*/model/*/*.json"), key=lambda path: path.name
    )


@pytest.mark.slow
def test_after_kill_9_in_mid_epoch_the_same_command_ends_as_an_unbroken_run(root, unbroken):
    command = ["train", "--root", root, *flags(SETTINGS)]
    cli(*command, env={"STOP": "SIGKILL 35"}, status=-signal.SIGKILL)
    assert not (root / "models").exists()
    last = int(committed(root)[-1].stem)
    assert last in (20, 30)  # The one at 30 is written in the background.
    assert len(committed(root)) <= 3

    result = cli_json(*command)
    assert result["resumed_from_step"] == last
    assert result["steps"] == 40
    np.testing.assert_array_equal(weights(root), unbroken)
    assert list(root.glob("checkpoints/*")) == []


def test_sigterm_saves_at_once_and_a_damaged_newest_checkpoint_is_skipped(root, tmp_path, unbroken):
    done = cli("train", "--root", root, *flags(SETTINGS), env={"STOP": "SIGTERM 25"}, status=1)
    assert "checkpoint at step 26" in done.stderr
    assert [int(path.stem) for path in committed(root)] == [20, 26]

    damaged = shutil.copytree(root, tmp_path / "damaged")
    newest = committed(damaged)[-1].with_suffix(".npz")
    newest.write_bytes(newest.read_bytes()[:-100])
    helpers.put(newest.with_name("0000000029.npz"), b"killed before its commit")
    for folder, step in ((root, 26), (damaged, 20)):
        assert helpers.train(folder, SETTINGS)["resumed_from_step"] == step
        np.testing.assert_array_equal(weights(folder), unbroken)


@pytest.mark.slow
def test_the_timer_saves_within_an_epoch_and_other_settings_do_not_resume(root):
    settings = {**SETTINGS, "train.checkpoint_seconds": 1e-6}
    cli(
        "train", "--root", root, *flags(settings), env={"STOP": "SIGKILL 8"}, status=-signal.SIGKILL
    )
    step = json.loads(committed(root)[-1].read_text())["position"]["step"]
    assert step in (3, 6)
    assert helpers.train(root, {**SETTINGS, "train.seed": 1})["resumed_from_step"] == 0
    assert helpers.train(root, SETTINGS)["resumed_from_step"] == step


def test_a_failure_between_training_and_export_repeats_no_step(root, unbroken):
    blocker = helpers.put(root / "models", b"a file where the folder should be")
    with pytest.raises(OSError, match="models"):
        helpers.train(root, SETTINGS)
    blocker.unlink()
    result = helpers.train(root, SETTINGS)
    assert result["resumed_from_step"] == 40
    assert result["reused"] is False
    np.testing.assert_array_equal(weights(root), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_step_whose_command_is_killed_saves_and_stops(source, tmp_path, number):
    root, endless = tmp_path / "new", {**SETTINGS, "train.epochs": 100_000}
    command = helpers.command_line(
        "run", source, "--root", root, *flags(endless), python=sys.executable
    )
    # A background job inherits an ignored SIGINT.
    listening = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=listening) as process:
        while process.poll() is None and not helpers.matching(root, "tensorboard/*/model/events*"):
            time.sleep(0.1)
        steps = psutil.Process(process.pid).children()
        process.send_signal(number)
    _, alive = psutil.wait_procs(steps, timeout=60)
    for step in alive:
        step.kill()
    (run,) = cli_json("status", "--root", root)["runs"]
    assert run["status"] == "failed"
    assert "with a checkpoint at step" in run["reason"]


@pytest.mark.slow
def test_a_forced_run_that_is_stopped_does_not_promise_to_resume(root):
    command = ["train", "--root", root, "--force", *flags(SETTINGS)]
    done = cli(*command, env={"STOP": "SIGTERM 25"}, status=1)
    assert "resumes" not in done.stderr
    assert "from the start each time" in done.stderr
    assert helpers.train(root, SETTINGS, force=True)["resumed_from_step"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("first_as_gpus", ["1", ""])
def test_a_run_resumes_by_name_under_another_precision(root, tmp_path, monkeypatch, first_as_gpus):
    settings = {"model.name": "user_models:with_dropout", "train.epochs": 2}
    monkeypatch.setenv("AS_GPUS", first_as_gpus)
    first = probe.fit(root, settings, tmp_path / "checkpoints")
    monkeypatch.setenv("AS_GPUS", "" if first_as_gpus else "1")
    second = probe.fit(root, settings | {"train.epochs": 3}, tmp_path / "checkpoints")
    assert second["resumed_from_step"] == 20
    assert second["history"][:2] == first["history"]
    assert second["updates"] > first["updates"]
    assert second["history"][2]["loss"] < first["history"][0]["loss"] / 2


def test_a_checkpoint_of_another_network_is_dropped_with_a_note(root, tmp_path, capsys):
    probe.fit(root, {"model.name": "user_models:with_dropout"}, tmp_path / "saved")
    result = probe.fit(root, helpers.LINEAR | {"train.epochs": 1}, tmp_path / "saved")
    assert result["resumed_from_step"] == 0
    assert result["updates"] == 10
    assert "starting afresh, as the checkpoint does not fit" in capsys.readouterr().err
    assert [int(path.stem) for path in committed(tmp_path / "saved")] == [10]


@pytest.mark.slow
def test_fine_tuning_that_is_stopped_ends_as_an_unbroken_run(root, tmp_path, tiny_weights):
    settings = SMALL | tiny_weights | {"train.fine_tune": True, "train.epochs": 40}
    unbroken = shutil.copytree(root, tmp_path / "unbroken")
    command = helpers.command_line("train", "--root", root, *flags(settings))
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not committed(root):
            time.sleep(0.01)
        process.kill()
    resumed = helpers.train(root, settings)
    assert 0 < resumed["resumed_from_step"] < resumed["steps"] == 400
    assert resumed["embedded"] == 0
    helpers.train(unbroken, settings)
    histories = [models.load(str(folder)).card.history["model"] for folder in (root, unbroken)]
    # Each call sums its losses in float32, and timing decides how many steps a call makes.
    np.testing.assert_allclose(*([epoch.loss for epoch in one] for one in histories), rtol=1e-5)
    np.testing.assert_array_equal(weights(root), weights(unbroken))
