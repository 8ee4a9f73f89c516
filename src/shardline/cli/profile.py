"""The profile command."""

from typing import Annotated

import typer

from shardline import storage
from shardline.cli import output, session
from shardline.cli.options import DEFAULT_ROOT, Config, DatasetId, Json, Root, Set
from shardline.records.answers import Profile
from shardline.settings import parsing

_BAR = 30
_FURTHER = {
    "read": "Keep the root close to this machine, or give it the memory or disk for a cache.",
    "decode": "More cores, memory for a cache of pixels, or a smaller data.image_size would help.",
    "augment": "More cores or train.augment=crop would help.",
}


def profile(
    root: Root = DEFAULT_ROOT,
    dataset: DatasetId = None,
    seconds: Annotated[
        float, typer.Option(min=0.01, help="How long each measurement takes.")
    ] = 2.0,
    trace: Annotated[
        str | None, typer.Option(metavar="DIR", help="Also write a TensorFlow profiler trace here.")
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
    output.show(result, as_json, _for_people)


def _chart(title: str, rates: dict[str, float], full: float) -> None:
    def bar(rate: float) -> str:
        return "█" * _BAR + "»" if rate > full else "█" * max(1, round(_BAR * rate / full))

    print()
    output.table(
        [title, "Images/s", ""],
        ([name, f"{rate:8,.0f}", bar(rate)] for name, rate in rates.items()),
    )


def _for_people(result: Profile) -> None:
    rates = result.images_per_second
    _chart("Measured", rates, max(rates["feed alone"], rates["step alone"], rates["together"]))
    trials = {
        f"{t.cache}, {t.parallelism}, {t.steps_per_execution}": t.images_per_second
        for t in result.trials
    }
    _chart("Cache, parallelism, steps", trials, max(trials.values()))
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
            f"Your settings; none was clearly faster. {_FURTHER.get(stage or '', '')}".strip(),
        )
    if result.trace:
        output.line("Trace", output.short_path(result.trace))
