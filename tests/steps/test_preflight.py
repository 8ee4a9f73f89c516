from pathlib import Path

import pytest

from shardline import tasks
from shardline.recipes import recipe as recipes
from shardline.records.models import Hardware
from shardline.settings import catalog, parsing
from shardline.steps.preflight import advice
from shardline.training import tpu_compiler
from tests.helpers import cli, cli_json, flags

needs_compiler = pytest.mark.skipif(
    not tpu_compiler.is_installed(),
    reason="the TPU compiler is not installed; run `make tpu-compiler`",
)


@needs_compiler
@pytest.mark.parametrize(("name", "mode"), [("convnet", "scratch"), ("auto", "fine_tune")])
def test_the_step_compiles_for_v5e_with_no_download(root, tiny_dinov2, name, mode):
    settings = {"model.name": name, "train.accelerator": "v5e-4", "data.image_size": 28}
    settings |= tiny_dinov2 if name == "auto" else {}  # Twelve blocks would take minutes.
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(root)}
    result = cli_json("preflight", "--root", root, "--classes", 5, *flags(settings), env=offline)
    assert result["mode"] == mode
    assert result["batch_size"] == 512
    assert result["per_core_batch"] == 128
    assert result["compiles"]
    assert result["fits"]
    assert result["advice"] is None
    # Weights and Adam's two moments, in float32.
    assert 12 * result["parameters"] < result["memory_bytes"] < result["core_memory_bytes"]
    assert result["flops_per_step"] > 512 * result["parameters"]


@needs_compiler
def test_a_batch_that_cannot_fit_is_refused_with_one_that_does(root):
    settings = {"model.name": "user_models:linear", "train.batch_size": 800_000}
    result = cli_json("preflight", "--root", root, "--classes", 2, *flags(settings), status=2)
    assert result["compiles"]
    assert result["fits"] is False
    assert result["memory_bytes"] > result["core_memory_bytes"]
    assert 512 <= result["suggested_batch_size"] / 4 < result["core_memory_bytes"] / (224 * 224 * 3)


def test_without_the_compiler_the_command_says_how_to_get_it(root):
    done = cli("preflight", "--root", root, status=2, env={tpu_compiler.VARIABLE: str(root)})
    assert "shardline preflight --install" in done.stderr


def test_a_wasteful_batch_is_pointed_out():
    assert "wastes the chip" in advice(100, 4)
    assert "train.batch_size=416" in advice(100, 4)
    assert "works" in advice(64, 4)
    assert advice(256, 4) is None


@pytest.mark.slow
def test_the_distillation_step_is_lowered_with_its_teacher_and_compiles(root, tiny_dinov2):
    settings = tiny_dinov2 | {"model.size": "small", "data.image_size": 28}
    if tpu_compiler.is_installed():
        result = cli_json("preflight", "--root", root, "--classes", 5, *flags(settings))
        assert (result["model"], result["mode"], result["fits"]) == (
            catalog.STUDENT,
            "taught",
            True,
        )
        return
    from shardline.training import lowering, tensorflow_engine

    checked, chips = parsing.build(settings), Hardware(kind="tpu", replicas=4)
    full = recipes.resolve(checked, chips, 10_000)
    small = recipes.for_student(full, checked, chips, 10_000)
    teacher = lowering.Planned(checked.model.named(full.model), [Path(checked.model.weights)], full)
    student = lowering.Planned(checked.model.student(), (), small)
    cpu = tensorflow_engine.connect(checked.train)
    text = lowering.distillation_step(cpu, teacher, student, 28, 5, tasks.SINGLE_LABEL).stablehlo(8)
    assert "feature_group_count = 1152" in text, "the student's depthwise convolutions"
    assert "tensor<14x14x3x32xf32>" in text, "the teacher's patches"
