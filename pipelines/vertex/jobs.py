"""Submits the pipeline to Vertex AI and follows it, or schedules it under `vertex.name`."""

import contextlib
from typing import Any

from google.api_core import exceptions
from google.cloud import aiplatform_v1
from google.protobuf import json_format
from requests import RequestException
from typing_extensions import override

from shardline import storage
from shardline.base import placeholders
from shardline.cloud import vertex
from shardline.pipelines import scheduling
from shardline.pipelines.request import Request, State, Submission, poll_until_ended
from shardline.pipelines.scheduling import Existing, Scheduler, ScheduleSummary
from shardline.pipelines.vertex import spec
from shardline.recipes import recipe as recipes
from shardline.recipes import weights
from shardline.records import keys, roots
from shardline.records.runs import RunSummary
from shardline.registry import journal, outcomes
from shardline.settings import Vertex, catalog

_ENDED = ("SUCCEEDED", "FAILED", "CANCELLED")

_VERSION_LABEL = "shardline-schedule"


def describe(request: Request) -> Any:
    """Returns the `PipelineJob` for a request.

    It sets no job-level caching option, because that would override the options of the tasks.
    """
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
    """Returns a message of the Vertex AI SDK in its REST form."""
    return json_format.MessageToDict(type(message).pb(message))


def console(settings: Vertex, kind: str, id: str) -> str:
    """Returns the URL of a job's or a schedule's page in the Cloud console."""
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
    store_gated_weights(request)
    with vertex.explaining_errors():
        api = vertex.client(aiplatform_v1.PipelineServiceClient, settings)
        # The id is new, so a conflict means that an earlier try succeeded but lost its response.
        with contextlib.suppress(exceptions.Conflict):
            api.create_pipeline_job(create, retry=vertex.RETRY)
    return Submission(
        status="submitted",
        id=request.run_id,
        job=f"{create.parent}/pipelineJobs/{request.run_id}",
        console=console(settings, "runs", request.run_id),
    )


def store_gated_weights(request: Request) -> None:
    """Puts the weights of a named model into the root, if this machine has a token for the hub.

    The job then needs no token, which Vertex AI would show to everybody who can see the job.
    """
    from huggingface_hub import get_token

    model = request.settings.model
    if (name := recipes.named_model(model)) and get_token():
        for part in model.named(name).parts():
            if not (weights.is_path(part) or catalog.published_at(weights.origin(part))):
                roots.mark(request.root)
                weights.fetch_without_keras(request.root, part)


def follow(request: Request, name: str) -> RunSummary:
    """Waits for a job to end, reporting each step's state, and returns the run's summary.

    The summary is read from the root.
    """

    def poll() -> State:
        job = api.get_pipeline_job(name=name, retry=vertex.RETRY)
        tasks = [task for task in job.job_detail.task_details if task.task_name in journal.STEPS]
        job_state = job.state.name.removeprefix("PIPELINE_STATE_")
        return State(
            job_state if job_state in _ENDED else "",
            job.error.message,
            {task.task_name: task.state.name for task in tasks},
            {task.task_name: task.error.message for task in tasks if task.error.code},
        )

    with vertex.explaining_errors():
        api = vertex.client(aiplatform_v1.PipelineServiceClient, request.settings.vertex)
        ended = poll_until_ended(poll)
    outcomes.record_failure(request.root, request.run_id, ended.failure)
    return outcomes.require_outcome(request.root, request.run_id)


def describe_schedule(request: Request, expression: str, timezone: str) -> Any:
    """Returns the `Schedule` for a request and a cron expression.

    A label on its job holds a digest, which tells whether an existing schedule is up to date.
    """
    job, settings = describe(request), request.settings.vertex
    timing = f"TZ={timezone} {' '.join(expression.split())}"
    job.labels[_VERSION_LABEL] = keys.digest(as_json(job), timing)
    return aiplatform_v1.Schedule(
        display_name=settings.name,
        cron=timing,
        max_concurrent_run_count=1,  # This limits only launches,
        max_concurrent_active_run_count=1,  # and this keeps runs from overlapping.
        create_pipeline_job_request={"parent": vertex.parent(settings), "pipeline_job": job},
    )


class Schedules(Scheduler):
    """Manages the schedules of one project and region."""

    failures = (exceptions.GoogleAPIError, RequestException)

    def __init__(self, settings: Vertex) -> None:
        self.name, self.place, self._settings = settings.name, vertex.parent(settings), settings
        self._api = vertex.client(aiplatform_v1.ScheduleServiceClient, settings)

    @override
    def _list(self, name: str | None) -> list[Existing]:
        request = {"parent": self.place, "filter": f'display_name="{name}"' if name else ""}
        found = self._api.list_schedules(request, retry=vertex.RETRY)
        live = (s for s in found if s.state.name != "COMPLETED" and self._version(s)[0])
        in_order = sorted(live, key=lambda schedule: (schedule.create_time, schedule.name))
        return [Existing(self._summary(s), self._version(s)) for s in in_order]

    @override
    def _version(self, wanted: Any) -> tuple[str, str]:
        labels = wanted.create_pipeline_job_request.pipeline_job.labels
        return labels.get(_VERSION_LABEL, ""), wanted.cron

    def _summary(self, schedule: Any) -> ScheduleSummary:
        zone, _, expression = schedule.cron.partition("=")[2].partition(" ")
        values = schedule.create_pipeline_job_request.pipeline_job.runtime_config.parameter_values
        active = schedule.state.name == "ACTIVE"
        return ScheduleSummary(
            name=schedule.display_name,
            resource=schedule.name,
            state=schedule.state.name.lower(),
            cron=expression,
            timezone=zone,
            source=placeholders.unquote(values.get("source")),
            root=placeholders.unquote(values.get("root")),
            next_runs=scheduling.next_times(expression, zone) if active and zone else [],
            console=console(self._settings, "schedules", schedule.name.rpartition("/")[2]),
        )

    @override
    def _create(self, wanted: Any) -> None:
        self._api.create_schedule(parent=self.place, schedule=wanted)

    @override
    def _switch(self, resource: str, is_active: bool) -> None:
        if is_active:  # One run on today's data does the work of all the missed ones.
            self._api.resume_schedule(name=resource, catch_up=False, retry=vertex.RETRY)
        else:
            self._api.pause_schedule(name=resource, retry=vertex.RETRY)

    @override
    def _delete(self, resource: str) -> None:
        with contextlib.suppress(exceptions.NotFound):
            vertex.finish(self._api.delete_schedule(name=resource, retry=vertex.RETRY))
