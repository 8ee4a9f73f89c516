"""The pipeline on a cluster: what is sent to its API, and that run under the launcher's rules."""

import os
import subprocess
import sys
import tarfile

import psutil
import pytest
import yaml
from kfp import compiler, dsl, kubernetes

from shardline import InputError, ShardlineError, components, storage
from shardline.pipelines.kubeflow import runs, schedules
from shardline.pipelines.request import Request
from shardline.registry import journal, outcomes
from shardline.settings import parsing
from tests import helpers
from tests.fakes import minio as fake_minio
from tests.fakes.kubeflow import NAMESPACE, documents, numbers
from tests.fakes.launcher import Cluster
from tests.fakes.vertex_rules import Refused, tasks
from tests.release.conftest import FIXTURES

IMAGES = {
    "images.cpu": "registry.example/shardline-cpu:v1",
    "images.gpu": "registry.example/gpu:v1",
}


def settings_for(kubeflow, mount="/mnt/data"):
    own = {"host": kubeflow.url, "namespace": NAMESPACE, "volume": f"photos:{mount}"}
    return IMAGES | {f"kubeflow.{key}": value for key, value in own.items()}


def request(kubeflow, changes=(), source="/mnt/data/photos", root="/mnt/data/root"):
    return Request(source, root, parsing.build(settings_for(kubeflow), dict(changes)), "run-1")


@pytest.fixture
def cluster(tmp_path):
    """With a claim that holds photos, which pods may mount at `tmp_path / "mnt"`."""
    helpers.make_source(tmp_path / "claim/photos")
    return Cluster(tmp_path, [tmp_path / "mnt"], {"photos": tmp_path / "claim"})


@pytest.mark.slow
def test_a_recurring_run_trains_the_first_time_and_ends_early_on_the_next(
    kubeflow, cluster, tmp_path
):
    mount = tmp_path / "mnt"
    flags = helpers.flags(helpers.SMALL | helpers.QUICK | settings_for(kubeflow, mount))
    where = [mount / "photos", "--root", mount / "root", "--on", "kubeflow"]
    helpers.cli("schedule", "apply", *where, "--cron", "0 2 * * *", *flags)
    (stored,) = kubeflow.stored["recurringruns"].values()

    def trigger():
        return cluster.run(*documents(stored), stored["runtime_config"]["parameters"], "shardline")

    assert trigger() == list(journal.STEPS)
    for pod in cluster.pods.values():
        assert pod["resources"]["resourceMemoryLimit"] == pod["resources"]["resourceMemoryRequest"]
    shown = cluster.artifacts["evaluate"]
    assert shown["metrics"]["metadata"]["accuracy"] == 1
    assert len(shown["confusion"]["metadata"]["confusionMatrix"]["rows"]) == 3
    assert "Passes the gate" in cluster.stored(shown["report"]).read_text()
    assert "120 images" in cluster.stored(cluster.artifacts["shard"]["report"]).read_text()
    assert (cluster.stored(cluster.artifacts["train"]["model"]) / "model.json").is_file()
    assert trigger() == ["scan"]
    history = [outcomes.summary(run) for run in journal.all_runs(str(tmp_path / "claim/root"))]
    assert [(run.status, run.id[:10]) for run in history] == [
        ("promoted", "shardline-"),
        ("unchanged", "shardline-"),
    ]


def test_the_spec_of_the_first_release_breaks_those_rules(cluster, tmp_path):
    with tarfile.open(FIXTURES["ba2deb9"]) as archive:
        spec = yaml.safe_load(archive.extractfile("pipeline.yaml"))
    with pytest.raises(Refused, match=r"would get the text \{\{\$.pipeline_job_name\}\} "):
        cluster.run(spec, {}, {"source": f"{tmp_path}/mnt/photos", "root": f"{tmp_path}/mnt/root"})


def test_one_component_works_in_somebody_else_s_pipeline_with_a_root_on_s3(s3, minio, tmp_path):
    helpers.make_source(tmp_path / "claim/photos")
    variables = fake_minio.environment(minio)
    cluster = Cluster(
        tmp_path, [tmp_path / "mnt"], {"photos": tmp_path / "claim"}, {"keys": variables}
    )

    @dsl.pipeline
    def theirs():
        task = components.shard(source=f"{tmp_path}/mnt/photos", root=f"{s3}/root")
        kubernetes.mount_pvc(task.set_caching_options(False), "photos", f"{tmp_path}/mnt")
        kubernetes.use_secret_as_env(task, "keys", {key: key for key in variables})

    compiler.Compiler().compile(theirs, str(tmp_path / "theirs.yaml"))
    cluster.run(*yaml.safe_load_all((tmp_path / "theirs.yaml").read_text()), {})
    dataset = cluster.artifacts["shard"]["dataset"]
    manifest = storage.read(f"{s3}/root/datasets/{dataset['metadata']['id']}/manifest.json")
    assert (cluster.stored(dataset) / "manifest.json").read_bytes() == manifest


@pytest.mark.parametrize(
    "version",
    [
        "2.4.1",
        *(pytest.param(v, marks=pytest.mark.slow) for v in ("2.5.0", "2.14.3", "2.16.0", "2.18.0")),
    ],
)
def test_on_each_version_a_pod_gets_a_partial_secret_and_each_trigger_is_its_own_run(
    kubeflow, s3, minio, tmp_path, version
):
    kubeflow.version, mount = version, tmp_path / "mnt"
    helpers.make_source(tmp_path / "claim/photos")
    changes = helpers.SMALL | settings_for(kubeflow, mount) | {"kubeflow.secret": "keys"}
    asked = Request(f"{mount}/photos", f"{s3}/root", parsing.build(changes))
    schedules.Schedules(asked.settings.kubeflow).apply(
        schedules.describe(asked, "0 2 * * *", "UTC")
    )
    (stored,) = kubeflow.stored["recurringruns"].values()
    spec, platform = documents(stored)
    for task in tasks(spec).values():
        if retry := task.get("retryPolicy"):  # Argo ends all attempts after this long.
            assert int(retry["backoffMaxDuration"].rstrip("s")) >= 7 * 24 * 3600
            assert ("policy" in retry) == (version == "2.18.0")
    assert "retryPolicy" in tasks(spec)["train"]

    secret = {"keys": fake_minio.environment(minio)}
    cluster = Cluster(tmp_path, [mount], {"photos": tmp_path / "claim"}, secret, numbers(version))
    spec["root"]["dag"]["tasks"] = {"scan": tasks(spec)["scan"]}
    for _ in range(2):
        cluster.run(spec, platform, stored["runtime_config"]["parameters"], "shardline")
    assert len(list(journal.all_runs(f"{s3}/root"))) == 2


def test_a_server_that_is_too_old_is_named_before_anything_is_submitted(kubeflow):
    kubeflow.version = "2.3.0"
    with pytest.raises(InputError, match=r"2\.3\.0 is too old(.|\n)*2\.4 or later"):
        runs.submit(request(kubeflow), dry_run=False)
    assert {method for method, _ in kubeflow.requests} == {"GET"}
    kubeflow.version = "unknown"
    assert runs.submit(request(kubeflow), dry_run=False).status == "submitted"


def test_a_private_authority_is_trusted_and_a_token_in_a_file_is_read_anew(
    kubeflow, gcs, tmp_path, monkeypatch
):
    kubeflow.serve_tls(gcs.tls)
    settings = request(kubeflow).settings.kubeflow
    token = helpers.put(tmp_path / "token", b"first")
    monkeypatch.setenv("KF_PIPELINES_SA_TOKEN_PATH", str(token))
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with pytest.raises(ShardlineError, match="SSL_CERT_FILE"):
        runs.submit(request(kubeflow), dry_run=False)
    monkeypatch.setenv("SSL_CERT_FILE", gcs.environment["CURL_CA_BUNDLE"])
    api = runs.client(settings)
    token.write_text("second")
    api.list_experiments(namespace=NAMESPACE)
    assert kubeflow.tokens[0] == "Bearer first"
    assert kubeflow.tokens[-1] == "Bearer second"


def test_a_step_is_told_to_stop_when_its_launcher_dies(tmp_path):
    step = f"""
import pathlib, time
from shardline.base import signals
signals.stop_with_command()
stopped = pathlib.Path({str(tmp_path / "stopped")!r})
with signals.on_stop(stopped.touch):
    print(flush=True)
    while not stopped.exists():
        time.sleep(0.02)
"""
    launcher = ["sh", "-c", '"$@"; true', "-", sys.executable, "-c", step]
    variables = os.environ | {"KFP_POD_NAME": "run-1"}
    with subprocess.Popen(launcher, env=variables, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        children = psutil.Process(process.pid).children()
        process.terminate()
        assert helpers.still_running(children) == []
    assert (tmp_path / "stopped").exists()


@pytest.mark.parametrize(("runner", "has_gpu"), [("DaskRunner", False), ("auto", True)])
def test_a_frozen_model_gets_no_gpu_if_workers_make_its_features(kubeflow, runner, has_gpu):
    frozen = {"train.accelerator": "gpu", "train.fine_tune": False, "beam.runner": runner}
    sent = str(runs.submit(request(kubeflow, frozen), True).request)
    assert ("nvidia.com/gpu" in sent) == has_gpu


def test_a_run_carries_its_secret_resources_gpus_and_nodes(kubeflow):
    changes = {
        "kubeflow": {
            "secret": "keys",
            "pull_secret": "registry",
            "service_account": "runner",
            "node_selector": {"pool": "batch", "zone": "a"},
            "train_node_selector": {"pool": "gpu"},
        },
        "train": {"accelerator": "gpu", "replicas": 2},
        "resources.train": {"cpu": 6, "memory_gb": 24.5, "disk_gb": 200},
    }
    sent = runs.submit(request(kubeflow, changes, "gs://bucket/photos", "s3://bucket/root"), False)
    run = kubeflow.stored["runs"][sent.job]
    assert run["service_account"] == "runner"
    assert sent.console == f"{kubeflow.url}/#/runs/details/{sent.job}"
    spec, platform = documents(run)
    configs = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    train, scan = configs["exec-train"], configs["exec-scan"]
    assert train["nodeSelector"]["labels"] == {"pool": "gpu", "zone": "a"}
    assert scan["nodeSelector"]["labels"] == {"pool": "batch", "zone": "a"}
    assert train["emptyDirMounts"][0]["sizeLimit"] == "200G"
    assert train["tolerations"][0]["key"] == "nvidia.com/gpu"
    for config in configs.values():
        assert config["secretAsVolume"][0]["secretName"] == "keys"
        assert config["imagePullSecret"][0]["secretName"] == "registry"
    container = spec["deploymentSpec"]["executors"]["exec-train"]["container"]
    resources, gpus = container["resources"], container["resources"]["accelerator"]
    assert resources["resourceCpuRequest"] == "6000m"
    assert resources["resourceMemoryLimit"] == "24500M"
    assert container["image"] == IMAGES["images.gpu"]
    assert gpus["resourceType"] == "nvidia.com/gpu"
    assert gpus["resourceCount"] == "2"


@pytest.mark.parametrize(
    ("tpu", "image", "node", "topology"),
    [("v6e-4", "jax", "tpu-v6e-slice", "2x2"), ("v5e-8", "tpu", "tpu-v5-lite-podslice", "2x4")],
)
def test_on_gke_only_the_train_step_goes_to_a_tpu_node(kubeflow, tpu, image, node, topology):
    changes = {"train.accelerator": tpu, f"images.{image}": "registry.example/own:v1"}
    sent = runs.submit(request(kubeflow, changes, "gs://bucket/photos", "gs://bucket/root"), False)
    spec, platform = documents(kubeflow.stored["runs"][sent.job])
    configs = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    assert [name for name in configs if "nodeSelector" in configs[name]] == ["exec-train"]
    assert configs["exec-train"]["nodeSelector"]["labels"] == {
        "cloud.google.com/gke-tpu-accelerator": node,
        "cloud.google.com/gke-tpu-topology": topology,
    }
    assert configs["exec-train"]["tolerations"][0]["key"] == "google.com/tpu"
    container = spec["deploymentSpec"]["executors"]["exec-train"]["container"]
    assert container["image"] == "registry.example/own:v1"
    chips = container["resources"]["accelerator"]
    assert (chips["resourceType"], chips["resourceCount"]) == ("google.com/tpu", tpu[-1])


@pytest.mark.parametrize(
    ("changes", "root", "message"),
    [
        ({}, "/mnt/database", "--root must be in a bucket or below /mnt/data"),
        (
            {"kubeflow.volume": ""},
            "s3://b/r",
            "The source must be in a bucket or on a kubeflow.volume",
        ),
        ({"train.accelerator": "v6e-16"}, "s3://b/r", "is one pod, so its TPU is one of v5e-1"),
        ({"train.accelerator": "v6e-4"}, "s3://b/r", "images.jax must name"),
        ({"train.accelerator": "v6e-4", "kubeflow.volume": "c:/m"}, "/m/r", "must be in a bucket"),
        ({"images.cpu": ""}, "s3://b/r", "images.cpu must name an image"),
        ({"kubeflow.host": ""}, "s3://b/r", "Set kubeflow.host"),
        ({"kubeflow.volume": "photos"}, "s3://b/r", "expected CLAIM:/mount/path"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_sent(kubeflow, changes, root, message):
    with pytest.raises(InputError, match=message):
        runs.submit(request(kubeflow, changes, root=root), dry_run=False)
    assert kubeflow.requests == []


def test_following_never_claims_a_result_that_it_cannot_read(kubeflow, tmp_path):
    def ends(state, step):
        details = {"task_details": [{"display_name": "train", "state": step}]}
        kubeflow.on_poll = lambda run: run.update(state=state, run_details=details)

    ends("SUCCEEDED", "SUCCEEDED")
    kubeflow.fail("GET", "runs/", 503)
    flags = helpers.flags(settings_for(kubeflow, mount := tmp_path / "mnt"))
    done = helpers.cli(
        "run", mount / "photos", "--root", mount / "root", "--on", "kubeflow", *flags
    )
    assert "train: succeeded" in done.stderr
    assert "out of reach" in done.stdout
    assert not mount.exists()

    ends("FAILED", "FAILED")
    (job,) = kubeflow.stored["runs"]
    with pytest.raises(ShardlineError, match="The train step failed"):
        runs.follow(request(kubeflow), job)
    with pytest.raises(ShardlineError, match=r"Set kubeflow\.namespace"):
        runs.submit(request(kubeflow, {"kubeflow.namespace": ""}), False)


@pytest.mark.slow
def test_recurring_runs_are_replaced_only_when_they_differ_and_stay_paused(kubeflow):
    def apply(cron="30 2 * * 5-7", **changes):
        wanted = schedules.describe(asked := request(kubeflow, changes), cron, "UTC")
        return schedules.Schedules(asked.settings.kubeflow).apply(wanted)

    assert [apply().action, apply().action] == ["created", "unchanged"]
    (stored,) = kubeflow.stored["recurringruns"].values()
    assert stored["trigger"]["cron_schedule"]["cron"] == "0 30 2 * * 0,5,6"
    assert stored["no_catchup"]
    api = schedules.Schedules(request(kubeflow).settings.kubeflow)
    api.set_state("paused")
    assert apply(train={"epochs": 3}).action == "replaced"
    apply(kubeflow={"name": "other"})
    assert [(one.name, one.state) for one in api.every()] == [
        ("shardline", "paused"),
        ("other", "active"),
    ]
    assert len(api.set_state("active").next_runs) == 3
    assert api.delete().state == "deleted"
    assert [one.name for one in api.every()] == ["other"]
    with pytest.raises(InputError, match="one time zone"):
        schedules.describe(request(kubeflow), "0 2 * * *", "Europe/Paris")


def test_a_frozen_model_is_submitted_without_an_image_for_the_gpu_that_it_does_not_get(kubeflow):
    frozen = {"train.accelerator": "gpu", "train.fine_tune": False, "beam.runner": "DaskRunner"}
    assert runs.submit(request(kubeflow, frozen | {"images.gpu": ""}), False).status == "submitted"
