"""The preflight command."""

from typing import Annotated

import typer

from shardline import progress, storage
from shardline.cli import output, session
from shardline.cli.options import DEFAULT_ROOT, Config, Json, Root, Set
from shardline.records.answers import Preflight
from shardline.settings import parsing


def preflight(
    root: Root = DEFAULT_ROOT,
    classes: Annotated[
        int | None, typer.Option(min=2, help="By default the newest dataset's, or else 1000.")
    ] = None,
    install: Annotated[
        bool, typer.Option("--install", help="First install the TPU compiler, if it is missing.")
    ] = False,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Check, with no TPU, that the model and batch compile for one and fit on it."""
    settings = parsing.from_command_line(config, assignments)
    with session.quiet():
        from shardline.preflight import compiler
        from shardline.steps import preflight as step

        if install and not compiler.is_installed():
            progress.say(f"Installing the TPU compiler in {compiler.environment()}.")
            compiler.install()
        result = step.preflight(storage.absolute(root), settings, classes)
    output.show(result, as_json, _for_people)
    raise typer.Exit(0 if result.fits else 2)


def _for_people(result: Preflight) -> None:
    output.line(
        "Step",
        f"{result.model} ({result.mode.replace('_', '-')}), {result.image_size} px, "
        f"{result.classes:,} classes, batch {result.batch_size:,} on {result.accelerator}",
    )
    if not result.compiles:
        output.line("Refused", f"It does not compile: {result.compiler_error}", "bold red")
        return
    needed = f"{result.memory_bytes / 2**30:.2f}" if result.memory_bytes else "more than all"
    output.line("Memory", f"{needed} of {result.core_memory_bytes / 2**30:.0f} GiB per core")
    if result.fits:
        output.line("Work", f"{(result.flops_per_step or 0) / 1e9:,.1f} GFLOP per step")
        output.line(
            "Fits", result.advice or "It compiles, and the batch suits the chip.", "bold green"
        )
    elif batch := result.suggested_batch_size:
        output.line("Refused", f"It does not fit. train.batch_size={batch} does.", "bold red")
    else:
        output.line("Refused", "No batch fits. Lower data.image_size.", "bold red")
