"""The commands that look after a root: verify and prune."""

from typing import Annotated

import typer
from rich.filesize import decimal

from shardline import storage
from shardline.cli import output, session
from shardline.cli.options import DEFAULT_ROOT, Config, DryRun, Json, Root, Set
from shardline.errors import repair_advice
from shardline.records.answers import Pruning, Verification
from shardline.settings import parsing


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
        from shardline.steps import verifying

        result = verifying.repair(root) if repair else verifying.verify(root)
    output.show(result, as_json, lambda _: _verified(result, root))
    raise typer.Exit(0 if result.ok else 1)


def _verified(result: Verification, root: str) -> None:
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
    from shardline.steps import pruning

    output.show(
        pruning.prune(storage.absolute(root), settings.retention, dry_run), as_json, _pruned
    )


def _pruned(result: Pruning) -> None:
    output.line("To free" if result.dry_run else "Freed", decimal(result.bytes))
    for area, names in result.removed.items():
        if names:
            output.line(
                "", f"{area}: {', '.join(names) if area in ('models', 'datasets') else len(names)}"
            )
    if not result.bytes:
        output.line("", "All is needed, or younger than retention.days.")
    if result.running:
        output.line("Note", f"Kept what these unfinished runs may use: {', '.join(result.running)}")
