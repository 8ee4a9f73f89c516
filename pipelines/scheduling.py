"""Scheduled retraining, on any service. A schedule is identified by its name."""

import abc
import difflib
import itertools
import re
import zoneinfo
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, NamedTuple

from shardline.base.errors import InputError
from shardline.records.base import ONLY_IF_SET, Record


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


class Existing(NamedTuple):
    """A schedule on the service."""

    summary: ScheduleSummary
    version: object
    """Equals the version of the wanted schedule if, and only if, this one is up to date."""


class Scheduler(abc.ABC):
    """The base class that manages schedules on a service.

    The services cannot change a schedule's spec, so an update replaces the schedule. They also let
    several schedules share a name.
    """

    name: str
    place: str
    failures: tuple[type[Exception], ...]
    """The exceptions that a failed request to the service raises."""

    @abc.abstractmethod
    def _list(self, name: str | None) -> list[Existing]:
        """Returns Shardline's schedules with this name, or all of them for None, oldest first."""

    @abc.abstractmethod
    def _version(self, wanted: Any) -> object: ...

    @abc.abstractmethod
    def _create(self, wanted: Any) -> None: ...

    @abc.abstractmethod
    def _switch(self, resource: str, is_active: bool) -> None: ...

    @abc.abstractmethod
    def _delete(self, resource: str) -> None: ...

    def _named(self) -> list[ScheduleSummary]:
        return [existing.summary for existing in self._list(self.name)]

    def every(self) -> list[ScheduleSummary]:
        """Returns all the schedules that Shardline made."""
        return [existing.summary for existing in self._list(None)]

    def apply(self, wanted: Any) -> ScheduleSummary:
        """Creates the wanted schedule, or replaces an outdated one of the same name.

        The new schedule is created before the old one is deleted.
        """
        before = self._list(self.name)
        action = "replaced" if before else "created"
        if before and before[-1].version == self._version(wanted):
            action = "unchanged"
        else:
            try:
                self._create(wanted)
            except self.failures:
                if len(self._named()) <= len(before):  # Otherwise only the response was lost.
                    raise
        # Listed again, so that two people who apply at once agree on the one to keep.
        *older, newest = self._named()
        try:
            if before and all(existing.summary.state == "paused" for existing in before):
                self._set_state(newest, "paused")
            for schedule in older:
                self._delete(schedule.resource)
        except self.failures:
            if action == "replaced" and len(self._named()) > 1:
                self._delete(newest.resource)
            raise
        return self._named()[-1].replace(action=action)

    def _set_state(self, schedule: ScheduleSummary, state: str) -> None:
        if schedule.state != state:
            self._switch(schedule.resource, is_active=state == "active")

    def _require_named(self) -> list[ScheduleSummary]:
        if not (found := self._named()):
            raise InputError(
                f"There is no schedule {self.name!r} in {self.place}. "
                "`shardline schedule list` shows those that exist."
            )
        return found

    def set_state(self, state: Literal["paused", "active"]) -> ScheduleSummary:
        """Pauses every schedule of this name, or resumes only the newest. Returns the newest."""
        for schedule in self._require_named()[-1 if state == "active" else 0 :]:
            self._set_state(schedule, state)
        return self._named()[-1]

    def delete(self) -> ScheduleSummary:
        """Deletes every schedule of this name."""
        found = self._require_named()
        for schedule in found:
            self._delete(schedule.resource)
        return found[-1].replace(state="deleted", next_runs=[])


def next_times(
    cron: str, timezone: str, count: int = 3, after: datetime | None = None
) -> list[str]:
    """Returns the next `count` times of a cron expression, as ISO 8601 text in that time zone."""
    from cronsim import CronSim, CronSimError  # The serving install has the CLI, but no cronsim.

    zones = zoneinfo.available_timezones()
    if timezone not in zones:
        nearest = difflib.get_close_matches(timezone, zones, n=1, cutoff=0.4) or ["Europe/Paris"]
        raise InputError(f"Unknown time zone {timezone!r}. Use an IANA name, such as {nearest[0]}.")
    try:
        # cronsim also takes seconds, L and #, which Unix cron does not.
        if len(cron.split()) != 5 or re.search(r"#|(?<![a-z])l", cron.lower()):
            raise CronSimError("expected minute, hour, day, month and weekday")
        times = CronSim(cron, (after or datetime.now(UTC)).astimezone(zoneinfo.ZoneInfo(timezone)))
    except CronSimError as error:
        raise InputError(f"Bad --cron {cron!r}: {error}. '0 2 * * *' is 02:00 each day.") from None
    return [time.isoformat() for time in itertools.islice(times, count)]
