"""The schedule commands."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from shardline import storage
from shardline.cli import output, session
from shardline.cli.options import DEFAULT_ROOT, Config, DryRun, Json, Root, Set, Source
from shardline.pipelines.request import Request
from shardline.settings import Settings, parsing

if TYPE_CHECKING:
    from shardline.pipelines.vertex.schedules import Schedules, ScheduleSummary

app = typer.Typer(
    no_args_is_help=True, help="Retrain on Vertex AI on a schedule, named by vertex.name."
)


@contextlib.contextmanager
def _schedules(settings: Settings) -> Iterator["Schedules"]:
    with session.quiet():
        from shardline.cloud import vertex
        from shardline.pipelines.vertex.schedules import Schedules

        with vertex.explaining_errors():
            yield Schedules(settings.vertex)


@app.command()
def apply(
    source: Source,
    cron: Annotated[str, typer.Option(metavar="EXPRESSION", help="Such as '0 2 * * *'.")],
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="Such as Europe/Paris.")] = "UTC",
    root: Root = DEFAULT_ROOT,
    dry_run: DryRun = False,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Create the schedule, or bring it up to date."""
    from shardline.pipelines.vertex.cron import next_times

    settings = parsing.from_command_line(config, assignments)
    times = next_times(cron, timezone)
    with session.quiet():
        from shardline.pipelines.vertex import jobs, schedules

        request = Request(storage.absolute(source), storage.absolute(root), settings)
        wanted = schedules.describe(request, cron, timezone)
    if dry_run:
        plan = schedules.SchedulePlan(
            name=settings.vertex.name, next_runs=times, request=jobs.as_json(wanted)
        )
        output.show(plan, as_json, lambda _: _show_timing(plan.name, plan.state, plan.next_runs))
        return
    with _schedules(settings) as api:
        result = api.apply(wanted)
    output.show(result, as_json, _show)


@app.command("list")
def every(config: Config = None, assignments: Set = None, as_json: Json = False) -> None:
    """List Shardline's schedules in the project and region."""
    with _schedules(parsing.from_command_line(config, assignments)) as api:
        found = api.every()
    rows = [
        [s.name, s.state, s.cron, s.timezone, "".join(s.next_runs[:1]), s.source] for s in found
    ]
    headers = ["Name", "State", "Cron", "Zone", "Next run", "Source"]
    output.show({"schedules": found}, as_json, lambda _: output.table(headers, rows))


@app.command()
def pause(config: Config = None, assignments: Set = None, as_json: Json = False) -> None:
    """Start no more runs until `resume`."""
    with _schedules(parsing.from_command_line(config, assignments)) as api:
        result = api.set_state("PAUSED")
    output.show(result, as_json, _show)


@app.command()
def resume(config: Config = None, assignments: Set = None, as_json: Json = False) -> None:
    """Start runs again, without making up for missed ones."""
    with _schedules(parsing.from_command_line(config, assignments)) as api:
        result = api.set_state("ACTIVE")
    output.show(result, as_json, _show)


@app.command()
def delete(config: Config = None, assignments: Set = None, as_json: Json = False) -> None:
    """Delete the schedule. Its runs, datasets and models stay."""
    with _schedules(parsing.from_command_line(config, assignments)) as api:
        result = api.delete()
    output.show(result, as_json, _show)


def _show(result: "ScheduleSummary") -> None:
    _show_timing(
        result.name, ", ".join(filter(None, (result.action, result.state))), result.next_runs
    )
    output.line("Console", result.console)


def _show_timing(name: str, state: str, next_runs: list[str]) -> None:
    output.line("Schedule", f"{name}: {state}")
    for number, time in enumerate(next_runs):
        output.line("" if number else "Next runs", time)
