"""The commands that check a set-up before it costs time or money: doctor, selftest, and others."""

import importlib
from typing import Annotated, Literal

import typer

from shardline import storage
from shardline.base import progress
from shardline.base.errors import InputError
from shardline.cli import output, session
from shardline.cli.options import DEFAULT_ROOT, Config, DatasetId, Json, Root, Set
from shardline.pipelines.request import Request
from shardline.recipes import hardware
from shardline.records.answers import Diagnosis, Preflight, Profile, SelfTest
from shardline.settings import parsing

_STYLES = {
    "ok": ("OK", "green"),
    "failed": ("Failed", "bold red"),
    "unchecked": ("Unchecked", "yellow"),
}

_BAR_WIDTH = 30
_STAGE_HINTS = {
    "read": "Keep the root close to this machine, or give it the memory or disk for a cache.",
    "decode": "More cores, memory for a cache of pixels, or a smaller data.image_size would help.",
    "augment": "More cores or train.augment=crop would help.",
}


def doctor(
    source: Annotated[
        str, typer.Argument(metavar="[SOURCE]", help="The source that a run will use.")
    ] = "",
    root: Annotated[str, typer.Option(metavar="PATH", help="The root that a run will use.")] = "",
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
        from shardline.pipelines.doctor import unchecked

        checks = list(importlib.import_module(f"shardline.pipelines.{on}.doctor").checks(request))
        has_failed = any(one.status == "failed" for one in checks)
        if try_tpu and not has_failed:
            from shardline.pipelines.vertex import tpu_trial

            checks.append(tpu_trial.run(request))
        elif try_tpu or (not has_failed and hardware.requested(settings.train).kind == "tpu"):
            detail = "Whether the training image works on Vertex AI's TPUs."
            checks.append(unchecked("TPU trial", detail, "Once nothing fails, add --try-tpu."))
    result = Diagnosis(ok=all(one.status != "failed" for one in checks), checks=checks)
    output.show(result, as_json, _print_diagnosis)
    if not result.ok:
        raise typer.Exit(1)


def _print_diagnosis(result: Diagnosis) -> None:
    for one in result.checks:
        (title, style), (first, *rest) = _STYLES[one.status], one.detail.splitlines()
        output.line(title, f"{one.name}: {first}", style)
        for text in rest:
            output.line("", text)
        for text in one.fix.splitlines():
            output.line("  Fix" if one.status == "failed" else "  See", text)


def selftest(config: Config = None, assignments: Set = None, as_json: Json = False) -> None:
    """Train a small model on this machine's TPU or GPU, and compare it with the CPU."""
    settings = parsing.from_command_line(config, assignments)
    with session.quiet():
        from shardline.steps import self_test

        result = self_test.self_test(settings.train)
    output.show(result, as_json, _print_self_test)
    raise typer.Exit(0 if result.ok else 1)


def _print_self_test(result: SelfTest) -> None:
    def fall(losses: list[float]) -> str:
        return f"from {losses[0]:.3f} to {losses[-1]:.3f}"

    hosts = f" on {result.hosts} hosts" if result.hosts > 1 else ""
    devices = f"{result.replicas} × {result.accelerator.upper()}{hosts}"
    output.line("Devices", f"{devices}, with {result.engine} in {result.precision}")
    output.line("Versions", ", ".join(map(" ".join, result.versions.items())))
    output.line("Loss", f"{fall(result.losses)}; on one CPU, {fall(result.cpu_losses)}")
    waiting = f"{result.input_bound:.0%} of the time goes to waiting for input"
    output.line("Speed", f"{result.images_per_second:,.0f} small images/s; {waiting}")
    differs = f"The losses of {len(result.losses)} steps differ by up to"
    title, style = ("Passed", "bold green") if result.ok else ("Failed", "bold red")
    output.line(title, f"{differs} {result.largest_difference:.4f}.", style)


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
        from shardline.steps import preflight as step
        from shardline.training import tpu_compiler

        if install and not tpu_compiler.is_installed():
            progress.say(f"Installing the TPU compiler in {tpu_compiler.environment()}.")
            tpu_compiler.install()
        result = step.preflight(storage.absolute(root), settings, classes)
    output.show(result, as_json, _print_preflight)
    raise typer.Exit(0 if result.fits else 2)


def _print_preflight(result: Preflight) -> None:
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


def profile(
    root: Root = DEFAULT_ROOT,
    dataset: DatasetId = None,
    seconds: Annotated[
        float, typer.Option(min=0.01, help="How long each measurement takes.")
    ] = 2.0,
    trace: Annotated[
        str | None, typer.Option(metavar="DIR", help="Also write a profiler trace here.")
    ] = None,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Find out whether training waits for data, and which setting would help."""
    settings = parsing.from_command_line(config, assignments)
    with session.quiet():
        from shardline.steps import profiling

        result = profiling.profile(
            storage.absolute(root), settings, dataset, seconds, trace and storage.absolute(trace)
        )
    output.show(result, as_json, _print_profile)


def _print_chart(title: str, rates: dict[str, float], full: float) -> None:
    def bar(rate: float) -> str:
        return (
            "█" * _BAR_WIDTH + "»" if rate > full else "█" * max(1, round(_BAR_WIDTH * rate / full))
        )

    print()
    output.table(
        [title, "Images/s", ""],
        ([name, f"{rate:8,.0f}", bar(rate)] for name, rate in rates.items()),
    )


def _print_profile(result: Profile) -> None:
    rates = result.images_per_second
    _print_chart(
        "Measured", rates, max(rates["feed alone"], rates["step alone"], rates["together"])
    )
    trials = {
        f"{t.cache}, {t.parallelism}, {t.steps_per_execution}": t.images_per_second
        for t in result.trials
    }
    _print_chart("Cache, parallelism, steps", trials, max(trials.values()))
    print()
    share, stage = result.input_bound, result.bottleneck
    if stage:
        blame = f"{stage} is {result.stages[stage]:.0%} of that"
        output.line(
            "Verdict",
            f"Input-bound: {share:.0%} of the time goes to input, and {blame}.",
            "bold yellow",
        )
    else:
        output.line(
            "Verdict", f"Compute-bound: only {share:.0%} of the time goes to input.", "bold green"
        )
    if flags := " ".join(f"--set {key}={value}" for key, value in result.recommended.items()):
        output.line("Keep", f"{flags}  ({result.speedup:.1f}× as fast)")
    else:
        output.line(
            "Keep",
            f"Your settings; none was clearly faster. {_STAGE_HINTS.get(stage or '', '')}".strip(),
        )
    if result.trace:
        output.line("Trace", output.short_path(result.trace))
