"""Submits the pipeline to Vertex AI, and follows it."""

import contextlib
from typing import Any

from google.api_core import exceptions
from google.cloud import aiplatform_v1
from google.protobuf import json_format

from shardline import storage
from shardline.cloud import vertex
from shardline.pipelines.request import Request
from shardline.pipelines.submission import State, Submission, until_ended
from shardline.pipelines.vertex import spec
from shardline.records.runs import RunSummary
from shardline.registry import endings, journal
from shardline.settings import Vertex

_ENDED = ("SUCCEEDED", "FAILED", "CANCELLED")


def describe(request: Request) -> Any:
    """The `PipelineJob`. It has no caching switch: one would overrule those of the tasks."""
    settings = request.settings.vertex
    job = aiplatform_v1.PipelineJob(
        display_name=settings.name,
        labels=settings.labels,
        service_account=settings.service_account,
        network=settings.network,
        encryption_spec=vertex.encryption(settings),
        runtime_config={"gcs_output_directory": storage.join(request.root, "vertex")},
    )
    message = aiplatform_v1.PipelineJob.pb(job)
    message.pipeline_spec.update(json_format.MessageToDict(spec.build(request).pipeline_spec))
    json_format.ParseDict({"parameterValues": request.parameters()}, message.runtime_config)
    return job


def as_json(message: Any) -> dict[str, Any]:
    """One of the SDK's messages, as its REST form."""
    return json_format.MessageToDict(type(message).pb(message))


def console(settings: Vertex, kind: str, id: str) -> str:
    """The link to a job's or a schedule's page."""
    return (
        f"https://console.cloud.google.com/vertex-ai/locations/{settings.region}/pipelines/"
        f"{kind}/{id}?project={settings.project}"
    )


def submit(request: Request, dry_run: bool) -> Submission:
    """Creates the job, and does not wait for it."""
    settings = request.settings.vertex
    job = describe(request)
    create = aiplatform_v1.CreatePipelineJobRequest(
        parent=vertex.parent(settings), pipeline_job=job, pipeline_job_id=request.run_id
    )
    if dry_run:
        return Submission(status="dry-run", request=as_json(create))
    with vertex.explaining_errors():
        api = vertex.client(aiplatform_v1.PipelineServiceClient, settings)
        # The id is ours and new, so a clash means an attempt whose answer was lost got through.
        with contextlib.suppress(exceptions.Conflict):
            api.create_pipeline_job(create, retry=vertex.RETRY)
    return Submission(
        status="submitted",
        id=request.run_id,
        job=f"{create.parent}/pipelineJobs/{request.run_id}",
        console=console(settings, "runs", request.run_id),
    )


def follow(request: Request, name: str) -> RunSummary:
    """Reports each step's state until the job ends. The result comes from the root."""

    def look() -> State:
        job = api.get_pipeline_job(name=name, retry=vertex.RETRY)
        tasks = [task for task in job.job_detail.task_details if task.task_name in journal.STEPS]
        ending = job.state.name.removeprefix("PIPELINE_STATE_")
        return State(
            ending if ending in _ENDED else "",
            job.error.message,
            {task.task_name: task.state.name for task in tasks},
            {task.task_name: task.error.message for task in tasks if task.error.code},
        )

    with vertex.explaining_errors():
        api = vertex.client(aiplatform_v1.PipelineServiceClient, request.settings.vertex)
        ended = until_ended(look)
    endings.record_failure(request.root, request.run_id, ended.failure)
    return endings.require_ending(request.root, request.run_id)
