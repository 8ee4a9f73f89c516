"""The commands that use a model, besides predict: explain, export, serve and drift."""

import contextlib
import os
import re
from typing import Annotated

import typer

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError
from shardline.cli import output, session
from shardline.cli.options import DEFAULT_ROOT, Images, Json, OtherModel, Root
from shardline.records import roots
from shardline.records.answers import Explained
from shardline.records.evaluations import DRIFT_FALSE_ALARMS, DriftResult
from shardline.records.models import ExportResult, Format
from shardline.registry import champion, journal, models
from shardline.settings import Settings


def explain(
    paths: Images,
    folder: Annotated[
        str, typer.Option("--output", "-o", metavar="DIR", help="Where the pictures go.")
    ],
    root: Root = DEFAULT_ROOT,
    model: OtherModel = None,
    as_json: Json = False,
) -> None:
    """Draw on each image where the champion found the evidence for its label."""
    with session.quiet():
        from shardline.steps import explaining

        results = explaining.explain(storage.absolute(root), paths, storage.absolute(folder), model)
    output.show(results, as_json, _print_explanations)


def _print_explanations(results: list[Explained]) -> None:
    def row(result: Explained) -> list[str]:
        if not (result.picture and result.peak):
            return ["(unreadable)", "", f"{result.source}: {result.error}"]
        return [str(result.label), "{}, {}".format(*result.peak), output.short_path(result.picture)]

    output.table(["Label", "Peak", "Picture"], map(row, results))


def export(
    path: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="PATH", help="The file or folder to write."),
    ] = None,
    format: Annotated[
        Format | None, typer.Option(help="By default onnx if PATH ends so, and otherwise litert.")
    ] = None,
    bits: Annotated[
        int | None,
        typer.Option(
            metavar="8|16|32",
            help="Bits per LiteRT weight; by default the fewest that keep the labels.",
        ),
    ] = None,
    integer: Annotated[
        bool, typer.Option("--integer", help="A small model that computes in 8-bit integers.")
    ] = False,
    root: Root = DEFAULT_ROOT,
    model: OtherModel = None,
    as_json: Json = False,
) -> None:
    """Write the champion for LiteRT, ONNX or TensorFlow, and check it on the test images."""
    if path is None:
        if format not in (None, "saved_model") or bits or integer:
            raise InputError("Say where to write it, with -o PATH.")
        _unpack(storage.absolute(root), model, as_json)
        return
    format = format or ("onnx" if path.lower().endswith(".onnx") else "litert")
    with session.quiet():
        from shardline.steps import exporting

        result = exporting.export(
            storage.absolute(root), storage.absolute(path), format, model, bits, integer
        )
    output.show(result, as_json, _print_export)


def _unpack(root: str, model_id: str | None, as_json: bool) -> None:
    with session.quiet():
        from shardline.steps import exporting

        exporting.unpack(model := champion.named_or_champion(root, model_id), with_keras_file=True)
    paths = {"saved_model": model.path(models.SAVED_MODEL), "keras": model.path(models.KERAS_FILE)}
    written = " and ".join(map(output.short_path, paths.values()))
    output.show(paths, as_json, lambda _: output.line("Wrote", written))


def _print_export(result: ExportResult) -> None:
    size = f"{result.bytes / 1e6:,.1f} MB, with {result.bits}-bit weights"
    size += " and activations" if result.is_integer else ""
    output.line("Wrote", f"{output.short_path(result.path)}: model {result.model}, {size}")
    output.line(
        "Agrees", f"with the stored model on {result.agreement:.1%} of {result.count:,} test images"
    )


def serve(
    exported: Annotated[
        str | None,
        typer.Argument(metavar="[EXPORT]", help="What `export` wrote, in place of a root."),
    ] = None,
    root: Annotated[
        str | None, typer.Option(metavar="PATH", help=f"{DEFAULT_ROOT} by default.")
    ] = None,
    model: OtherModel = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(
            "--port",
            "--http_port",
            min=0,
            max=65535,
            envvar="AIP_HTTP_PORT",
            help="0 takes a free one.",
        ),
    ] = 8080,
    name: Annotated[
        str, typer.Option("--name", "--model_name", help="What the routes call the model.")
    ] = "classifier",
    max_body_mb: Annotated[
        float | None,
        typer.Option(min=0.001, help="A larger request gets 413. 32, or 512 on Vertex AI."),
    ] = None,
    max_requests: Annotated[
        int | None,
        typer.Option(
            min=1, help="With more under way, a request gets 429. 16 per core by default."
        ),
    ] = None,
    capture: Annotated[
        bool, typer.Option("--capture", help="Keep unsure images and a sample, for `review`.")
    ] = False,
    capture_mb: Annotated[
        float, typer.Option(min=0.01, help="Above this size, the oldest captures are deleted.")
    ] = 1000,
    token: Annotated[
        str | None,
        typer.Option(
            metavar="SECRET",
            envvar="SHARDLINE_TOKEN",
            help="A bearer token that every route then needs.",
        ),
    ] = None,
) -> None:
    """Serve the champion over HTTP, and follow it through promotions and rollbacks."""
    if exported and (root or model):
        raise InputError("Give an export, or --root and --model, not both.")
    if not re.fullmatch(r"[\w.-]+", name):
        raise InputError(f"--name holds letters, digits, '.', '_' and '-'; got {name!r}.")
    if token is not None and not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise InputError(
            "The token must be ASCII with no spaces. `openssl rand -hex 32` makes one."
        )
    path = exported or root or os.environ.get("AIP_STORAGE_URI") or DEFAULT_ROOT
    from shardline.serving import server

    # Vertex AI's batch prediction sends 64 images at a time.
    max_body_mb = max_body_mb or (512 if "AIP_PREDICT_ROUTE" in os.environ else 32)
    limits = server.Limits(round(max_body_mb * 1e6), max_requests or 16 * machine.cores())
    with contextlib.suppress(KeyboardInterrupt):
        server.serve(
            storage.absolute(path),
            model,
            name,
            host,
            port,
            limits,
            round(capture_mb * 1e6) if capture else 0,
            token or "",
        )


def drift(
    paths: Images,
    root: Root = DEFAULT_ROOT,
    model: OtherModel = None,
    false_alarms: Annotated[
        float, typer.Option(min=0.002, max=0.5, help="The highest acceptable false alarm rate.")
    ] = DRIFT_FALSE_ALARMS,
    fail: Annotated[bool, typer.Option("--fail", help="Exit with 1 if they have drifted.")] = False,
    as_json: Json = False,
) -> None:
    """Say whether some images are like those that the champion learnt from."""
    root, id = storage.absolute(root), journal.new_id()
    roots.require(root)
    with session.for_run(root, id, "", force=False):
        from shardline.steps import drifting

        run = journal.start(root, "drift", Settings(), id=id)
        result = drifting.drift(run, paths, model, false_alarms).with_full_paths(root)
    output.show(result, as_json, _print_drift)
    if fail and result.drifted:
        raise typer.Exit(1)


def _print_drift(result: DriftResult) -> None:
    is_sampled = result.found > result.count + result.unreadable
    sampled = f", drawn from {result.found:,}" if is_sampled else ""
    output.line("Images", f"{result.count:,} compared{sampled}; {result.unreadable:,} unreadable")
    for test in result.tests:
        alarm = "alarm" if test.alarm else "no alarm"
        output.line(test.name.capitalize(), f"{test.finding} (p = {test.p_value:.2g}, {alarm})")
    output.line("Report", output.short_path(result.report))
    title, style = ("Drifted", "bold yellow") if result.drifted else ("Alike", "bold green")
    output.line(title, result.reason, style)
