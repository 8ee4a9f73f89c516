"""The predict command."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from shardline import outputs, storage
from shardline.cli import output, session
from shardline.cli.options import DEFAULT_ROOT, Config, Images, Json, OtherModel, Root, Set
from shardline.errors import InputError
from shardline.records.answers import Guess, Prediction
from shardline.settings import Settings, parsing

_RESUMES = "Finished work is kept, and the same command goes on from there."


def predict(
    paths: Images,
    root: Root = DEFAULT_ROOT,
    model: OtherModel = None,
    top: Annotated[int, typer.Option("--top-k", min=1, help="How many labels per image.")] = 1,
    csv: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write to a CSV file; this can be resumed.")
    ] = None,
    parquet: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write to a Parquet file instead.")
    ] = None,
    pick: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="List the N images most worth labelling instead."),
    ] = None,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Label images with the champion, or pick those most worth labelling."""
    root, settings = storage.absolute(root), parsing.from_command_line(config, assignments)
    if parquet and (csv or pick):
        raise InputError("--parquet goes with neither --csv nor --pick.")
    if (config or assignments) and (pick or not (csv or parquet)):
        raise InputError("Settings say where a job with --csv or --parquet runs; this is none.")
    if pick:
        _pick(root, paths, model, pick, csv, as_json)
    elif file := csv or parquet:
        _to_table(root, paths, model, top, (file, bool(parquet)), settings, as_json)
    else:
        with session.quiet(after_interrupt="With --csv or --parquet, finished work is kept."):
            from shardline.steps import predicting

            results = predicting.predict(root, paths, model, top)
        output.show(results, as_json, _for_people)


def _to_table(
    root: str,
    paths: list[str],
    model: str | None,
    top: int,
    file: tuple[str, bool],
    settings: Settings,
    as_json: bool,
) -> None:
    with session.quiet(after_interrupt=_RESUMES):
        from shardline.serving.prediction_tables import Table
        from shardline.steps import predicting

        table = Table(storage.absolute(file[0]), file[1])
        with predicting.to_table(root, paths, model, top, table, settings) as (result, answers):
            shown = list(answers) if as_json else []
    counts = f"{result.labelled:,} labelled, {result.unreadable:,} unreadable"
    text = f"{file[0]}: {counts}; {result.needs_review:,} need review"
    output.show(shown, as_json, lambda _: output.line("Wrote", text))


def _pick(
    root: str, paths: list[str], model: str | None, count: int, csv: str | None, as_json: bool
) -> None:
    if csv:
        outputs.require_free(storage.absolute(csv), "predict --pick")
    with session.quiet():
        from shardline.steps import picking

        picked = picking.pick(root, paths, model, count)
    if csv:
        outputs.write(storage.absolute(csv), picking.label_file(picked), "predict --pick")
        text = (
            f"{csv}: {len(picked):,} images. Fill in the labels, and add the rows to your source."
        )
        output.show(picked, as_json, lambda _: output.line("Wrote", text))
    else:
        output.show(picked, as_json, _print_label_file)


def _print_label_file(picked: list[Prediction]) -> None:
    from shardline.steps import picking

    text = picking.label_file(picked).decode()
    is_shown = sys.stdout.isatty()
    sys.stdout.write(output.escape_controls(text.replace("\r\n", "\n")) if is_shown else text)


def _for_people(results: list[Prediction]) -> None:
    def answer(result: Prediction) -> str:
        if result.error:
            return "(unreadable)"
        guesses: Sequence[Guess | Prediction] = result.top or [result]
        texts = {guess.label: f"{guess.label} {guess.probability:.1%}" for guess in guesses}
        applying = texts if result.labels is None else result.labels
        shown = (text if name in applying else f"(not {text})" for name, text in texts.items())
        return ", ".join(shown) + (f" [review: {result.reason}]" if result.reason else "")

    rows = ([answer(r), ": ".join(filter(None, (r.source, r.error)))] for r in results)
    output.table(["Label", "Image"], rows)
