"""The predict command."""

from typing import Annotated

import typer

from shardline import spreadsheet, storage
from shardline.errors import InputError
from shardline.pipelines.cli import output, session
from shardline.pipelines.cli.options import DEFAULT_ROOT, Json, Root
from shardline.storage.documents import Document


def predict(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Image files or folders, local or gs://.")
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
        from shardline.steps import predict as step

        results = step.predict(storage.absolute(root), paths, model, top)
    if all("error" in result for result in results):
        raise InputError("\n".join(f"{r['source']}: {r['error']}" for r in results[:5]))
    if csv:
        storage.write(storage.absolute(csv), _as_csv(results))
    output.show(results, as_json, (lambda _: _wrote(results, csv)) if csv else _for_people)


def _as_csv(results: list[Document]) -> bytes:
    further = range(2, max(len(result.get("top", ())) for result in results) + 1)
    header = ["source", "label", "probability", "error"]
    header += [f"{key}_{rank}" for rank in further for key in ("label", "probability")]
    rows = (
        [
            *map(r.get, header[:4]),
            *(value for other in r.get("top", [])[1:] for value in other.values()),
        ]
        for r in results
    )
    return spreadsheet.encode(header, rows)


def _wrote(results: list[Document], csv: str) -> None:
    unreadable = sum("error" in result for result in results)
    output.line(
        "Wrote", f"{csv}: {len(results) - unreadable:,} labelled, {unreadable:,} unreadable"
    )


def _for_people(results: list[Document]) -> None:
    def answer(result: Document) -> str:
        if "error" in result:
            return "(unreadable)"
        return ", ".join(
            f"{a['label']} {a['probability']:.1%}" for a in result.get("top", [result])
        )

    rows = ([answer(r), ": ".join(filter(None, (r["source"], r.get("error"))))] for r in results)
    output.table(["Label", "Image"], rows)
