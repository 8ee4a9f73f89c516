"""The JAX engine, through the commands, on CPU devices and on several processes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import shardline
from shardline.registry import models
from shardline.settings import catalog
from tests import helpers
from tests.helpers import SMALL, flags
from tests.training.test_resume import committed, weights
from tests.training.test_strategies import free_ports

pytestmark = pytest.mark.slow

JAX = {"train.engine": "jax"}
ON_CPU = {"JAX_PLATFORMS": "cpu"}
DROPOUT = SMALL | JAX | {"model.name": "user_models:with_dropout", "train.steps_per_execution": 7}


def command(*words, settings, status=0):
    return helpers.cli_json(*words, *flags(settings), env=ON_CPU, status=status)


def train(root, settings):
    return command("train", "--root", root, settings=settings)


def losses(root):
    history = models.load(str(root)).card.history["model"]
    return [(epoch.loss, epoch.validation_loss) for epoch in history]


@contextlib.contextmanager
def hosts(first, second=None):
    """Starts a command line on each of two hosts, by default the same one."""
    cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}
    with contextlib.ExitStack() as stack:
        processes = []
        for index, words in enumerate((first, second or first)):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            variables = os.environ | ON_CPU | {"TF_CONFIG": config}
            process = subprocess.Popen(words, env=variables, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def training(root, settings):
    return helpers.command_line("train", "--root", root, "--json", *flags(settings))


def results(processes):
    printed = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), printed
    return list(map(json.loads, printed))


@pytest.fixture(scope="module")
def on_one_device(sharded, tmp_path_factory):
    root = shutil.copytree(sharded, tmp_path_factory.mktemp("one") / "root")
    result = train(root, DROPOUT)
    assert (result["engine"], result["steps"], result["steps_per_execution"]) == ("jax", 40, 7)
    return root


@pytest.mark.parametrize(("count", "per_call"), [(4, 1), (8, "auto")])
def test_the_devices_and_the_steps_per_call_change_no_weight(root, on_one_device, count, per_call):
    result = train(root, DROPOUT | {"train.replicas": count, "train.steps_per_execution": per_call})
    assert (result["replicas"], result["steps"]) == (count, 40)
    np.testing.assert_allclose(weights(root), weights(on_one_device), atol=1e-4)
    np.testing.assert_allclose(losses(root), losses(on_one_device), rtol=1e-3)


def test_two_hosts_give_the_same_weights_and_one_writes(root, on_one_device):
    with hosts(training(root, DROPOUT | {"train.replicas": 2})) as processes:
        chief, other = results(processes)
    assert [(r["replicas"], r["steps"]) for r in (chief, other)] == [(4, 40)] * 2
    assert other["model"] is None
    assert [path.name for path in root.glob("models/*")] == [chief["model"]]
    np.testing.assert_allclose(weights(root), weights(on_one_device), atol=1e-4)


LONG = {"train.epochs": 30}


def wait_for_a_checkpoint(root, process):
    while process.poll() is None and not committed(root):
        time.sleep(0.005)


def test_killing_one_host_and_starting_again_gives_the_unbroken_model(root, tmp_path):
    unbroken, settings = shutil.copytree(root, tmp_path / "unbroken"), DROPOUT | {"train.epochs": 8}
    words = training(root, settings | {"train.replicas": 2})
    with hosts(words) as (chief, other):
        wait_for_a_checkpoint(root, chief)
        other.kill()  # The chief would notice within 100 s, but a platform ends it sooner.
    assert not (root / "models").exists()
    with hosts(words) as processes:
        resumed, _ = results(processes)
    assert 0 < resumed["resumed_from_step"] < resumed["steps"] == 80
    with hosts(training(unbroken, settings | {"train.replicas": 2})) as processes:
        results(processes)
    np.testing.assert_array_equal(weights(root), weights(unbroken))


@pytest.mark.parametrize(("first", "second"), [("jax", "tensorflow"), ("tensorflow", "jax")])
def test_a_checkpoint_of_one_engine_resumes_on_the_other(root, tmp_path, first, second):
    settings = SMALL | helpers.LINEAR | LONG
    unbroken = shutil.copytree(root, tmp_path / "unbroken")
    words = training(root, settings | {"train.engine": first})
    with subprocess.Popen(words, env=os.environ | ON_CPU, stdout=subprocess.PIPE) as process:
        wait_for_a_checkpoint(root, process)
        process.send_signal(signal.SIGTERM)
        assert b"with a checkpoint at step" in process.communicate()[0]
    resumed = train(root, settings | {"train.engine": second})
    assert 0 < resumed["resumed_from_step"] < resumed["steps"] == 300
    assert resumed["engine"] == second

    helpers.train(unbroken, settings)
    np.testing.assert_allclose(losses(root), losses(unbroken), rtol=1e-3)
    np.testing.assert_allclose(weights(root), weights(unbroken), atol=1e-3)
    assert (
        models.load(str(root)).card.crc32c.keys() == models.load(str(unbroken)).card.crc32c.keys()
    )


def test_the_engines_losses_agree_over_100_steps_with_every_part_of_the_objective(root, tmp_path):
    settings = SMALL | helpers.LINEAR | {"train.epochs": 10, "train.label_smoothing": 0.1}
    settings |= {"train.class_weights": "balanced", "data.multi_label": False}
    other = shutil.copytree(root, tmp_path / "other")
    assert train(root, settings | JAX)["steps"] == helpers.train(other, settings)["steps"] == 100
    np.testing.assert_allclose(losses(root), losses(other), rtol=1e-4)


def test_a_pipeline_fine_tunes_and_distils_on_it_and_the_model_exports(
    source, tmp_path, tiny_dinov2, small
):
    root = tmp_path / "new"
    settings = SMALL | JAX | tiny_dinov2 | {"train.replicas": 2, "train.epochs": 1}
    frozen = command("run", source, "--root", root, settings=settings)
    assert (frozen["status"], frozen["training"]["backbone_runtime"]) == ("promoted", "JAX")
    assert frozen["evaluation"]["accuracy"] > 0.9

    ended = command(
        "run", source, "--root", root, settings=small | settings | {"train.fine_tune": True}
    )
    student = models.load(str(root))
    assert (student.card.recipe.model, ended["training"]["engine"]) == (catalog.STUDENT, "jax")
    assert student.teacher().card.training.fine_tuning.accuracy > 0.9
    file = tmp_path / "model.tflite"
    helpers.cli("export", "--root", root, "--model", student.id, "-o", file, "--bits", 32)
    assert shardline.Classifier.load(file).classes == student.classes


def test_profile_measures_it(root):
    result = command("profile", "--root", root, "--seconds", 0.01, settings=DROPOUT)
    assert result["images_per_second"]["together"] > 0


def test_selftest_needs_no_tensorflow(tmp_path):
    settings = JAX | {"train.accelerator": "cpu", "train.replicas": 2}
    helpers.put(tmp_path / "tensorflow.py", b"raise ModuleNotFoundError('tensorflow')")
    hiding = ON_CPU | {"PYTHONPATH": str(tmp_path)}
    result = helpers.cli_json("selftest", *flags(settings), env=hiding)
    assert (result["ok"], result["engine"], result["replicas"]) == (True, "jax", 2)
    assert result["losses"][-1] < result["losses"][0] / 4
    assert result["losses"] == pytest.approx(result["cpu_losses"], abs=1e-3)
    assert result["images_per_second"] > 0


MANY_STEPS = """
from shardline.settings import Train
from shardline.training import engines

devices = engines.connect(Train(accelerator="cpu", engine="jax", replicas=2))
from shardline import tasks
from shardline.training import self_test
from shardline.training.step import Objective, Step

loop = devices.compile(Step(self_test._model(), Objective(tasks.SINGLE_LABEL, 16, 1500, 5e-3)))
loop.train(self_test._own_images(devices, 16), 1500)
print(int(loop.optimizer.iterations.numpy()))
"""


def test_cpu_replicas_do_not_deadlock_when_python_is_far_ahead_of_them():
    done = subprocess.run(
        [sys.executable, "-c", MANY_STEPS], env=os.environ | ON_CPU, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.split()) == (0, ["1500"]), done.stderr[-2000:]


def test_every_built_in_model_s_step_lowers_for_a_tpu():
    script = Path(__file__).with_name("lowered_by_jax.py")
    lowered = json.loads(subprocess.check_output([sys.executable, script]).splitlines()[-1])
    assert lowered.keys() == {*catalog.BUILT_IN, "distillation"}
    for name, step in lowered.items():
        assert step["bfloat16"] > 0, name
        assert step["compiled"] == dict.fromkeys(step["compiled"], True), name
