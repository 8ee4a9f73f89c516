"""A job of a few minutes on the smallest TPU, to find out cheaply whether training works there."""

import json
import secrets
from typing import Any

from google.cloud import aiplatform_v1

from shardline import storage
from shardline.base import progress
from shardline.base.errors import InputError
from shardline.cloud import vertex
from shardline.pipelines import doctor
from shardline.pipelines.request import Request, State, poll_until_ended
from shardline.pipelines.vertex import checks
from shardline.recipes import hardware
from shardline.records.answers import Check
from shardline.settings import parsing
from shardline.steps import trial

NAME = "TPU trial"

_JOB_SECONDS = 900
_ENDED = ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED")


def run(request: Request) -> Check:
    """Runs the trial job, and returns its outcome as a `doctor` check.

    The job runs as the pipeline's service account, in the image that trains, with a temporary
    root below the user's.
    """
    if not request.root:
        raise InputError("--try-tpu needs --root, where the job leaves its result.")
    accelerator = checks.smallest_tpu(request.settings)
    # The smallest TPU is driven as the user's own will be, which may be a slice.
    needs_jax = hardware.requested_engine(request.settings.train) == "jax"
    smallest = {
        **({"train.engine": "jax"} if needs_jax else {}),
        "train.accelerator": accelerator,
        "train.replicas": "auto",
        "vertex.machine_type": "",
    }
    settings = parsing.build(
        request.settings.model_dump(exclude={"resources"}, exclude_unset=True), smallest
    )
    request = Request(request.source, request.root, settings)
    checks.check(request)
    root = storage.join(request.root, "vertex", f"trial-{secrets.token_hex(8)}")
    try:
        trial.prepare(root, settings)
        with vertex.explaining_errors():
            ended = _submit_and_follow(_describe(request, root), request)
        if not storage.exists(result := storage.join(root, trial.RESULT)):
            return doctor.failed(NAME, ended.failure, _fix(request))
        report = json.loads(storage.read(result))
    finally:
        for file in list(storage.walk(root)):
            storage.delete(storage.join(root, file.name))
    versions = ", ".join(map(" ".join, report["versions"].items()))
    if "error" in report:
        return doctor.failed(NAME, f"{report['error']} With {versions}.", _fix(request))
    return doctor.ok(NAME, f"{report['did']} With {versions}.")


def _fix(request: Request) -> str:
    settings = request.settings.vertex
    page = f"https://console.cloud.google.com/vertex-ai/training/custom-jobs?project={settings.project}"
    return f"Read the job's log at {page}. Until it is mended, train.accelerator=gpu needs no TPU."


def _describe(request: Request, root: str) -> dict[str, Any]:
    settings, own = request.settings, request.settings.vertex
    command = ["python", "-m", "shardline.steps.trial", root, settings.train.accelerator]
    pool = {
        "machine_spec": checks.machine_for("train", settings),
        "replica_count": 1,
        "container_spec": {
            "image_uri": getattr(settings.images, hardware.image_kind(settings.train)),
            "command": command,
        },
    }
    return {
        "display_name": f"{own.name}-trial",
        "labels": own.labels,
        "encryption_spec": vertex.encryption(own),
        "job_spec": {
            "worker_pool_specs": [pool],
            "scheduling": {"timeout": {"seconds": _JOB_SECONDS}, "disable_retries": True},
            "service_account": own.service_account,
            "network": own.network,
        },
    }


def _submit_and_follow(job: dict[str, Any], request: Request) -> State:
    def poll() -> State:
        latest = api.get_custom_job(name=name, retry=vertex.RETRY)
        state = latest.state.name.removeprefix("JOB_STATE_")
        return State(state if state in _ENDED else "", latest.error.message, {"train": state}, {})

    api = vertex.client(aiplatform_v1.JobServiceClient, request.settings.vertex)
    name = api.create_custom_job(parent=vertex.parent(request.settings.vertex), custom_job=job).name
    progress.say(
        f"Trying a {request.settings.train.accelerator}, for at most {_JOB_SECONDS // 60} "
        "minutes. A job that stays queued lacks quota; Ctrl-C cancels it."
    )
    try:
        return poll_until_ended(poll)
    except KeyboardInterrupt:
        api.cancel_custom_job(name=name, retry=vertex.RETRY)
        raise
