"""The commands that inspect and maintain a root: its history, its champion and its files."""

import re
import shlex
import sys
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer
from rich.filesize import decimal

from shardline import storage
from shardline.base.errors import InputError, repair_advice
from shardline.cli import output, session
from shardline.cli.options import DEFAULT_ROOT, Config, DryRun, Json, Root, Set
from shardline.records.answers import (
    ChampionChange,
    Lineage,
    Pinning,
    Pruning,
    RootStatus,
    Verification,
)
from shardline.records.base import SettingValues
from shardline.records.runs import RunSummary
from shardline.settings import differences, parsing

ModelId = Annotated[str, typer.Argument(metavar="ID", help="A model, as `status` lists them.")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the history.")]

_MAX_CLOCK_SKEW = timedelta(minutes=5)
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "": "hours", "d": "days"}


def status(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Show where this one came from instead.")
    ] = None,
    root: Root = DEFAULT_ROOT,
    max_age: Annotated[
        str | None,
        typer.Option(
            metavar="AGE",
            help="Exit with 1 if the last run failed or waits for a person, or none has finished "
            "within this: 90m, 26h, 7d.",
        ),
    ] = None,
    last: Annotated[int, typer.Option(min=1, help="How many rows the table shows.")] = 15,
    csv: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the model's images to a CSV file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the champion, and each run's data, model, score and verdict."""
    from shardline.steps import reporting

    root, limit = storage.absolute(root), _parse_duration(max_age) if max_age else None
    if (model and max_age) or (csv and not model):
        raise InputError("--csv goes with a MODEL, and --max-age without one.")
    if model:
        output.show(
            reporting.lineage(root, model, csv and storage.absolute(csv)), as_json, _print_lineage
        )
        return
    result = reporting.status(root, None if as_json else last)
    finished = result.last_finished
    late = f"No run has finished within {max_age}; the last was {finished or 'never'}."
    if limit is not None:
        age = datetime.now(UTC) - datetime.fromisoformat(finished) if finished else None
        if is_ahead := age is not None and age < -_MAX_CLOCK_SKEW:
            late = (
                f"The last run finished at {finished}, in the future: one of the clocks is wrong."
            )
        result = result.replace(stale=age is None or is_ahead or age > limit)
    output.show(result, as_json, lambda _: _print_status(result, last))
    if limit is not None and (result.stale or result.trouble):
        for reason in filter(None, (result.stale and late, result.trouble)):
            print(output.escape_controls(reason), file=sys.stderr)
        raise typer.Exit(1)


def _print_lineage(result: Lineage) -> None:
    output.line(
        "Model", f"{result.model}, {result.name}{'; the champion' if result.is_champion else ''}"
    )
    output.line("Trained", f"{_format_time(result.created)} UTC, in run {result.run}")
    for title, other in (("Parent", result.parent), ("Teacher", result.teacher)):
        if other:
            output.line(title, other)
    counts = ", ".join(f"{count:,} {split}" for split, count in result.images.items())
    output.line(
        "Dataset", f"{result.dataset}, of {result.source or 'a source no longer known'}: {counts}"
    )
    output.line("Settings", differences.format_settings(result.settings) or "the defaults")
    if verdict := result.verdict:
        output.line("Score", f"{result.headline:.1%}")
        output.line(
            "Verdict", f"{'Passes' if verdict.promote else 'Does not pass'}. {verdict.reason}"
        )
    for entry in result.changes:
        who = f"run {entry.run}" if entry.run else entry.who or "hand"
        title = "Promoted" if entry.model == result.model else "Replaced"
        output.line(title, f"{_format_time(entry.time)} UTC, by {who}. {entry.reason}")
    if result.table:
        output.line("Wrote", output.short_path(result.table))


def _format_time(time: str) -> str:
    return time[:16].replace("T", " ")


def _parse_duration(text: str) -> timedelta:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?)\s*([smhd]?)", text.strip().lower())
    if match is None:
        raise InputError(f"--max-age expects a time such as 90m, 26h or 7d; got {text!r}.")
    return timedelta(**{_UNITS[match[2]]: float(match[1])})


def _print_status(result: RootStatus, last: int) -> None:
    output.line("Champion", result.champion or "none yet")
    if result.pinned:
        output.line("Pinned", ", ".join(result.pinned))
    if sample := result.production:
        interval = "95% interval {:.1%} to {:.1%}".format(*sample.interval)
        output.line(
            "Served",
            f"{sample.right:,} of {sample.count:,} sampled answers were right ({interval})",
        )
    runs = result.runs[-last:]
    trained = [run for run in runs if run.training]
    differing = differences.differing_settings([run.settings for run in trained])
    settings = {
        run.id: {key: value for key, value in values.items() if key in run.settings}
        for run, values in zip(trained, differing, strict=True)
    }
    rows = [_row(run, settings.get(run.id, {})) for run in runs]
    for e in (entry for entry in result.champions if entry.run is None):
        # Insert by time instead of sorting, so that a wrong clock cannot reorder the runs.
        at = max((at + 1 for at, (time, *_) in enumerate(rows) if time <= e.time), default=0)
        rows.insert(at, [e.time, e.action, "", "", e.model or "", "", "", e.reason])
    shown = [[_format_time(time), *rest] for time, *rest in rows[-last:]]
    if shown:
        headers = ["Time (UTC)", "Status", "Dataset", "Images", "Model", "Network", "Score", "Why"]
        output.table(headers, shown)


def _row(run: RunSummary, settings: SettingValues) -> list[str]:
    dataset, used = run.dataset, run.training or run.evaluation
    reason = run.reason.partition("\n")[0]
    return [
        run.started,
        f"{run.command} {run.status}" if run.command != "run" else run.status,
        (dataset.id if dataset else used.dataset if used else "")[:8],
        f"{dataset.counts.written:,}" if dataset else "",
        (used.model or "") if used else "",
        run.model_name or "",
        f"{run.evaluation.headline:.1%}" if run.evaluation else "",
        f"[{differences.format_settings(settings)}] {reason}" if settings else reason,
    ]


def promote(
    model: ModelId,
    root: Root = DEFAULT_ROOT,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Make a model the champion, whatever the gate said."""
    with session.quiet():
        from shardline.steps import promoting

        result = promoting.promote_by_hand(storage.absolute(root), model, reason)
    output.show(result, as_json, _print_champion_change)


def rollback(root: Root = DEFAULT_ROOT, reason: Reason = "", as_json: Json = False) -> None:
    """Go back to the previous champion, also on Vertex AI if this root registers there."""
    with session.quiet():
        from shardline.steps import promoting

        result = promoting.rollback(storage.absolute(root), reason)
    output.show(result, as_json, _print_champion_change)


def _print_champion_change(result: ChampionChange) -> None:
    output.line("Champion", f"{result.champion} (was {result.previous or 'none'})")
    if result.registered:
        output.line("Default", result.registered)


def pin(
    model: ModelId, root: Root = DEFAULT_ROOT, reason: Reason = "", as_json: Json = False
) -> None:
    """Keep a model and its dataset from being pruned."""
    from shardline.registry import pins

    def for_people(result: Pinning) -> None:
        if not result.dataset:
            output.line("Pinned", result.model)
            gone = "Its dataset has been pruned already, so its score cannot be reproduced."
            output.line("Note", gone, "yellow")
            return
        output.line("Pinned", f"{result.model}, with dataset {result.dataset}")
        words = "--model", result.model, "--dataset", result.dataset, "--root", root
        output.line("Its score", shlex.join(["shardline", "evaluate", *words]))

    output.show(pins.pin(storage.absolute(root), model, reason), as_json, for_people)


def unpin(model: ModelId, root: Root = DEFAULT_ROOT, as_json: Json = False) -> None:
    """Let a pinned model be pruned again."""
    from shardline.registry import pins

    result = pins.unpin(storage.absolute(root), model)
    output.show(result, as_json, lambda _: output.line("Unpinned", result.model))


def verify(
    root: Root = DEFAULT_ROOT,
    repair: Annotated[
        bool,
        typer.Option(
            "--repair", help="Set damaged files aside, and restore what can be. Deletes nothing."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Check every record, shard and model, and that what they name is there."""
    root = storage.absolute(root)
    with session.quiet():
        from shardline.steps import maintaining

        result = maintaining.repair(root) if repair else maintaining.verify(root)
    output.show(result, as_json, lambda _: _print_verification(result, root))
    raise typer.Exit(0 if result.ok else 1)


def _print_verification(result: Verification, root: str) -> None:
    for repaired in result.repaired or ():
        output.line("Repaired", f"{repaired.path} {repaired.problem}. {repaired.action}", "yellow")
    if result.set_aside:
        output.line("Kept in", output.short_path(result.set_aside))
    output.line("Checked", f"{result.shards:,} shards with {result.records:,} records")
    for file in result.damaged:
        users = f" (in {', '.join(file.used_by)})" if file.used_by else ""
        output.line("Damaged", f"{file.path} {file.problem}{users}", "bold red")
    if result.ok:
        output.line("Whole", "Nothing is damaged.", "bold green")
    else:
        output.line("Next", repair_advice(output.short_path(root)))


def prune(
    root: Root = DEFAULT_ROOT,
    dry_run: DryRun = False,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Free the datasets, models and working files that are no longer needed."""
    settings = parsing.from_command_line(config, assignments)
    from shardline.steps import maintaining

    output.show(
        maintaining.prune(storage.absolute(root), settings.retention, dry_run),
        as_json,
        _print_pruning,
    )


def _print_pruning(result: Pruning) -> None:
    from shardline.registry import pins

    output.line("To free" if result.dry_run else "Freed", decimal(result.bytes))
    for area, names in result.removed.items():
        if names:
            output.line(
                "", f"{area}: {', '.join(names) if area in ('models', 'datasets') else len(names)}"
            )
    if result.erased:
        title = "To erase" if result.dry_run else "Erased"
        output.line(title, f"{result.erased:,} images that were deleted or left out")
    for id in result.pinned:
        output.line("Note", pins.lost_images(id), "yellow")
    if not (result.bytes or result.erased):
        output.line("", "All is needed, or younger than retention.days.")
    if result.running:
        output.line("Note", f"Kept what these unfinished runs may use: {', '.join(result.running)}")
