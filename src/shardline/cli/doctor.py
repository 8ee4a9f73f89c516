"""The doctor command."""

import importlib
from typing import Annotated, Literal

import typer

from shardline import storage
from shardline.cli import output, session
from shardline.cli.options import Config, Json, Set
from shardline.doctor import check
from shardline.doctor.check import Diagnosis
from shardline.errors import InputError
from shardline.pipelines.request import Request
from shardline.settings import parsing
from shardline.training import hardware

_STYLES = {
    "ok": ("OK", "green"),
    "failed": ("Failed", "bold red"),
    "unchecked": ("Unchecked", "yellow"),
}


def doctor(
    source: Annotated[str, typer.Argument(metavar="[SOURCE]", help="As a run will get it.")] = "",
    root: Annotated[str, typer.Option(metavar="PATH", help="As a run will get it.")] = "",
    on: Annotated[
        Literal["vertex", "kubeflow"] | None,
        typer.Option(help="What to check; by default the cluster, if kubeflow.host is set."),
    ] = None,
    try_tpu: Annotated[
        bool,
        typer.Option(
            "--try-tpu", help="Also train for a few minutes on the smallest TPU. It costs money."
        ),
    ] = False,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Check a cloud or cluster set-up before money is spent on it."""
    settings = parsing.from_command_line(config, assignments)
    on = on or ("kubeflow" if settings.kubeflow.host else "vertex")
    if try_tpu and on != "vertex":
        raise InputError("--try-tpu goes with --on vertex.")
    request = Request(
        source and storage.absolute(source), root and storage.absolute(root), settings
    )
    with session.quiet():
        checks = list(importlib.import_module(f"shardline.doctor.on_{on}").checks(request))
        has_failed = any(one.status == "failed" for one in checks)
        if try_tpu and not has_failed:
            from shardline.doctor import tpu_trial

            checks.append(tpu_trial.run(request))
        elif try_tpu or (not has_failed and hardware.requested(settings.train).kind == "tpu"):
            detail = "Whether this TensorFlow and libtpu work on Vertex AI's TPUs."
            checks.append(
                check.unchecked("TPU trial", detail, "Once nothing fails, add --try-tpu.")
            )
    result = Diagnosis(ok=all(one.status != "failed" for one in checks), checks=checks)
    output.show(result, as_json, _for_people)
    if not result.ok:
        raise typer.Exit(1)


def _for_people(result: Diagnosis) -> None:
    for one in result.checks:
        (title, style), (first, *rest) = _STYLES[one.status], one.detail.splitlines()
        output.line(title, f"{one.name}: {first}", style)
        for text in rest:
            output.line("", text)
        for text in one.fix.splitlines():
            output.line("  Fix" if one.status == "failed" else "  See", text)
