"""Schedules on Vertex AI, whose display name is `vertex.name`."""

import contextlib
from typing import Any

from google.api_core import exceptions
from google.cloud import aiplatform_v1
from requests import RequestException
from typing_extensions import override

from shardline import keys, placeholders
from shardline.cloud import vertex
from shardline.pipelines import cron
from shardline.pipelines.request import Request
from shardline.pipelines.scheduling import Existing, Scheduler, ScheduleSummary
from shardline.pipelines.vertex import jobs
from shardline.settings import Vertex

_VERSION_LABEL = "shardline-schedule"


def describe(request: Request, expression: str, timezone: str) -> Any:
    """The `Schedule`. A label on its job tells whether an existing one is up to date."""
    job, settings = jobs.describe(request), request.settings.vertex
    timing = f"TZ={timezone} {' '.join(expression.split())}"
    job.labels[_VERSION_LABEL] = keys.digest(jobs.as_json(job), timing)
    return aiplatform_v1.Schedule(
        display_name=settings.name,
        cron=timing,
        max_concurrent_run_count=1,  # This limits only launches,
        max_concurrent_active_run_count=1,  # and this keeps runs from overlapping.
        create_pipeline_job_request={"parent": vertex.parent(settings), "pipeline_job": job},
    )


class Schedules(Scheduler):
    """Those of a project and region."""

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
            next_runs=cron.next_times(expression, zone) if active and zone else [],
            console=jobs.console(self._settings, "schedules", schedule.name.rpartition("/")[2]),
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
