"""The commands that help to improve the labels: ui, review and similar."""

import contextlib
from typing import Annotated

import typer

from shardline import storage
from shardline.base.errors import InputError, first_few
from shardline.cli import output, session
from shardline.cli.options import DEFAULT_ROOT, Classes, Config, Json, OtherModel, Root, Set
from shardline.records import outputs, roots
from shardline.records.answers import ReviewTable, SimilarImage, Withdrawal
from shardline.settings import parsing

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")]


def ui(
    root: Root = DEFAULT_ROOT, port: Port = 8081, config: Config = None, assignments: Set = None
) -> None:
    """Open the project in a browser: its scores, runs and images, and what waits for review."""
    root, settings = storage.absolute(root), parsing.from_command_line(config, assignments)
    with session.quiet():
        from shardline.steps import reviewing
        from shardline.ui import server

        review_session = reviewing.open_session(root, [], None, [], settings, needs_model=False)
    with contextlib.suppress(KeyboardInterrupt):
        server.serve(review_session, port, "overview")


def review(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH...]", help="Unlabelled images. They can start a project."),
    ] = None,
    root: Root = DEFAULT_ROOT,
    model: OtherModel = None,
    classes: Classes = None,
    port: Port = 8081,
    export: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write the decisions, and what waits, as CSV."),
    ] = None,
    apply: Annotated[
        str | None, typer.Option(metavar="FILE", help="Take a table's labels as decisions.")
    ] = None,
    withdraw: Annotated[
        str | None,
        typer.Option(metavar="WHO", help="Take back all labels by this sender or reviewer."),
    ] = None,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Label captured, doubtful and new images in a browser. The next run learns from that."""
    root, settings = storage.absolute(root), parsing.from_command_line(config, assignments)
    if not paths:
        roots.require(root)
    if apply and (export or paths or classes):
        raise InputError("--apply goes with none of --export, --classes and PATH.")
    if export:
        outputs.require_free(storage.absolute(export), "review")
    if withdraw is not None:
        if apply or export or paths:
            raise InputError("--withdraw goes with none of --apply, --export and PATH.")
        from shardline.steps import reviewing

        output.show(reviewing.withdraw(root, withdraw), as_json, _print_withdrawal)
        return
    with session.quiet():
        from shardline.inference import class_texts
        from shardline.steps import reviewing
        from shardline.ui import server

        if apply:
            result = reviewing.apply(root, storage.absolute(apply), settings.data.encoding)
        else:
            names = [] if classes is None else class_texts.parse_classes(classes)
            review_session = reviewing.open_session(root, paths or [], model, names, settings)
            if export:
                result = reviewing.export(review_session, storage.absolute(export))
    if apply or export:
        output.show(result, as_json, _print_applied if apply else _print_exported)
        return
    with contextlib.suppress(KeyboardInterrupt):
        server.serve(review_session, port, "review")


def _print_withdrawal(result: Withdrawal) -> None:
    output.line("Withdrawn", f"The decisions of {result.who!r} on {result.withdrawn:,} images.")
    output.line("Next", "The next `shardline run` trains without them.")


def _print_exported(result: ReviewTable) -> None:
    counts = f"{result.decisions:,} decisions, and {result.waiting:,} images that wait"
    output.line("Wrote", f"{output.short_path(result.path)}: {counts}")
    for note in result.notes:
        output.line("Note", note, "yellow")
    output.line(
        "Next", "Fill in `label`, or write (leave out); then `shardline review --apply FILE`."
    )


def _print_applied(result: ReviewTable) -> None:
    output.line(
        "Saved", f"{result.decisions:,} new decisions; {result.waiting:,} rows have no label"
    )
    if result.new_classes:
        output.line("New", f"These classes are new: {first_few(result.new_classes)}", "yellow")
    for note in result.notes:
        output.line("Note", note, "yellow")


def similar(
    path: Annotated[str, typer.Option("--in", metavar="PATH", help="The folder to look in.")],
    examples: Annotated[
        list[str] | None, typer.Argument(metavar="[IMAGE...]", help="What to look for.")
    ] = None,
    text: Annotated[
        str | None, typer.Option(metavar="WORDS", help="What to look for, in words instead.")
    ] = None,
    top: Annotated[int, typer.Option("--top-k", min=1, help="How many to list.")] = 20,
    root: Root = DEFAULT_ROOT,
    model: OtherModel = None,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """List the images that are most like some examples, or that some words describe."""
    root, settings = storage.absolute(root), parsing.from_command_line(config, assignments)
    if bool(examples) == (text is not None):
        raise InputError("Say what to look for: either example images, or --text WORDS.")
    if model and not examples:
        raise InputError("--text uses a pretrained backbone, and so takes no --model.")
    with session.quiet():
        from shardline.steps import reviewing

        if examples:
            results = reviewing.similar(root, examples, path, model, top, settings)
        else:
            results = reviewing.described_by(root, text or "", path, top, settings)
    output.show(results, as_json, _print_similar)


def _print_similar(results: list[SimilarImage]) -> None:
    output.table(["Score", "Image"], ([f"{one.score:.1f}", one.source] for one in results))
