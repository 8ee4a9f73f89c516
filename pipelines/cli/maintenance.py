"""The commands that look after a root: verify and prune."""

import typer
from rich.filesize import decimal

from shardline import config_input, storage
from shardline.pipelines.cli import output, session
from shardline.pipelines.cli.options import DEFAULT_ROOT, Config, DryRun, Json, Root, Set
from shardline.storage.documents import Document


def verify(root: Root = DEFAULT_ROOT, as_json: Json = False) -> None:
    """Check the checksum and count of every shard, and every model's files."""
    with session.quiet():
        from shardline.steps import verify as step

        result = step.verify(storage.absolute(root))
    output.show(result, as_json, _verified)
    raise typer.Exit(0 if result["ok"] else 1)


def _verified(result: Document) -> None:
    output.line("Checked", f"{result['shards']:,} shards with {result['records']:,} records")
    for file in result["damaged"]:
        output.line(
            "Damaged",
            f"{file['path']} {file['problem']} (in {', '.join(file['used_by'])})",
            "bold red",
        )
    if result["ok"]:
        output.line("Whole", "Nothing is damaged.", "bold green")
    else:
        output.line(
            "Next", "`shardline shard SOURCE` repairs shards. Restore a model from a backup."
        )


def prune(
    root: Root = DEFAULT_ROOT,
    dry_run: DryRun = False,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Free the datasets, models and working files that are no longer needed."""
    settings = config_input.from_command_line(config, assignments)
    from shardline.steps import prune as step

    output.show(step.prune(storage.absolute(root), settings.retention, dry_run), as_json, _pruned)


def _pruned(result: Document) -> None:
    output.line("To free" if result["dry_run"] else "Freed", decimal(result["bytes"]))
    for area, names in result["removed"].items():
        if names:
            output.line(
                "", f"{area}: {', '.join(names) if area in ('models', 'datasets') else len(names)}"
            )
    if not result["bytes"]:
        output.line("", "All is needed, or younger than retention.days.")
    if result["running"]:
        output.line(
            "Note", f"Kept what these unfinished runs may use: {', '.join(result['running'])}"
        )
