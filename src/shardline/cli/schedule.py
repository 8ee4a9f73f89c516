"""The schedule commands."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import typer

from shardline import storage
from shardline.cli import guidance, output, session
from shardline.cli.options import DEFAULT_ROOT, Config, DryRun, Json, Root, Set, SourceArgument
from shardline.pipelines.request import Request
from shardline.pipelines.scheduling import SchedulePlan, Scheduler, ScheduleSummary
from shardline.settings import Settings, parsing

app = typer.Typer(
    no_args_is_help=True, help="Retrain on a schedule, named by vertex.name or kubeflow.name."
)


On = Annotated[Literal["vertex", "kubeflow"], typer.Option(help="Where the schedule is kept.")]


@contextlib.contextmanager
def _open_scheduler(settings: Settings, on: str) -> Iterator[Scheduler]:
    with session.quiet():
        if on == "kubeflow":
            from shardline.pipelines.kubeflow import runs
            from shardline.pipelines.kubeflow import schedules as on_cluster

            with runs.explaining_errors(settings.kubeflow):
                yield on_cluster.Schedules(settings.kubeflow)
        else:
            from shardline.cloud import vertex
            from shardline.pipelines.vertex import jobs

            with vertex.explaining_errors():
                yield jobs.Schedules(settings.vertex)


def _describe_schedule(request: Request, on: str, *timing: str) -> tuple[Any, dict[str, Any]]:
    """Returns the platform's description of the requested schedule, and the same as JSON."""
    with session.quiet():
        if on == "kubeflow":
            from shardline.pipelines.kubeflow import schedules as on_cluster

            return (recurring := on_cluster.describe(request, *timing)), recurring.as_json()
        from shardline.pipelines.vertex import jobs

        return (schedule := jobs.describe_schedule(request, *timing)), jobs.as_json(schedule)


@app.command(epilog=guidance.epilog("schedule apply"))
def apply(
    source: SourceArgument,
    cron: Annotated[str, typer.Option(metavar="EXPRESSION", help="Such as '0 2 * * *'.")],
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="Such as Europe/Paris.")] = "UTC",
    root: Root = DEFAULT_ROOT,
    on: On = "vertex",
    dry_run: DryRun = False,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Create the schedule, or bring it up to date."""
    from shardline.pipelines.scheduling import next_times

    settings = parsing.from_command_line(config, assignments)
    times = next_times(cron, timezone)
    request = Request(storage.absolute(source), storage.absolute(root), settings)
    wanted, sent = _describe_schedule(request, on, cron, timezone)
    if dry_run:
        plan = SchedulePlan(name=getattr(settings, on).name, next_runs=times, request=sent)
        output.show(plan, as_json, lambda _: _show_timing(plan.name, plan.state, plan.next_runs))
        return
    with _open_scheduler(settings, on) as api:
        if on == "vertex":
            from shardline.pipelines.vertex import jobs

            jobs.store_gated_weights(request)
        result = api.apply(wanted)
    output.show(result, as_json, _show)


@app.command("list", epilog=guidance.epilog("schedule list"))
def every(
    on: On = "vertex", config: Config = None, assignments: Set = None, as_json: Json = False
) -> None:
    """List Shardline's schedules in the region or the namespace."""
    with _open_scheduler(parsing.from_command_line(config, assignments), on) as api:
        found = api.every()
    rows = [
        [s.name, s.state, s.cron, s.timezone, "".join(s.next_runs[:1]), s.source] for s in found
    ]
    headers = ["Name", "State", "Cron", "Zone", "Next run", "Source"]
    output.show({"schedules": found}, as_json, lambda _: output.table(headers, rows))


@app.command(epilog=guidance.epilog("schedule pause"))
def pause(
    on: On = "vertex", config: Config = None, assignments: Set = None, as_json: Json = False
) -> None:
    """Start no more runs until `resume`."""
    with _open_scheduler(parsing.from_command_line(config, assignments), on) as api:
        result = api.set_state("paused")
    output.show(result, as_json, _show)


@app.command(epilog=guidance.epilog("schedule resume"))
def resume(
    on: On = "vertex", config: Config = None, assignments: Set = None, as_json: Json = False
) -> None:
    """Start runs again, without making up for missed ones."""
    with _open_scheduler(parsing.from_command_line(config, assignments), on) as api:
        result = api.set_state("active")
    output.show(result, as_json, _show)


@app.command(epilog=guidance.epilog("schedule delete"))
def delete(
    on: On = "vertex", config: Config = None, assignments: Set = None, as_json: Json = False
) -> None:
    """Delete the schedule. Its runs, datasets and models stay."""
    with _open_scheduler(parsing.from_command_line(config, assignments), on) as api:
        result = api.delete()
    output.show(result, as_json, _show)


def _show(result: ScheduleSummary) -> None:
    _show_timing(
        result.name, ", ".join(filter(None, (result.action, result.state))), result.next_runs
    )
    output.line("Console", result.console)


def _show_timing(name: str, state: str, next_runs: list[str]) -> None:
    output.line("Schedule", f"{name}: {state}")
    for number, time in enumerate(next_runs):
        output.line("" if number else "Next runs", time)
