"""The command that erases images from a root."""

import contextlib
import os
import sys
from typing import Annotated

import typer

from shardline import storage
from shardline.base.errors import InputError
from shardline.cli import output, session
from shardline.cli.options import DEFAULT_ROOT, DryRun, Json, Root
from shardline.records.erasures import Erasure

_AFTER_INTERRUPT = "The same command finishes the erasing."


def forget(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH...]", help="Files or folders, which need not exist any more; or ids."
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=VALUE", help="The images with this value in a column."),
    ] = None,
    root: Root = DEFAULT_ROOT,
    dry_run: DryRun = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    as_json: Json = False,
) -> None:
    """Erase images from the root now, and keep them out of later runs."""
    root = storage.absolute(root)
    with session.quiet(after_interrupt=_AFTER_INTERRUPT):
        from shardline.erasing import eraser
        from shardline.steps import forgetting

        resumed = None if dry_run else eraser.resume(root)
        planned, earlier = None, resumed and resumed.requested
        # The same command may now find nothing, because it has just finished its own work.
        with contextlib.suppress(*([InputError] if earlier else [])):
            planned = forgetting.plan(root, paths or [], where or [])
    if earlier and not (resumed and planned and set(planned.hashes) - set(resumed.hashes)):
        output.show(earlier, as_json, _print_all)
        return

    assert planned
    assert planned.requested
    shown = planned.requested.replace(dry_run=dry_run)
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        _print_plan(shown)
    if not dry_run:
        if not yes and os.isatty(0) and os.isatty(2) and not typer.confirm("Erase?", err=True):
            raise InputError("Nothing was erased.")
        with session.quiet(after_interrupt=_AFTER_INTERRUPT):
            eraser.erase(root, planned)
    output.show(shown, as_json, _print_outcome)


def _print_all(result: Erasure) -> None:
    _print_plan(result)
    _print_outcome(result)


def _print_plan(result: Erasure) -> None:
    from shardline.registry import pins

    parts = {"found as copies": result.near_duplicates, "captured or reviewed": result.captures}
    among = ", ".join(f"{count:,} {kind}" for kind, count in parts.items() if count)
    output.line("Images", f"{result.forgotten:,}{among and f' ({among})'}")
    output.line("Datasets", ", ".join(result.datasets) or "none has them")
    output.line("Models", ", ".join(result.models) or "none was trained on them")
    for id in result.pinned:
        output.line("Note", pins.lost_images(id), "yellow")
    outside = [
        *(f"MLflow, run {id}" for id in result.mlflow_runs),
        *(f"Vertex AI, {name}" for name in result.registered),
        *map(output.short_path, result.exports),
    ]
    for place in outside:
        output.line("Outside", f"{place}: delete it yourself", "yellow")
    sys.stdout.flush()


def _print_outcome(result: Erasure) -> None:
    if result.dry_run:
        output.line("Dry run", "Nothing was erased.")
        return
    output.line("Erased", "The source is unchanged. Later runs skip these images.", "bold green")
    if result.champion:
        output.line(
            "Next",
            f"The champion, {result.champion}, still serves what it learnt from them. "
            "`shardline run` trains a model without them.",
        )
