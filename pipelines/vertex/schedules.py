"""Scheduled retraining. A schedule is known by its display name, `vertex.name`."""

import contextlib
from typing import Annotated, Any, Literal

from google.api_core import exceptions
from google.cloud import aiplatform_v1
from requests import RequestException

from shardline import keys, placeholders
from shardline.cloud import vertex
from shardline.errors import InputError
from shardline.pipelines.request import Request
from shardline.pipelines.vertex import cron, jobs
from shardline.records.base import ONLY_IF_SET, Record
from shardline.settings import Vertex

_VERSION_LABEL = "shardline-schedule"
_FAILURES = (exceptions.GoogleAPIError, RequestException)


class ScheduleSummary(Record):
    """A schedule, and what `apply` did to it."""

    action: Annotated[Literal["created", "replaced", "unchanged"] | None, ONLY_IF_SET] = None
    name: str
    resource: str
    state: str
    cron: str
    timezone: str
    source: str | None
    root: str | None
    next_runs: list[str]
    console: str


class SchedulePlan(Record):
    """What `apply --dry-run` would send."""

    name: str
    state: Literal["dry-run"] = "dry-run"
    next_runs: list[str]
    request: dict[str, Any]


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


def _version(schedule: Any) -> str:
    return str(schedule.create_pipeline_job_request.pipeline_job.labels.get(_VERSION_LABEL, ""))


class Schedules:
    """Those of a project and region."""

    def __init__(self, settings: Vertex) -> None:
        self._settings, self._parent = settings, vertex.parent(settings)
        self._api = vertex.client(aiplatform_v1.ScheduleServiceClient, settings)

    def _list(self, filter: str = "") -> list[Any]:
        found = self._api.list_schedules(
            {"parent": self._parent, "filter": filter}, retry=vertex.RETRY
        )
        live = (s for s in found if s.state.name != "COMPLETED" and _version(s))
        return sorted(live, key=lambda schedule: (schedule.create_time, schedule.name))

    def _named(self) -> list[Any]:
        """Oldest first. Vertex AI lets several share a name."""
        return self._list(f'display_name="{self._settings.name}"')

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

    def every(self) -> list[ScheduleSummary]:
        """Those that Shardline made."""
        return [self._summary(schedule) for schedule in self._list()]

    def apply(self, wanted: Any) -> ScheduleSummary:
        """A schedule's spec cannot be patched, so a new one is made before the old one goes."""
        before = self._named()
        action = "replaced" if before else "created"
        if before and (_version(before[-1]), before[-1].cron) == (_version(wanted), wanted.cron):
            action = "unchanged"
        else:
            try:
                self._api.create_schedule(parent=self._parent, schedule=wanted)
            except _FAILURES:
                if len(self._named()) <= len(before):  # Otherwise only the answer was lost.
                    raise
        # Listed again, so that two people who apply at once agree on the one to keep.
        *older, newest = self._named()
        try:
            if before and all(schedule.state.name == "PAUSED" for schedule in before):
                self._set_state(newest, "PAUSED")
            for schedule in older:
                self._delete(schedule)
        except _FAILURES:
            if action == "replaced" and len(self._named()) > 1:
                self._delete(newest)
            raise
        return self._summary(self._named()[-1]).replace(action=action)

    def _set_state(self, schedule: Any, state: str) -> None:
        if schedule.state.name == state:
            return
        if state == "PAUSED":
            self._api.pause_schedule(name=schedule.name, retry=vertex.RETRY)
        else:  # One run on today's data does the work of all the missed ones.
            self._api.resume_schedule(name=schedule.name, catch_up=False, retry=vertex.RETRY)

    def _delete(self, schedule: Any) -> None:
        with contextlib.suppress(exceptions.NotFound):
            vertex.finish(
                self._api, self._api.delete_schedule(name=schedule.name, retry=vertex.RETRY)
            )

    def _required(self) -> list[Any]:
        if not (found := self._named()):
            raise InputError(
                f"There is no schedule {self._settings.name!r} in {self._parent}. "
                "`shardline schedule list` shows those that exist."
            )
        return found

    def set_state(self, state: str) -> ScheduleSummary:
        """`PAUSED` or `ACTIVE`."""
        for schedule in self._required()[-1 if state == "ACTIVE" else 0 :]:
            self._set_state(schedule, state)
        return self._summary(self._named()[-1])

    def delete(self) -> ScheduleSummary:
        """Deletes every schedule of this name."""
        found = self._required()
        for schedule in found:
            self._delete(schedule)
        return self._summary(found[-1]).replace(state="deleted", next_runs=[])
