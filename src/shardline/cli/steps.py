"""The commands that run steps on their own: shard, train, evaluate, audit and compare."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

from shardline import storage
from shardline.base.errors import InputError
from shardline.cli import output, session, summaries
from shardline.cli.options import (
    DEFAULT_ROOT,
    Config,
    DatasetId,
    Force,
    Json,
    Root,
    Set,
    SourceArgument,
)
from shardline.records import logs, outputs, roots
from shardline.records.answers import Leaderboard, RankedModel
from shardline.records.runs import Command
from shardline.registry import journal
from shardline.settings import Settings, differences, parsing


@contextlib.contextmanager
def _standalone_run(
    command: Command, root: str, settings: Settings, source: str = "", force: bool = False
) -> Iterator[journal.Run]:
    root, id = storage.absolute(root), journal.new_id()
    source = source and storage.absolute(source)
    writes = True
    if command == "train":
        with session.quiet():
            from shardline.steps import training

            writes = training.is_chief(settings)
    with session.for_run(root, id, source, force, logs=writes):
        yield journal.start(
            root, command, settings, id=id, source=source, force=force, writes=writes
        )


def shard(
    source: SourceArgument,
    root: Root = DEFAULT_ROOT,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Scan a source and write it as TFRecord shards, decoding only what is new."""
    with _standalone_run(
        "shard", root, parsing.from_command_line(config, assignments), source
    ) as run:
        from shardline.steps import maintaining, sharding

        result = sharding.shard(run)
        result = result.replace(notes=result.notes + maintaining.prune_if_automatic(run))
    output.show(result.with_full_paths(run.root), as_json, summaries.shard)


def train(
    root: Root = DEFAULT_ROOT,
    dataset: DatasetId = None,
    force: Force = False,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Train a model on the newest dataset, resuming if that was cut short."""
    settings = parsing.from_command_line(config, assignments)
    with _standalone_run("train", root, settings, force=force) as run:
        from shardline.steps import training

        result = training.train(run, dataset)
    output.show(result.with_full_paths(run.root), as_json, summaries.training)


def evaluate(
    source: Annotated[
        str,
        typer.Argument(
            metavar="[SOURCE]", help="Labelled images to score the champion on, and nothing else."
        ),
    ] = "",
    root: Root = DEFAULT_ROOT,
    model: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A model other than the newest or the champion."),
    ] = None,
    dataset: DatasetId = None,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Judge the newest model without promoting it; or score the champion on a source."""
    if source and dataset:
        raise InputError("Give a source or --dataset, not both.")
    with _standalone_run(
        "evaluate", root, parsing.from_command_line(config, assignments), source
    ) as run:
        from shardline.steps import evaluating

        if source:
            result = evaluating.evaluate_source(run, model)
        else:
            result = evaluating.evaluate(run, model, dataset)
    output.show(result.with_full_paths(run.root), as_json, summaries.evaluate)


def audit(
    root: Root = DEFAULT_ROOT,
    csv: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write every image's scores to a CSV file.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Whose features to use; the newest's by default."),
    ] = None,
    dataset: DatasetId = None,
    as_json: Json = False,
) -> None:
    """Find likely wrong labels, outliers, and copies across splits. It changes no label."""
    if table := csv and storage.absolute(csv):
        outputs.require_free(table, "audit")
    with _standalone_run("audit", root, Settings()) as run:
        from shardline.steps import auditing

        result = auditing.audit(run, model, dataset).with_full_paths(run.root)
    if table:
        outputs.write(table, storage.read(result.table), "audit")
        logs.record_export(run.root, table)
        result = result.replace(table=table)
    output.show(result, as_json, summaries.audit)


def compare(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID...]", help="Models; all by default.")
    ] = None,
    choices: Annotated[
        list[str] | None,
        typer.Option(
            "--try", metavar="KEY=A,B", help="Train with each value. Repeat it for a grid."
        ),
    ] = None,
    file: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Where the winner's settings go."),
    ] = None,
    root: Root = DEFAULT_ROOT,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Rank stored models, or train and rank some settings. It promotes nothing."""
    if choices and ids:
        raise InputError("Give models' ids or --try, not both.")
    if not choices and (file or config or assignments):
        raise InputError("--output, --config and --set go with --try.")
    root, settings = storage.absolute(root), parsing.from_command_line(config, assignments)
    roots.require(root)
    if file := file and storage.absolute(file):
        outputs.require_free(file, "compare")
    from shardline.steps import comparing

    if choices:
        grid, id = comparing.trials(choices, settings), journal.new_id()
        with session.for_run(root, id, "", force=False):
            board = comparing.run_trials(root, grid, settings, id, file)
    else:
        with session.quiet():
            board = comparing.rank_stored(root, ids or [])
    output.show(board, as_json, _print_leaderboard)
    if choices and not as_json:
        output.line("Next", comparing.command_for(board, root))


def _print_leaderboard(board: Leaderboard) -> None:
    scored_on = "Validation" if board.scored_on == "validation" else "Out of fold"
    headers = ["Model", "Network", scored_on, "Images", "To review", "Size", "Latency", "Settings"]
    output.table(headers, map(_leaderboard_row, board.models))
    for trial in board.failed:
        output.line(
            "Failed", f"{differences.format_settings(trial.settings)}: {trial.error}", "yellow"
        )
    for note in board.notes:
        output.line("Note", note, "yellow")
    if board.settings_file:
        output.line("Winner", output.short_path(board.settings_file))


def _leaderboard_row(entry: RankedModel) -> list[str]:
    return [
        f"{entry.model} (champion)" if entry.champion else entry.model,
        entry.name + {"fine_tune": ", fine-tuned", "taught": ", distilled"}.get(entry.mode, ""),
        "" if entry.validation_score is None else f"{entry.validation_score:.1%}",
        f"{entry.validation_images:,}",
        "" if entry.review_share is None else f"{entry.review_share:.0%}",
        f"{entry.size_bytes / 1e6:,.1f} MB",
        f"{entry.latency_ms:,.1f} ms",
        differences.format_settings(entry.settings),
    ]
