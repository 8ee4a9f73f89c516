"""The commands for the whole pipeline: demo, run and compile."""

import dataclasses
import importlib
import io
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import numpy as np
import typer

from shardline import storage
from shardline.base import progress
from shardline.base.errors import InputError
from shardline.cli import output, run_summary, session, summaries
from shardline.cli.options import (
    DEFAULT_ROOT,
    Config,
    DryRun,
    Force,
    Json,
    Root,
    Set,
    SourceArgument,
    Verbose,
)
from shardline.pipelines.request import Request
from shardline.records import outputs
from shardline.records.runs import RunSummary
from shardline.registry import journal
from shardline.settings import parsing
from shardline.steps import announcing

Place = Literal["local", "docker", "vertex", "kubeflow"]

DIGITS_SETTINGS = {
    "model.name": "convnet",
    "data.image_size": 8,
    "data.test": 0.2,
    "train.augment": "none",
    "train.epochs": 15,
}


def demo(
    root: Root = "./shardline-demo",
    force: Force = False,
    config: Config = None,
    assignments: Set = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Run the whole pipeline on handwritten digits that come with the install."""
    settings = parsing.from_command_line(config, assignments, DIGITS_SETTINGS)
    source = storage.join(storage.absolute(root), "digits")
    write_digits(source)
    request = Request(source, storage.absolute(root), settings, journal.new_id(), force)
    sample = output.short_path(storage.join(source, "7", "0007.png"))
    summary = partial(run_summary.show, root=root, verbose=verbose, image=sample)
    output.show(_run_locally(request), as_json, summary)


def run(
    source: SourceArgument,
    root: Root = DEFAULT_ROOT,
    on: Annotated[Place, typer.Option(help="Where the steps run.")] = "local",
    force: Force = False,
    wait: Annotated[bool, typer.Option(help="On Vertex AI or a cluster, follow the run.")] = True,
    dry_run: DryRun = False,
    config: Config = None,
    assignments: Set = None,
    verbose: Verbose = False,
    as_json: Json = False,
    run_id: Annotated[str, typer.Option(hidden=True, help="Lets `ui` follow the run.")] = "",
) -> None:
    """Scan, shard, train, evaluate and promote; or stop early if nothing has changed."""
    try:
        settings = parsing.from_command_line(config, assignments)
    except InputError:  # A scheduled run has nobody at its terminal.
        if dry_run:
            raise
        told = parsing.webhook_among(config, assignments)
        with announcing.announce_on_exit(storage.absolute(root), "", told):
            raise
    is_remote = on in ("vertex", "kubeflow")
    if not is_remote and not wait:
        raise InputError("--no-wait goes with --on vertex or --on kubeflow.")
    prefix = f"{getattr(settings, on).name}-" if is_remote else ""
    run_id = run_id or prefix + journal.new_id()
    request = Request(storage.absolute(source), storage.absolute(root), settings, run_id, force)
    summary = partial(run_summary.show, root=root, verbose=verbose)
    if is_remote:
        _run_remotely(request, on, wait, dry_run, as_json, summary)
    elif dry_run:
        with session.quiet():
            from shardline.steps import scanning

            overview = scanning.preview(request.source, request.root, settings)
        output.show(overview, as_json, summaries.dry_run)
    else:
        output.show(_run_locally(request, on), as_json, summary)


def _run_locally(request: Request, on: str = "local") -> RunSummary:
    module = "containers" if on == "docker" else "local"
    runner = importlib.import_module(f"shardline.pipelines.{module}")
    announcing.require_usable(request.settings)
    with (
        announcing.announce_on_exit(request.root, request.run_id, request.settings),
        session.for_run(request.root, request.run_id, request.source, request.force) as scratch,
    ):
        ended: RunSummary = runner.run(request, scratch)
    return ended.replace(log=storage.join(request.root, "runs", request.run_id, "log.txt"))


def _run_remotely(
    request: Request,
    on: Place,
    wait: bool,
    dry_run: bool,
    as_json: bool,
    summary: Callable[[RunSummary], None],
) -> None:
    with session.quiet():
        module = "vertex.jobs" if on == "vertex" else "kubeflow.runs"
        service = importlib.import_module(f"shardline.pipelines.{module}")
        sent, ended = service.submit(request, dry_run), None
        if sent.job and wait:
            progress.say(f"Submitted: {sent.console}\nCtrl-C stops following; the job goes on.")
            ended, sent = service.follow(request, sent.job), sent.replace(status="succeeded")
    if ended:
        output.show(ended.replace(job=sent.job, console=sent.console), as_json, summary)
    else:
        output.show(sent, as_json, summaries.submission)


def compile(
    source: Annotated[str, typer.Argument(metavar="[SOURCE]", help="The default source.")] = "",
    file: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Where to write the spec.")
    ] = None,
    components: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write each component's YAML here.")
    ] = None,
    on: Annotated[Place, typer.Option(help="Where the spec is to run.")] = "local",
    root: Root = DEFAULT_ROOT,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Write the KFP pipeline spec, with the settings as its defaults."""
    if not file and not components:
        raise InputError("Say where to write: -o pipeline.yaml, --components DIR, or both.")
    settings = parsing.from_command_line(config, assignments)
    from shardline.pipelines import dag

    spec = file and storage.absolute(file)
    parts = dag.component_files(storage.absolute(components)) if components else {}
    paths = list(filter(None, [spec, *parts.values()]))
    for path in paths:
        outputs.require_free(path, "compile")
    request = Request(source and storage.absolute(source), storage.absolute(root), settings)
    for problem in request.secret_problems():
        raise InputError(problem)
    if spec and on in ("vertex", "kubeflow"):
        build = importlib.import_module(f"shardline.pipelines.{on}.spec").build
        # Without --root, the root is left for whoever starts a run to give.
        dag.write(
            build(dataclasses.replace(request, root="") if root == DEFAULT_ROOT else request), spec
        )
    elif spec:
        dag.write(dag.build(dag.Platform(settings), request.source, request.root), spec)
    for name, path in parts.items():
        dag.write(dag.Platform(settings).component(name), path)

    def for_people(_: object) -> None:
        for path in paths:
            output.line("Wrote", output.short_path(path))

    output.show({"spec": spec, "components": list(parts.values())}, as_json, for_people)


def write_digits(folder: str) -> None:
    """Writes the demo's images into one folder per class, skipping those already there.

    They are the 1,797 UCI handwritten digits (Alpaydin and Kaynak) that come with scikit-learn.
    """
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    present = {file.name for file in storage.walk(folder)}
    for number, (ink, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        if (name := f"{label}/{number:04}.png") not in present:
            encoded = io.BytesIO()
            Image.fromarray(np.uint8(255 - ink * 255 / 16)).save(encoded, "PNG")
            storage.write(storage.join(folder, name), encoded.getvalue())
