import contextlib
import json
import os
import socket
import subprocess

import numpy as np
import pytest

from shardline import InputError
from shardline.recipes import hardware
from shardline.settings import parsing
from tests import forked, helpers
from tests.helpers import LINEAR, SMALL, cli, flags

SEVENS = {"train.steps_per_execution": 7, "train.epochs": 3, "train.augment": "none"}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


def on_hosts(commands):
    """Runs a module with its arguments on each host at once, and returns what each printed."""
    cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(len(commands))]}
    with contextlib.ExitStack() as stack:
        processes = []
        for index, command in enumerate(commands):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            words = [forked.python(), "-m", *map(str, command)]
            variables = os.environ | {"TF_CONFIG": config}
            process = subprocess.Popen(words, env=variables, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        printed = [process.communicate(timeout=400)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(commands), printed
    return printed


def probe(root, folder, settings, hosts=1):
    folder.mkdir()
    outputs = [folder / f"{host}.json" for host in range(hosts)]
    on_hosts([["tests.training.probe", root, json.dumps(settings), output] for output in outputs])
    return [json.loads(output.read_text()) for output in outputs]


@pytest.mark.slow
def test_one_global_batch_gives_the_same_loss_and_weights_on_1_2_and_4_replicas(root, tmp_path):
    results = [
        probe(root, tmp_path / str(count), {**LINEAR, **SEVENS, "train.replicas": count})[0]
        for count in (1, 2, 4)
    ]
    assert [(result["replicas"], result["updates"]) for result in results] == [
        (1, 30),
        (2, 30),
        (4, 30),
    ]
    for result in results[1:]:
        np.testing.assert_allclose(result["weights"], results[0]["weights"], atol=1e-5)
        for ours, theirs in zip(result["history"], results[0]["history"], strict=True):
            for key in ("loss", "validation_loss", "validation_accuracy"):
                assert ours[key] == pytest.approx(theirs[key], rel=1e-4)


@pytest.mark.slow
def test_mixed_precision_with_loss_scaling_learns_on_two_replicas(root, tmp_path, monkeypatch):
    monkeypatch.setenv("AS_GPUS", "1")
    (result,) = probe(root, tmp_path / "out", {**LINEAR, **SEVENS, "train.replicas": 2})
    assert result["history"][-1]["validation_accuracy"] == 1


@pytest.fixture(scope="module")
def two_replicas():
    (printed,) = on_hosts([["tests.training.two_replicas"]])
    return json.loads(printed.splitlines()[-1])


def test_an_overflow_on_the_second_replica_makes_both_skip_that_step(two_replicas):
    assert two_replicas["overflow"] == {
        "largest after overflow": 0,
        "scales": [2**14] * 2,
        "updates": 1,
    }


def test_loss_scaling_saves_gradients_that_float16_would_lose(two_replicas):
    assert two_replicas["underflow"] > 1e-7


def test_each_replica_draws_its_own_dropout_mask_at_each_step(two_replicas):
    assert len({str(mask) for mask in two_replicas["dropout_masks"]}) == 4


def test_batch_norm_statistics_are_averaged_over_the_replicas_before_a_checkpoint(two_replicas):
    assert two_replicas["batch_norm_means"] == [3, 3, 3]


@pytest.mark.slow
def test_two_workers_read_disjoint_records_and_end_with_equal_weights(root, tmp_path):
    first, second = probe(root, tmp_path / "out", SEVENS, hosts=2)
    assert first["updates"] == 30
    assert second["updates"] == 30
    assert first["replicas"] == 2
    assert len(first["read"]) == len(second["read"]) == 40
    assert len({*first["read"], *second["read"]}) == 80
    assert first["weights"] == second["weights"]


@pytest.mark.slow
def test_on_two_hosts_only_the_chief_writes(root, tiny_weights):
    settings = {
        **SMALL,
        **tiny_weights,
        "train.fine_tune": True,
        "train.epochs": 1,
    }
    command = ["shardline.cli", "train", "--root", root, "--json", *flags(settings)]
    chief, other = map(json.loads, on_hosts([command, command]))
    assert chief["steps"] == 10
    assert other["steps"] == 10
    assert chief["replicas"] == 2
    assert other["model"] is None
    assert [path.name for path in root.glob("models/*")] == [chief["model"]]
    assert len(list(root.glob("runs/*/train.json"))) == 1


@pytest.mark.slow
def test_a_head_is_solved_and_a_transformer_fine_tuned_on_two_replicas(root, tiny_dinov2):
    settings = SMALL | tiny_dinov2 | {"train.fine_tune": True, "train.epochs": 1}
    alone = helpers.train(root, tiny_dinov2)["solved_head"]
    both = helpers.cli_json("train", "--root", root, *flags(settings | {"train.replicas": 2}))
    assert both["replicas"] == 2
    assert both["steps"] == 10
    assert both["fine_tuning"]["frozen_accuracy"] == 1
    ignored = {"tried": 0, "iterations": 0}  # The second training starts from the first's head.
    assert both["solved_head"] | ignored == pytest.approx(alone | ignored, rel=0.2)


@pytest.mark.slow
def test_two_logical_cpus_train_and_export_through_the_command(root):
    settings = {**SMALL, **SEVENS, "train.accelerator": "cpu", "train.replicas": 2}
    result = helpers.cli_json("train", "--root", root, *flags(settings))
    assert result["steps"] == 30
    assert result["replicas"] == 2
    assert result["steps_per_execution"] == 7
    assert helpers.cli_json("evaluate", "--root", root)["accuracy"] == 1


@pytest.mark.slow
def test_training_and_validation_trace_under_a_real_tpu_strategy(root, tiny_dinov2):
    cores = 8
    command = ["tests.training.described_tpu", root, cores, tiny_dinov2["model.weights"]]
    (printed,) = on_hosts([command])
    traced = json.loads(printed.splitlines()[-1])
    assert traced["strategy"] == "TPUStrategyV2"
    assert traced["replicas"] == cores
    assert traced["train"]["CrossReplicaSum"] >= traced["gradients"] > 20
    for function in (traced["train"], traced["validation"]):
        assert function["TPUReplicateMetadata"] == 1
        assert function["While"] == 1
        assert function["Conv2D"] == function["Conv2D in bfloat16"] == 20
        assert "dynamic shape" not in function
    assert traced["averaging"] == 2 * 5, "a mean and a variance for each of convnet's batch norms"
    assert traced["frozen statistics"] == 0, "so no program is sent to average them"
    assert traced["features"] == [64, 512]
    assert traced["head"]["CrossReplicaSum"] >= 2
    assert traced["several labels"]["CrossReplicaSum"] >= 2
    assert "dynamic shape" not in traced["several labels"]
    transformer = traced["transformer"]
    assert transformer["recipe"] == ["dinov2_small", "fine_tune", 0.85]
    assert transformer["train"]["CrossReplicaSum"] >= transformer["gradients"] > 30
    assert transformer["train"]["Einsum"] == transformer["train"]["Einsum in bfloat16"]
    assert "dynamic shape" not in transformer["train"]
    distillation = traced["distillation"]["train"]
    assert distillation["CrossReplicaSum"] >= traced["distillation"]["gradients"] > 60
    assert distillation["DepthwiseConv2dNative in bfloat16"] == 16
    assert distillation["Einsum"] > 0, "the teacher is within the step"
    assert (distillation["TPUReplicateMetadata"], distillation["While"]) == (1, 1)
    assert "dynamic shape" not in distillation


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.accelerator": "v5e-4"}, "pip install '.[tpu]'"),
        ({"train.accelerator": "v5e-4", "train.engine": "tensorflow"}, "needs the tensorflow-tpu"),
        ({"train.accelerator": "tpu", "train.tpu": "grpc://127.0.0.1:1"}, "nothing answers"),
        ({"train.accelerator": "gpu"}, "TensorFlow finds 0"),
    ],
)
def test_an_absent_accelerator_is_an_error_and_never_a_fall_back(root, settings, message):
    no_gpu = {"CUDA_VISIBLE_DEVICES": "-1"}
    done = cli("train", "--root", root, *flags({**SMALL, **settings}), status=2, env=no_gpu)
    assert message in done.stderr
    assert not (root / "models").exists()


def test_a_tpu_is_recognised_on_the_pci_bus_and_google_s_network_card_is_not(tmp_path):
    for slot, device, expected in (("a", b"0x0042\n", False), ("b", b"0x0063\n", True)):
        helpers.put(tmp_path / f"sys/bus/pci/devices/{slot}/vendor", b"0x1ae0\n")
        helpers.put(tmp_path / f"sys/bus/pci/devices/{slot}/device", device)
        assert hardware.has_tpu_device(str(tmp_path)) is expected


def test_tf_config_names_the_chief_and_a_broken_one_is_refused(monkeypatch):
    cluster = {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}
    for index, task in enumerate(("chief", "worker")):
        monkeypatch.setenv(
            "TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": task, "index": 0}})
        )
        assert hardware.cluster() == hardware.Cluster(2, index, "127.0.0.1:1")
    monkeypatch.setenv("TF_CONFIG", "{")
    with pytest.raises(InputError, match="TF_CONFIG"):
        hardware.cluster()


def test_replicas_must_agree_with_the_tpu_type():
    with pytest.raises(InputError, match="a v5e-4 has 4"):
        hardware.requested(parsing.build({"train.accelerator": "v5e-4", "train.replicas": 2}).train)
