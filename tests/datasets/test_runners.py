import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from shardline import InputError
from shardline.datasets import beam_job, jobs, worker
from shardline.datasets import dataset as datasets
from shardline.records.datasets import Preprocessing
from shardline.settings import Data, parsing
from tests import helpers
from tests.fakes.server import Server, as_json
from tests.helpers import CLOUD

JOB = worker.Job(
    "gs://bucket/root",
    "gs://bucket/photos",
    Preprocessing.from_settings(Data()),
    "work/0a1b",
    10,
    9000,
)


def test_beam_s_own_runner_builds_the_dataflow_request(gcs, monkeypatch):
    monkeypatch.setenv(
        "VERTEX_AI_PIPELINES_RUN_LABELS", '{"vertex-ai-pipelines-run-billing-id": "7"}'
    )
    settings = parsing.build(
        CLOUD,
        {
            "vertex.service_account": "runner@my-project.example",
            "vertex.network": "projects/1/global/networks/private",
            "vertex.encryption_key": "projects/1/keys/k",
            "vertex.labels": {"team": "vision"},
            "beam.options": "--dry_run=True --no_auth --worker_machine_type=c3-standard-8",
        },
    )

    def request(job):
        from apache_beam.runners.dataflow.internal import apiclient

        built = beam_job.build(job, beam_job.dataflow_flags(job, settings)).run().job
        client = apiclient.DataflowApplicationClient(built.options)
        client.create_job_description(built)
        return built

    small, large = request(JOB), request(dataclasses.replace(JOB, tasks=100_000, images=10**8))
    job, environment = small.proto, small.proto.environment
    assert job.name == "shardline-shard-0a1b"
    assert dict(job.labels) == {"team": "vision", "vertex-ai-pipelines-run-billing-id": "7"}
    assert environment.service_account_email == "runner@my-project.example"
    assert environment.service_kms_key_name == "projects/1/keys/k"
    assert "enable_portable_runner" in environment.experiments
    (pool,) = environment.worker_pools
    assert [image.container_image for image in pool.sdk_harness_container_images] == [
        CLOUD["images.cpu"]
    ]
    assert pool.network == "private"
    assert pool.machine_type == "c3-standard-8"
    assert pool.disk_size_gb == 50
    assert pool.autoscaling_settings.max_num_workers == 10
    assert large.proto_pipeline.ByteSize() == pytest.approx(
        small.proto_pipeline.ByteSize(), abs=200
    )


def test_workers_get_their_subnetwork_disk_and_an_image_that_runs_as_the_superuser(monkeypatch):
    changes = {
        "vertex.subnetwork": "regions/us-central1/subnetworks/a",
        "resources.shard.disk_gb": 200,
    }
    monkeypatch.setenv("SHARDLINE_UNPRIVILEGED_IMAGE", "1")
    assert set(beam_job.dataflow_flags(JOB, parsing.build(CLOUD, changes))) >= {
        "--subnetwork=regions/us-central1/subnetworks/a",
        "--disk_size_gb=200",
        "--sdk_container_image=registry.example/images/shardline-dataflow:v1",
    }


@pytest.mark.parametrize(
    ("settings", "images", "expected"),
    [
        ({}, 10**6, "local"),
        ({"vertex.enabled": True}, 19_999, "local"),
        ({"vertex.enabled": True}, 20_000, "dataflow"),
        ({"vertex.enabled": True, "beam.runner": "local"}, 10**6, "local"),
        ({"beam.runner": "DataflowRunner", "beam.min_images": 0}, 1, "dataflow"),
        ({"beam.runner": "FlinkRunner"}, 1, "FlinkRunner"),
    ],
)
def test_only_a_large_enough_change_goes_to_dataflow(settings, images, expected):
    job = dataclasses.replace(JOB, images=images)
    assert jobs.choose_runner(job, parsing.build(CLOUD, settings)) == expected


def test_dataflow_refuses_local_paths_and_an_unknown_runner_is_named(source, root):
    with pytest.raises(InputError, match="cannot read this machine"):
        helpers.shard(source, root, {**CLOUD, "beam.runner": "dataflow", "beam.min_images": 0})
    with pytest.raises(InputError, match="Nonesuch"):
        helpers.shard(source, root, {"beam.runner": "Nonesuch"})


class FakeDataflow(Server):
    """Takes one job, which runs until it is told otherwise."""

    state = "JOB_STATE_RUNNING"

    def answer(self, request):
        if request.method == "PUT":
            from google.cloud.dataflow_v1beta3 import JobState

            asked = json.loads(request.body)["requestedState"]
            self.state = asked if isinstance(asked, str) else JobState(asked).name
        sent = json.loads(request.body or "{}")
        return as_json(
            {
                "id": "job-1",
                "currentState": self.state,
                "clientRequestId": sent.get("clientRequestId", ""),
            }
        )


def test_sigterm_cancels_the_dataflow_job(gcs, tmp_path):
    uri = gcs.upload(helpers.make_source(tmp_path / "source", each=4), "photos")
    with FakeDataflow() as fake:
        options = f"--no_auth --dataflow_endpoint={fake.url.replace('127.0.0.1', 'localhost')}"
        settings = {
            **CLOUD,
            "beam.runner": "dataflow",
            "beam.min_images": 0,
            "beam.options": options,
        }
        command = helpers.command_line(
            "shard",
            uri,
            "--root",
            "gs://bucket/root",
            *helpers.flags(settings),
        )
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and not any(
                method == "GET" for method, _ in fake.requests
            ):
                time.sleep(0.1)
            process.send_signal(signal.SIGTERM)
            printed = process.communicate()[1]
    assert "dataflow/jobs/us-central1/job-1?project=my-project" in printed
    assert process.returncode == 1
    assert fake.state == "JOB_STATE_CANCELLED"
    assert datasets.previous("gs://bucket/root") is None


@pytest.mark.slow
def test_a_two_worker_dask_cluster_writes_the_same_dataset(source, tmp_path):
    import distributed

    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        settings = {
            "beam.runner": "DaskRunner",
            "beam.options": f"--dask_client_address={cluster.scheduler_address} "
            "--dask_npartitions=4",
        }
        on_dask = helpers.cli_json(
            "shard", source, "--root", tmp_path / "a", *helpers.flags({**helpers.SMALL, **settings})
        )
        with distributed.Client(cluster) as client:
            executed = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert [count > 0 for count in executed.values()] == [True, True]
    assert on_dask["id"] == helpers.shard(source, tmp_path / "b")["id"]


def test_the_shard_component_works_alone_in_another_pipeline(source, root):
    example = Path(__file__).parents[2] / "examples/shard_alone.py"
    done = subprocess.run(
        [sys.executable, example, source, root], capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines()[-1] == "120 records"
    assert datasets.load(str(root)).preprocessing.image_size == 128


@pytest.mark.slow
def test_features_on_two_dask_workers_give_the_same_model_though_one_is_killed(
    tmp_path, tiny_dinov2
):
    import distributed

    source = helpers.make_source(tmp_path / "source", 400, size=(40, 40))
    settings = helpers.SMALL | tiny_dinov2 | {"data.image_size": 56}
    here = helpers.run(source, tmp_path / "here", settings)
    helpers.shard(source, root := tmp_path / "there", settings)

    def pid_if_embedding():
        module = sys.modules.get("shardline.inference.feature_job")
        return getattr(module, "_loaded", None) and os.getpid()

    def kill_the_first_that_works(client):
        while not (victims := [pid for pid in client.run(pid_if_embedding).values() if pid]):
            assert not ended.done()
        os.kill(victims[0], signal.SIGKILL)

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        distributed.Client(cluster) as client,
        ThreadPoolExecutor() as pool,
    ):
        address = f"--dask_client_address={cluster.scheduler_address} --dask_npartitions=4"
        flags = helpers.flags(settings | {"beam.runner": "DaskRunner", "beam.options": address})
        workers = set(client.run(os.getpid).values())
        ended = pool.submit(helpers.cli_json, "train", "--root", root, *flags)
        kill_the_first_that_works(client)
        trained = ended.result()
        client.wait_for_workers(2)
        assert set(client.run(os.getpid).values()) != workers
        executed = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        scored = helpers.cli_json("evaluate", "--root", root, *flags)
        after = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert after > executed
    assert trained["embedded"] == here["training"]["embedded"]
    heads = [np.load(next(r.glob("models/*/head.npz"))) for r in (tmp_path / "here", root)]
    for name in heads[0]:
        np.testing.assert_array_equal(heads[0][name], heads[1][name])
    assert scored["log_loss"] == here["evaluation"]["log_loss"]
    assert list(root.glob("work/*/*")) == []
