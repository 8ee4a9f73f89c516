import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from google.cloud.aiplatform_v1 import PipelineState, PipelineTaskDetail
from google.protobuf import json_format
from kfp import dsl, local

from shardline import InputError, ShardlineError, components
from shardline.pipelines.request import Request
from shardline.pipelines.vertex import jobs
from shardline.registry import journal, outcomes
from shardline.settings import parsing
from shardline.steps import component_api, scanning, sharding
from tests import forked, helpers
from tests.fakes import vertex_rules as rules
from tests.helpers import CLOUD, cli, cli_json, flags
from tests.training import test_jax

SOURCE, ROOT = "gs://bucket/photos", "gs://bucket/root"
FROZEN = {"train.accelerator": "v5e-4", "train.fine_tune": False}


def request(settings=(), source=SOURCE, root=ROOT):
    return Request(source, root, parsing.build(CLOUD, dict(settings)), "shardline-1")


def spec_of(settings):
    return jobs.as_json(jobs.describe(request(settings)))["pipelineSpec"]


def custom_job(spec, folder="/outputs", dataset="", **parameters):
    command = rules.render(
        spec, "train", {"root": "", "run_id": "", **parameters}, {"dataset": dataset}, folder
    )
    return rules.check_custom_job(json.loads(command[command.index("--payload") + 1]))


@pytest.mark.parametrize(
    ("settings", "machine", "image"),
    [
        ({"train.accelerator": "v5e-1"}, ("ct5lp-hightpu-1t", "1x1", 0), "tpu"),
        ({"train.accelerator": "v5e-4"}, ("ct5lp-hightpu-4t", "2x2", 0), "tpu"),
        ({"train.accelerator": "v5e-8"}, ("ct5lp-hightpu-8t", "2x4", 0), "tpu"),
        ({"train.accelerator": "v6e-1"}, ("ct6e-standard-1t", "1x1", 0), "jax"),
        ({"train.accelerator": "v6e-8"}, ("ct6e-standard-8t", "2x4", 0), "jax"),
        ({"train.accelerator": "v6e-256"}, ("ct6e-standard-4t", "16x16", 0), "jax"),
        ({"train.accelerator": "v5e-16"}, ("ct5lp-hightpu-4t", "4x4", 0), "jax"),
        (
            {"train.accelerator": "v5e-4", "train.engine": "jax"},
            ("ct5lp-hightpu-4t", "2x2", 0),
            "jax",
        ),
        ({"train.accelerator": "v2-8"}, ("cloud-tpu", "", 8), "tpu"),
        ({"train.accelerator": "v3-8"}, ("cloud-tpu", "", 8), "tpu"),
        ({"train.accelerator": "gpu", "train.replicas": 2}, ("g2-standard-24", "", 2), "gpu"),
        ({}, ("n1-standard-8", "", 0), "cpu"),
        (FROZEN, ("n1-standard-8", "", 0), "cpu"),
        (FROZEN | {"model.name": "convnet"}, ("ct5lp-hightpu-4t", "2x2", 0), "tpu"),
        (FROZEN | {"beam.runner": "local"}, ("ct5lp-hightpu-4t", "2x2", 0), "tpu"),
    ],
)
def test_the_train_step_gets_the_right_machine_and_image(settings, machine, image):
    (pool,) = custom_job(spec_of(settings)).job_spec.worker_pool_specs
    given = pool.machine_spec
    assert (given.machine_type, given.tpu_topology, given.accelerator_count) == machine
    assert pool.container_spec.image_uri == CLOUD[f"images.{image}"]


@pytest.mark.slow
def test_the_tpu_step_s_payload_renders_and_its_command_runs_on_a_cpu(source, tmp_path):
    root = tmp_path / 'the "root" of it\'s \\ $HOME'
    run = helpers.start(root, "run", source)
    scanning.scan(run)
    dataset = str(root / "datasets" / sharding.shard(run).id)
    spec = spec_of({"train.accelerator": "v5e-4"})
    job = custom_job(spec, tmp_path / "outputs", dataset, root=str(root), run_id=run.id)
    container = job.job_spec.worker_pool_specs[0].container_spec
    path = forked.first_on_path()
    subprocess.run(
        [*container.command, *container.args], env={**os.environ, "PATH": path}, check=True
    )

    written = (tmp_path / "outputs/executor_output.json").read_text()
    rules.check_outputs(written)
    (model,) = json.loads(written)["artifacts"]["model"]["artifacts"]
    assert Path(model["uri"], "model.json").is_file()
    assert model["metadata"]["id"] == run.result(journal.TRAIN).model
    assert "exec python3" in container.command[2], "SIGTERM must reach Python"


@pytest.mark.slow
def test_every_host_of_a_slice_runs_the_step_s_command_and_one_writes_its_outputs(source, tmp_path):
    root = tmp_path / "root"
    run = helpers.start(root, "run", source, helpers.LINEAR | {"train.engine": "jax"})
    scanning.scan(run)
    dataset = str(root / "datasets" / sharding.shard(run).id)
    spec, commands = spec_of({"train.accelerator": "v6e-16"}), []
    for host in "ab":
        job = custom_job(spec, tmp_path / host, dataset, root=str(root), run_id=run.id)
        container = job.job_spec.worker_pool_specs[0].container_spec
        path = f"PATH={forked.first_on_path()}"
        commands.append(["env", path, *container.command, *container.args])
    with test_jax.hosts(*commands) as processes:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    (written,) = tmp_path.glob("*/executor_output.json")
    (model,) = json.loads(written.read_text())["artifacts"]["model"]["artifacts"]
    assert (written.parent.name, model["metadata"]["replicas"]) == ("a", 2)
    assert model["metadata"]["id"] == run.result(journal.TRAIN).model


def test_training_runs_as_the_pipeline_s_account_and_each_step_gets_its_resources():
    sizes = {
        "resources.shard": {"cpu": 8},
        "resources.shard.memory_gb": 30,
        "resources.scan": {"disk_gb": 500, "memory_gb": 20},
        "resources.train": {"cpu": 16, "memory_gb": 100, "disk_gb": 300},
    }
    spec = spec_of(sizes)
    train = custom_job(spec).job_spec
    assert train.service_account == rules.PIPELINE_ACCOUNT
    (pool,) = train.worker_pool_specs
    assert pool.machine_spec.machine_type == "n1-highmem-16"
    assert pool.disk_spec.boot_disk_size_gb == 300
    limits = spec["deploymentSpec"]["executors"]["exec-shard"]["container"]["resources"]
    assert limits["resourceCpuLimit"] == "8"
    assert limits["resourceMemoryLimit"] == "30G"
    scan = spec["components"][rules.tasks(spec)["scan"]["componentRef"]["name"]]
    (pool,) = scan["inputDefinitions"]["parameters"]["worker_pool_specs"]["defaultValue"]
    assert pool["machine_spec"] == {"machine_type": "n1-highmem-4"}
    assert pool["disk_spec"]["boot_disk_size_gb"] == 500


def test_bad_input_ends_the_tpu_s_job_well_and_fails_the_next_step(source, root):
    run = helpers.start(root, "run", source, {"model.name": "user_models:wrong_width"})
    scanning.scan(run)
    dataset = dsl.Dataset(uri=str(root / "datasets" / sharding.shard(run).id))
    given = rules.tasks(spec_of({"train.accelerator": "v5e-4"}))["train"]["inputs"]["parameters"]
    fail_later, model = given["fail_later"]["runtimeValue"]["constant"], dsl.Model(uri="/unused")
    with pytest.raises(InputError, match="outputs of shape"):
        component_api.train(str(root), dataset, model, {}, run.id)
    component_api.train(str(root), dataset, model, {}, run.id, fail_later)
    with pytest.raises(InputError, match=r"The train step failed: .*outputs of shape"):
        component_api.evaluate(str(root), dataset, model, *[None] * 4, {}, run.id)
    assert outcomes.summary(helpers.rejoin(root, run.id)).error.step == "train"


def test_a_model_is_found_though_the_platform_kept_neither_its_uri_nor_its_metadata(source, root):
    ended = helpers.run(source, root, helpers.QUICK)
    assigned = dsl.Model(uri="gs://bucket/models/root/vertex/123/train_456/model")
    run = helpers.rejoin(root, ended["id"])
    assert component_api._id_of(assigned, "models", run) == ended["training"]["model"]


def test_a_submitted_job_is_uncached_and_carries_what_the_user_set(vertex):
    settings = {
        "train.accelerator": "v5e-4",
        "train.epochs": 3,
        "vertex.service_account": "runner@my-project.example",
        "vertex.network": "projects/1/global/networks/private",
        "vertex.encryption_key": "projects/1/keys/k",
        "vertex.labels": {"team": "vision"},
        "vertex.emails": "me@my-project.example",
        "vertex.spot": True,
        "vertex.timeout_hours": 2,
    }
    vertex.fail("POST", "pipelineJobs", "lost")
    result = cli_json(
        "run", SOURCE, "--root", ROOT, "--on", "vertex", "--no-wait", *flags({**CLOUD, **settings})
    )
    ((id, job),) = vertex.jobs.items()
    assert result["status"] == "submitted"
    assert f"us-central1/pipelines/runs/{id}?project=my-project" in result["console"]

    spec = json_format.MessageToDict(job.pipeline_spec)
    tasks, train = rules.tasks(spec), custom_job(spec)
    assert {*journal.STEPS, "record-ending", "vertex-pipelines-notification-email"} <= tasks.keys()
    assert [name for name, task in tasks.items() if task.get("cachingOptions")] == []
    assert {tasks[step]["retryPolicy"]["maxRetryCount"] for step in journal.STEPS} == {2}
    for name in ("record-ending", "vertex-pipelines-notification-email"):
        assert tasks[name]["triggerPolicy"]["strategy"] == "ALL_UPSTREAM_TASKS_COMPLETED"
    parameters = spec["root"]["inputDefinitions"]["parameters"]
    assert parameters["epochs"]["parameterType"] == "NUMBER_INTEGER"
    assert parameters["epochs"]["defaultValue"] == 3
    assert parsing.build(parameters["settings"]["defaultValue"]).vertex.enabled
    for resource, inner in ((job, job), (train, train.job_spec)):
        assert inner.service_account == settings["vertex.service_account"]
        assert inner.network == settings["vertex.network"]
        assert dict(resource.labels) == {"team": "vision"}
        assert resource.encryption_spec.kms_key_name == "projects/1/keys/k"
    assert train.job_spec.scheduling.strategy.name == "SPOT"
    assert train.job_spec.scheduling.timeout.seconds == 7200


def test_a_dry_run_and_compiling_send_nothing(vertex, tmp_path):
    example = Path(__file__).parents[2] / "examples/vertex.yaml"
    common = ["--on", "vertex", "--config", example]
    result = cli_json("run", SOURCE, "--root", ROOT, "--dry-run", *common)
    assert result["request"]["pipelineJob"]["runtimeConfig"]["parameterValues"]["source"] == SOURCE
    cli("compile", "-o", tmp_path / "spec.yaml", *common)
    spec = yaml.safe_load((tmp_path / "spec.yaml").read_text())
    assert custom_job(spec).job_spec.worker_pool_specs[0].machine_spec.tpu_topology == "2x2"
    assert vertex.requests == []


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (
            request({"train.accelerator": "v5e-4", "vertex.region": "europe-west4"}),
            "one of us-central1, us-east1",
        ),
        (request({"vertex.endpoint": "live"}), "must start with us-central1-docker.pkg.dev/"),
        (request({"train.accelerator": "v5e-12"}), "one of v5e-1, v5e-4"),
        (request({"train.accelerator": "v6e-1", "images.jax": ""}), "images.jax must name"),
        (request({"train.accelerator": "v6e-1", "vertex.region": "us-west1"}), "us-east5"),
        (request({"train.accelerator": "v6e-16", "vertex.spot": True}), "no Spot TPUs of several"),
        (request({"train.accelerator": "v5e-16", "train.engine": "tensorflow"}), "only JAX can"),
        (request({"train.accelerator": "gpu", "train.replicas": 3}), "3 × NVIDIA_L4"),
        (request({"train.accelerator": "v3-8", "images.tpu": ""}), "images.tpu must name an image"),
        (request({"images.cpu": "shardline-cpu:latest"}), "images.cpu must name an image"),
        (request({"vertex.project": 1234567}), "not its number"),
        (request({"vertex.labels": {"Team": "x"}}), "vertex.labels 'Team'"),
        (request({"model.weights": "weights/"}), "model.weights must be a gs:// URI"),
        (request({"vertex.network": "private"}), "vertex.network must be projects/NUMBER"),
        (request({"vertex.network": "projects/my-project/global/networks/a"}), "not its id"),
        (request({"vertex.subnetwork": "regions/us-east1/subnetworks/a"}), "regions/us-central1/"),
        (request({"vertex.emails": "a@b.c b@b.c c@b.c d@b.c"}), "at most 3"),
        (request({"resources.scan.memory_gb": 900}), "resources.scan is at most"),
        (request({"resources.shard.disk_gb": 10}), "from 100"),
        (request({"resources.train.cpu": 2, "train.accelerator": "v5e-1"}), "leave out resources"),
        (request(root="s3://bucket/root"), "--root must be a gs://"),
        (request(source="/photos", root="/root"), "(?s)source must be a gs://.*--root must be"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_sent(vertex, asked, message):
    with pytest.raises(InputError, match=message):
        jobs.submit(asked, dry_run=False)
    assert vertex.requests == []


def play(vertex, *moments):
    """Has the job pass through these (job state, {step: state}) moments, one per poll."""
    remaining = list(moments)

    def advance(job):
        state, steps = remaining.pop(0)
        job.state = PipelineState[f"PIPELINE_STATE_{state}"]
        del job.job_detail.task_details[:]
        for name, step in steps.items():
            task = job.job_detail.task_details.add(
                task_name=name, state=PipelineTaskDetail.State[step]
            )
            if step == "FAILED":
                task.error.code, task.error.message = 8, "TPU quota exceeded"

    vertex.on_poll = advance


def test_following_shows_each_step_and_a_failed_step_s_error_is_reported_and_recorded(vertex, gcs):
    play(
        vertex,
        ("RUNNING", {"scan": "RUNNING"}),
        ("RUNNING", {"scan": "SUCCEEDED", "train": "PENDING"}),
        ("FAILED", {"scan": "SUCCEEDED", "train": "FAILED"}),
    )
    vertex.fail("GET", "pipelineJobs", 503)
    done = cli("run", SOURCE, "--root", ROOT, "--on", "vertex", *flags(CLOUD), status=1)
    assert re.findall(r"^\w+: \w+$", done.stderr, re.M) == [
        "scan: running", "scan: succeeded", "train: pending", "train: failed",
    ]  # fmt: skip
    assert "The train step failed: TPU quota exceeded" in done.stderr
    assert [outcomes.summary(run).status for run in journal.all_runs(ROOT)] == ["failed"]


def test_following_takes_the_result_from_the_root_and_not_from_the_job_s_word(vertex, source, root):
    name = jobs.submit(request(), dry_run=False).job
    play(vertex, *[("SUCCEEDED", {})] * 2)
    with pytest.raises(ShardlineError, match="ended SUCCEEDED with no result"):
        jobs.follow(request(root=str(root / "empty")), name)
    helpers.run(source, root, id="shardline-1")
    assert jobs.follow(request(root=str(root)), name).status == "promoted"


@pytest.mark.filterwarnings("ignore:You may be attemping")
def test_the_exit_handler_records_a_step_that_died_without_a_word(root, tmp_path):
    @dsl.component(base_image="python:3.11", install_kfp_package=False)
    def die() -> None:
        import os

        os._exit(137)

    @dsl.pipeline
    def pipeline(root: str):
        with dsl.ExitHandler(components.record_ending(root=root, job="Nightly Job 1234")):
            die()

    local.init(
        local.SubprocessRunner(use_venv=False), str(tmp_path / "outputs"), raise_on_error=False
    )
    pipeline(root=str(root))
    (ended,) = map(outcomes.summary, journal.all_runs(str(root)))
    assert ended.id == journal.id_for("Nightly Job 1234")
    assert ended.status == "failed"
    assert "FAILED" in ended.reason
