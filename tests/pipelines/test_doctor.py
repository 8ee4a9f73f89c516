"""`doctor`, in a project that the Terraform module has set up, and with each thing then broken."""

import subprocess
from importlib import metadata

import pytest
from google.cloud.aiplatform_v1 import JobState

from shardline import storage
from shardline.pipelines.kubeflow.doctor import checks
from shardline.pipelines.request import Request
from shardline.pipelines.vertex import doctor, tpu_trial
from shardline.settings import parsing
from tests import forked, helpers
from tests.fakes.kubeflow import NAMESPACE
from tests.fakes.project import ENDPOINT, PIPELINE, ROLES, FakeProject
from tests.pipelines import terraform

VERSION, ROOT = metadata.version("shardline"), "gs://bucket/root"
REPOSITORY = "us-central1-docker.pkg.dev/my-project/images"
SETTINGS = {
    "vertex.project": "my-project",
    "vertex.region": "us-central1",
    "vertex.service_account": PIPELINE,
    "vertex.endpoint_service_account": ENDPOINT,
    "train.accelerator": "v5e-4",
    **{f"images.{kind}": f"{REPOSITORY}/shardline-{kind}:v1" for kind in ("cpu", "tpu")},
}
GRANTS = terraform.grants()


@pytest.fixture
def project(gcs, monkeypatch):
    with FakeProject(gcs) as fake:
        for name in ("SHARDLINE_VERTEX_ENDPOINT", "STORAGE_EMULATOR_HOST"):
            monkeypatch.setenv(name, fake.url)
        fake.grants, fake.apis = set(GRANTS), terraform.apis()
        for kind, user in (("cpu", "1000:1000"), ("tpu", ""), ("dataflow", "0:0")):
            fake.push(f"shardline-{kind}:v1", VERSION, user)
        fake.push("shardline-serving:v1", None, architectures=("arm64", "amd64"))
        storage.write("gs://bucket/photos/cat/1.png", b"x")
        yield fake
    assert fake.violations == []


def request(source="gs://bucket/photos", root=ROOT, **changes):
    return Request(source, root, parsing.build(SETTINGS, changes))


def found(status="failed", **changes):
    return {c.name: c for c in doctor.checks(request(**changes)) if c.status == status}


def test_a_project_that_the_module_set_up_passes_and_what_cannot_be_checked_is_said(project):
    command = ["doctor", "gs://bucket/photos", "--root", ROOT, *helpers.flags(SETTINGS)]
    result = helpers.cli_json(*command)
    others = {c["name"]: c["status"] for c in result["checks"] if c["status"] != "ok"}
    assert result["ok"], result
    assert others == dict.fromkeys(("quota", "policies", "TPU trial"), "unchecked"), result
    assert project.custom_jobs == {}
    assert list(storage.walk(ROOT)) == []

    project.apis.remove("dataflow")
    shown = helpers.cli(*command, "--try-tpu", status=1).stdout
    assert "Fix     gcloud services enable dataflow.googleapis.com --project=my-project" in shown
    assert project.custom_jobs == {}


def test_each_role_is_missed_and_granting_what_the_fix_names_mends_it(project):
    for need in doctor.NEEDS:
        assert ROLES[need.role.removeprefix("roles/")] >= set(need.permissions)
    for who, resource, role in (g for g in sorted(GRANTS) if g[2] not in doctor.OPTIONAL_ROLES):
        project.grants = GRANTS - {(who, resource, role)}
        failures = found(source="gs://photos/all")
        (failure,) = (check for name, check in failures.items() if "permissions" in name)
        assert failure.name.startswith(f"{who}'s permissions on the {resource}")
        assert failure.fix.endswith(f"--role={role}")
        assert "\n" not in failure.fix
    project.grants = {grant for grant in GRANTS if grant[2] not in doctor.OPTIONAL_ROLES}
    assert found() == {}
    assert "TokenCreator" in found("unchecked")["pipeline's permissions"].fix


@pytest.mark.parametrize(
    ("image", "changes", "words"),
    [
        ("tpu", {"architectures": ["arm64"]}, "is for linux/arm64"),
        ("tpu", {"architectures": ["arm64", "s390x"]}, "is for linux/arm64, linux/s390x"),
        ("cpu", {"version": "0.0.1"}, f"Shardline 0.0.1; this is {VERSION}"),
        ("cpu", {"version": None}, "an unknown version"),
        ("dataflow", {"user": "1000"}, "does not run as the superuser"),
        ("serving", None, "There is no"),
    ],
)
def test_a_wrong_image_is_named(project, image, changes, words):
    del project.images[f"shardline-{image}:v1"]
    if changes:
        project.push(
            f"shardline-{image}:v1",
            **{"version": VERSION, "user": "1000" * (image == "cpu")} | changes,
        )
    ((name, failure),) = found().items()
    assert name == f"{image} image"
    assert words in failure.detail
    assert "make push" in failure.fix


def test_a_wrong_bucket_source_or_setting_is_named(project):
    assert "buckets create gs://other" in found(root="gs://other/root")["bucket"].fix
    assert list(found(source="gs://bucket/misspelt")) == ["source"]
    assert "vertex.region" in found(vertex={"region": "europe-west4"})["settings"].detail
    project.bucket["versioning"] = {"enabled": True}
    assert found()["bucket"].fix.endswith("--no-versioning")
    project.bucket["location"] = "US"
    assert "is in us, and not in us-central1" in found()["bucket"].detail


def test_no_credentials_are_named_before_anything_is_asked(monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    assert found()["credentials"].fix == "gcloud auth application-default login"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("accelerator", "status", "words"),
    [
        ("cpu", "ok", "Trained user_models:linear from the bucket on 1 × CPU"),
        ("v5e-1", "failed", "extra `tpu`"),
    ],
)
def test_the_trial_asks_for_the_smallest_tpu_and_reports_what_its_command_did(
    project, accelerator, status, words
):
    def run_here(job):
        _, *arguments = job.job_spec.worker_pool_specs[0].container_spec.command
        command = [forked.python(), *(accelerator if a == "v5e-1" else a for a in arguments)]
        project.lock.release()  # The command writes its result through this server.
        failed = subprocess.run(command, check=False).returncode
        project.lock.acquire()
        job.state = JobState.JOB_STATE_FAILED if failed else JobState.JOB_STATE_SUCCEEDED

    project.on_poll = run_here
    result = tpu_trial.run(request(**helpers.SMALL | helpers.LINEAR))
    assert list(storage.walk(ROOT)) == []
    assert result.status == status
    assert words in result.detail
    assert "tensorflow 2." in result.detail
    (job,) = (job.job_spec for job in project.custom_jobs.values())
    assert job.worker_pool_specs[0].machine_spec.machine_type == "ct5lp-hightpu-1t"
    assert job.service_account == PIPELINE
    assert job.scheduling.timeout.seconds == 900


@pytest.mark.parametrize(("asked", "tried"), [("v6e-32", "ct6e"), ("v5e-16", "ct5lp")])
def test_the_trial_is_of_the_same_generation_and_engine_as_the_run(project, asked, tried):
    def fail(job):
        job.state = JobState.JOB_STATE_FAILED

    project.on_poll, image = fail, f"{REPOSITORY}/shardline-jax:v1"
    changes = {"train.accelerator": asked, "images.jax": image}
    assert tpu_trial.run(request(**helpers.SMALL | helpers.LINEAR | changes)).status == "failed"
    (pool,) = next(iter(project.custom_jobs.values())).job_spec.worker_pool_specs
    assert pool.machine_spec.machine_type.startswith(tried)
    assert (pool.machine_spec.tpu_topology, pool.container_spec.image_uri) == ("1x1", image)


def test_a_cluster(project, kubeflow):
    def statuses(**own):
        cluster = {"host": kubeflow.url, "namespace": NAMESPACE, "volume": "photos:/mnt"} | own
        asked = request("/mnt/photos", "/mnt/root", kubeflow=cluster, train={"accelerator": "cpu"})
        return {c.name: c.fix if c.status == "failed" else c.status for c in checks(asked)}

    assert statuses() == {
        **dict.fromkeys(("settings", "Kubeflow Pipelines", "cpu image"), "ok"),
        **dict.fromkeys(("volume", "nodes"), "unchecked"),
    }
    assert statuses(namespace="")["Kubeflow Pipelines"] == "Set kubeflow.namespace."
    kubeflow.version = "2.2.0"
    assert "Upgrade to 2.4" in statuses()["Kubeflow Pipelines"]
    assert statuses(host="http://127.0.0.1:1")["Kubeflow Pipelines"] == "Check kubeflow.host."
