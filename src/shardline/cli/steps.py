"""The commands for one step: shard, train, evaluate and audit."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

from shardline import outputs, storage
from shardline.cli import output, session, summaries
from shardline.cli.options import (
    DEFAULT_ROOT,
    Config,
    DatasetId,
    Force,
    Json,
    Root,
    Set,
    Source,
)
from shardline.errors import InputError
from shardline.records.runs import Command
from shardline.registry import journal
from shardline.settings import Settings, parsing
from shardline.training import hardware


@contextlib.contextmanager
def _alone(
    command: Command, root: str, settings: Settings, source: str = "", force: bool = False
) -> Iterator[journal.Run]:
    root, id = storage.absolute(root), journal.new_id()
    source = source and storage.absolute(source)
    writes = command != "train" or hardware.cluster().is_chief
    with session.for_run(root, id, source, force, logs=writes):
        yield journal.start(
            root, command, settings, id=id, source=source, force=force, writes=writes
        )


def shard(
    source: Source,
    root: Root = DEFAULT_ROOT,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Scan a source and write it as TFRecord shards, decoding only what is new."""
    with _alone("shard", root, parsing.from_command_line(config, assignments), source) as run:
        from shardline.steps import pruning, sharding

        result = sharding.shard(run)
        result = result.replace(notes=result.notes + pruning.prune_if_automatic(run))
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
    with _alone("train", root, settings, force=force) as run:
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
    with _alone("evaluate", root, parsing.from_command_line(config, assignments), source) as run:
        from shardline.steps import evaluating, evaluating_source

        if source:
            result = evaluating_source.evaluate(run, model)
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
    with _alone("audit", root, Settings()) as run:
        from shardline.steps import auditing

        result = auditing.audit(run, model, dataset).with_full_paths(run.root)
    if table:
        outputs.write(table, storage.read(result.table), "audit")
        result = result.replace(table=table)
    output.show(result, as_json, summaries.audit)
