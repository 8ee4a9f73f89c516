"""Recurring runs on a cluster, whose display name is `kubeflow.name`."""

import dataclasses
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import kfp_server_api
from cronsim import CronSim
from typing_extensions import override

from shardline.base import placeholders
from shardline.base.errors import InputError
from shardline.pipelines import scheduling
from shardline.pipelines.kubeflow import runs
from shardline.pipelines.request import Request
from shardline.pipelines.scheduling import Existing, Scheduler, ScheduleSummary
from shardline.records import keys
from shardline.settings.schema import Kubeflow

_DESCRIPTION_PREFIX = "Made by Shardline: "


@dataclasses.dataclass(frozen=True)
class Wanted:
    """A recurring run to create. `description` has a digest, to tell if an existing one matches."""

    request: Request
    cron: str
    description: str

    def as_json(self) -> dict[str, Any]:
        """Returns what a dry run prints: the cron expression and the parameters."""
        return {"cron": self.cron, "parameters": self.request.parameters()}


def describe(request: Request, expression: str, timezone: str) -> Wanted:
    """Returns the recurring run for a request and a Unix cron expression.

    The expression is converted: KFP's cron starts with a seconds field, and Sunday is only 0.
    """
    if timezone != "UTC":
        raise InputError(
            "Kubeflow Pipelines has one time zone for the whole cluster, which is UTC unless its "
            "administrator has changed it. Give --cron in that zone, without --timezone."
        )
    *others, weekdays = expression.split()
    if "7" in weekdays:
        days = CronSim(expression, datetime.now(UTC)).weekdays
        weekdays = ",".join(sorted({str(day % 7) for day in days if isinstance(day, int)}))
    timing = " ".join(["0", *others, weekdays])
    with runs.compile_to_file(request) as path:
        version = keys.digest(Path(path).read_text(), request.parameters(), timing)
    return Wanted(request, timing, _DESCRIPTION_PREFIX + version)


class Schedules(Scheduler):
    """Manages the recurring runs of one namespace."""

    failures = runs.FAILURES

    def __init__(self, settings: Kubeflow) -> None:
        self.name, self.place, self._settings = settings.name, settings.host, settings
        self._api = runs.client(settings)

    @override
    def _list(self, name: str | None) -> list[Existing]:
        found, token = list[Any](), ""
        while True:
            page = self._api.list_recurring_runs(
                token, 100, namespace=self._settings.namespace or None
            )
            found += page.recurring_runs or ()
            if not (token := page.next_page_token):
                break
        ours = (run for run in found if (run.description or "").startswith(_DESCRIPTION_PREFIX))
        return [
            Existing(self._summary(run), run.description)
            for run in sorted(ours, key=lambda run: (run.created_at, run.recurring_run_id))
            if name in (None, run.display_name)
        ]

    def _summary(self, run: Any) -> ScheduleSummary:
        expression = run.trigger.cron_schedule.cron.partition(" ")[2]
        values = run.runtime_config.parameters
        is_active = run.status == "ENABLED"
        return ScheduleSummary(
            name=run.display_name,
            resource=run.recurring_run_id,
            state="active" if is_active else "paused",
            cron=expression,
            timezone="UTC",
            source=placeholders.unquote(values.get("source")),
            root=placeholders.unquote(values.get("root")),
            next_runs=scheduling.next_times(expression, "UTC") if is_active else [],
            console=runs.link(self._settings, "recurringrun", run.recurring_run_id),
        )

    @override
    def _version(self, wanted: Wanted) -> str:
        return wanted.description

    @override
    def _create(self, wanted: Wanted) -> None:
        with runs.compile_to_file(wanted.request, self._api) as path:
            self._api.create_recurring_run(
                runs.experiment(self._api, self._settings),
                self.name,
                wanted.description,
                cron_expression=wanted.cron,
                max_concurrency=1,
                no_catchup=True,
                params=wanted.request.parameters(),
                pipeline_package_path=path,
                service_account=self._settings.service_account or None,
            )

    @override
    def _switch(self, resource: str, is_active: bool) -> None:
        (self._api.enable_recurring_run if is_active else self._api.disable_recurring_run)(resource)

    @override
    def _delete(self, resource: str) -> None:
        try:
            self._api.delete_recurring_run(resource)
        except kfp_server_api.ApiException as error:
            if error.status != 404:
                raise
