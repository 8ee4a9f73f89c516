"""The commands for one step: shard, train and evaluate."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

from shardline import config_input, storage
from shardline.config import Settings
from shardline.pipelines.cli import output, session, summaries
from shardline.pipelines.cli.options import (
    DEFAULT_ROOT,
    Config,
    DatasetId,
    Force,
    Json,
    Root,
    Set,
    Source,
)
from shardline.registry import runs
from shardline.training import hardware


@contextlib.contextmanager
def _alone(
    command: str, root: str, settings: Settings, source: str = "", force: bool = False
) -> Iterator[runs.Run]:
    root, id = storage.absolute(root), runs.new_id()
    writes = command != "train" or hardware.cluster().is_chief
    with session.quiet(storage.join(root, "runs", id, "log.txt") if writes else None):
        yield runs.start(root, command, settings, id=id, source=source, force=force, writes=writes)


def shard(
    source: Source,
    root: Root = DEFAULT_ROOT,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Scan a source and write it as TFRecord shards, decoding only what is new."""
    with _alone("shard", root, config_input.from_command_line(config, assignments), source) as run:
        from shardline.steps import prune
        from shardline.steps import shard as step

        result = step.shard(run)
        prune.if_automatic(run)
    output.show(runs.with_full_paths(run.root, result), as_json, summaries.shard)


def train(
    root: Root = DEFAULT_ROOT,
    dataset: DatasetId = None,
    force: Force = False,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Train and export a model on the newest dataset, resuming if that was cut short."""
    settings = config_input.from_command_line(config, assignments)
    with _alone("train", root, settings, force=force) as run:
        from shardline.steps import train as step

        result = step.train(run, dataset)
    output.show(runs.with_full_paths(run.root, result), as_json, summaries.training)


def evaluate(
    root: Root = DEFAULT_ROOT,
    model: Annotated[
        str | None, typer.Option(metavar="ID", help="A model other than the newest.")
    ] = None,
    dataset: DatasetId = None,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Score the newest model and judge it against the champion, without promoting it."""
    with _alone("evaluate", root, config_input.from_command_line(config, assignments)) as run:
        from shardline.steps import evaluate as step

        result = step.evaluate(run, model, dataset)
    output.show(runs.with_full_paths(run.root, result), as_json, summaries.evaluate)
