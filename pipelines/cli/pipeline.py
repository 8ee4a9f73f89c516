"""The commands for the whole pipeline: demo, run and compile."""

import shlex
from typing import Annotated

import typer

from shardline import config_input, storage
from shardline.config import Settings
from shardline.errors import InputError
from shardline.pipelines.cli import output, session, summaries
from shardline.pipelines.cli.options import DEFAULT_ROOT, Config, Force, Json, Root, Set, Source
from shardline.storage.documents import Document


def demo(
    root: Root = "./shardline-demo",
    force: Force = False,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Run the whole pipeline on handwritten digits that come with the install."""
    from shardline.pipelines import digits

    settings = config_input.from_command_line(config, assignments, digits.SETTINGS)
    source = storage.join(storage.absolute(root), "digits")
    digits.write(source)
    output.show(_run_here(source, root, settings, force), as_json, summaries.run)
    if not as_json:
        sample = shlex.join([output.near(storage.join(source, "7", "0007.png")), "--root", root])
        output.line("Next", f"shardline predict {sample}")


def run(
    source: Source,
    root: Root = DEFAULT_ROOT,
    force: Force = False,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Scan, shard, train, evaluate and promote; or stop early if nothing has changed."""
    settings = config_input.from_command_line(config, assignments)
    output.show(_run_here(source, root, settings, force), as_json, summaries.run)


def _run_here(source: str, root: str, settings: Settings, force: bool) -> Document:
    from shardline.pipelines import local
    from shardline.registry import runs

    source, root, id = storage.absolute(source), storage.absolute(root), runs.new_id()
    log = storage.join(root, "runs", id, "log.txt")
    with session.quiet(log):
        return {**local.run(source, root, settings, id, force), "log": log}


def compile(
    source: Annotated[str, typer.Argument(metavar="[SOURCE]", help="The default source.")] = "",
    file: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Where to write the spec.")
    ] = None,
    components: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write each component's YAML here.")
    ] = None,
    root: Root = DEFAULT_ROOT,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Write the KFP pipeline spec, with the settings as its defaults."""
    if not file and not components:
        raise InputError("Say where to write: -o pipeline.yaml, --components DIR, or both.")
    settings = config_input.from_command_line(config, assignments)
    from shardline.pipelines import dag

    spec = file and storage.absolute(file)
    if spec:
        dag.write(
            dag.build(settings, source and storage.absolute(source), storage.absolute(root)), spec
        )
    written = dag.write_components(storage.absolute(components)) if components else []

    def for_people(_: Document) -> None:
        for path in filter(None, [spec, *written]):
            output.line("Wrote", output.near(path))

    output.show({"spec": spec, "components": written}, as_json, for_people)
