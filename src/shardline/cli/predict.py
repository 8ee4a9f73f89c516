"""The predict command."""

import json
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from shardline import spreadsheet, storage
from shardline.cli import output, session
from shardline.cli.options import DEFAULT_ROOT, Json, Root
from shardline.errors import InputError
from shardline.records.answers import Guess, Prediction


def predict(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Image files or folders, local or in a bucket."),
    ],
    root: Root = DEFAULT_ROOT,
    model: Annotated[
        str | None, typer.Option(metavar="ID", help="A model other than the champion.")
    ] = None,
    top: Annotated[int, typer.Option("--top-k", min=1, help="How many labels per image.")] = 1,
    csv: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the labels to a CSV file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Label images with the champion."""
    with session.quiet():
        from shardline.steps import predicting

        results = predicting.predict(storage.absolute(root), paths, model, top)
    if all(result.error for result in results):
        raise InputError("\n".join(f"{r.source}: {r.error}" for r in results[:5]))
    if csv:
        storage.write(storage.absolute(csv), _as_csv(results))
    output.show(results, as_json, (lambda _: _wrote(results, csv)) if csv else _for_people)


def _as_csv(results: list[Prediction]) -> bytes:
    if any(result.labels is not None for result in results):
        return _lists_as_csv(results)
    further = range(2, max(len(result.top or ()) for result in results) + 1)
    header = ["source", "label", "probability", "error"]
    header += [f"{key}_{rank}" for rank in further for key in ("label", "probability")]

    def row(result: Prediction) -> list[object]:
        others = [value for guess in (result.top or [])[1:] for _, value in guess]
        others += [None] * (2 * len(further) - len(others))
        return [result.source, result.label, result.probability, result.error, *others]

    return _with_review(header, row, results)


def _with_review(
    header: list[str], row: Callable[[Prediction], list[object]], results: list[Prediction]
) -> bytes:
    rows = ([*row(r), None if r.error else int(r.needs_review), r.reason] for r in results)
    return spreadsheet.encode([*header, "needs_review", "reason"], rows)


def _lists_as_csv(results: list[Prediction]) -> bytes:
    """With several labels per image. It can be read back as a label file."""

    def row(result: Prediction) -> list[object]:
        if result.labels is None:
            return [result.source, None, None, result.error]
        chances = {guess.label: round(guess.probability, 6) for guess in result.top or ()}
        cells = (json.dumps(cell, ensure_ascii=False) for cell in (result.labels, chances))
        return [result.source, *cells, None]

    return _with_review(["source", "labels", "probabilities", "error"], row, results)


def _wrote(results: list[Prediction], csv: str) -> None:
    unreadable = sum(bool(result.error) for result in results)
    marked = sum(result.needs_review for result in results)
    labelled = f"{len(results) - unreadable:,} labelled"
    output.line("Wrote", f"{csv}: {labelled}, {unreadable:,} unreadable; {marked:,} need review")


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
