"""The compare command."""

from typing import Annotated

import typer

from shardline import outputs, storage
from shardline.cli import output, session
from shardline.cli.options import DEFAULT_ROOT, Config, Json, Root, Set
from shardline.errors import InputError
from shardline.records.comparisons import Entry, Leaderboard
from shardline.registry import journal
from shardline.roots import marker
from shardline.settings import differences, parsing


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
    marker.require(root)
    if file := file and storage.absolute(file):
        outputs.require_free(file, "compare")
    from shardline.steps import comparing

    if choices:
        grid, id = comparing.trials(choices, settings), journal.new_id()
        with session.for_run(root, id, "", force=False):
            board = comparing.tried(root, grid, settings, id, file)
    else:
        with session.quiet():
            board = comparing.stored(root, ids or [])
    output.show(board, as_json, _for_people)
    if choices and not as_json:
        output.line("Next", comparing.command_for(board, root))


def _for_people(board: Leaderboard) -> None:
    scored_on = "Validation" if board.scored_on == "validation" else "Out of fold"
    headers = ["Model", "Network", scored_on, "Images", "Size", "Latency", "Settings"]
    output.table(headers, map(_row, board.models))
    for trial in board.failed:
        output.line("Failed", f"{differences.shown(trial.settings)}: {trial.error}", "yellow")
    for note in board.notes:
        output.line("Note", note, "yellow")
    if board.settings_file:
        output.line("Winner", output.short_path(board.settings_file))


def _row(entry: Entry) -> list[str]:
    return [
        f"{entry.model} (champion)" if entry.champion else entry.model,
        f"{entry.name}, fine-tuned" if entry.mode == "fine_tune" else entry.name,
        "" if entry.validation_score is None else f"{entry.validation_score:.1%}",
        f"{entry.validation_images:,}",
        f"{entry.size_bytes / 1e6:,.1f} MB",
        f"{entry.latency_ms:,.1f} ms",
        differences.shown(entry.settings),
    ]
