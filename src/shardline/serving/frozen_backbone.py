"""Gives a pretrained backbone as a LiteRT graph, where no stored model has it yet.

Converting takes TensorFlow and many seconds. So the graph of published weights is kept in this
machine's cache, where trials, other roots and commands without a root find it.
"""

import contextlib
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from shardline import storage
from shardline.base import cpu_process, machine, progress
from shardline.base.errors import DamagedError
from shardline.inference.extractor import Extractor
from shardline.recipes import hub, weights
from shardline.records import keys, store
from shardline.records.base import Stored
from shardline.records.features import FeatureLayout
from shardline.records.models import ResizeMode
from shardline.settings import Model

_MOST_CACHED = 6


class _Header(Stored):
    layout: FeatureLayout
    crc32c: int


class Converted(NamedTuple):
    """A backbone under LiteRT, and in Keras too if it had to be built for that."""

    extractor: Extractor
    network: Any = None


def convert(
    root: str, model: Model, resize_mode: ResizeMode, all_patches: bool = False
) -> Converted | None:
    """Returns a model's pretrained backbones as one graph; None if LiteRT cannot run them.

    Their weights are fetched into `root`, unless that is empty. `all_patches` is as for
    `networks.build`.
    """
    parts = model.parts()
    paths = [
        weights.fetch_without_keras(root, p) if root else weights.outside_root(p) for p in parts
    ]
    cached = _cache_file(root, model, resize_mode.side, all_patches)
    with contextlib.suppress(DamagedError, OSError):
        if cached:
            header = store.read(str(cached.parent), f"{cached.stem}.json", _Header)
            store.require_checksums(str(cached.parent), {cached.name: header.crc32c})
            cached.touch()
            return Converted(Extractor(cached.read_bytes(), resize_mode, header.layout))

    progress.begin("convert")
    built = cpu_process.with_tensorflow(_convert, root, model, paths, resize_mode.side, all_patches)
    if not built:
        return None
    content, layout, network = built
    if cached:
        with contextlib.suppress(OSError):  # The cache may be full or read-only.
            _keep(cached, content, layout)
    return Converted(Extractor(content, resize_mode, layout), network)


def _convert(
    root: str, model: Model, paths: list[str | None], side: int, all_patches: bool
) -> tuple[bytes, FeatureLayout, Any] | None:
    """Returns the LiteRT graph, its layout, and the Keras backbone unless that is as published."""
    with machine.importing_keras():
        from shardline.exports import converting
        from shardline.nn import networks

    paths = networks.fetch_weights(root, model) if None in paths else paths
    network = networks.pretrained(model, paths, side, all_patches)
    try:
        content = converting.backbone_to_litert(network.backbone, network.layout)
    except converting.Unconvertible:
        return None
    return content, network.layout, None if weights.are_published(root, model) else network.backbone


def _cache_file(root: str, model: Model, side: int, all_patches: bool) -> Path | None:
    """Returns where the cache keeps this graph; None for the user's own weights or code."""
    if not weights.are_published(root, model):
        return None
    code = [
        storage.crc32c(str(file))
        for package in ("nn", "inference", "exports")
        for file in sorted(Path(str(resources.files("shardline")), package).glob("*.py"))
    ]
    commits = [backbone.revision for backbone in weights.described(root, model)]
    key = keys.digest(weights.identity(model), commits, side, all_patches, code, machine.versions())
    return hub.cache_folder("converted", f"{key}.tflite")


def _keep(file: Path, content: bytes, layout: FeatureLayout) -> None:
    """Adds a graph to the cache, and deletes those that have not been used for longest."""
    storage.write(str(file), content)
    header = _Header(layout=layout, crc32c=storage.crc32c(str(file)))
    store.write(str(file.parent), f"{file.stem}.json", header)
    graphs = sorted(file.parent.glob("*.tflite"), key=lambda graph: graph.stat().st_mtime)
    for old in graphs[:-_MOST_CACHED]:
        old.unlink()
        old.with_suffix(".json").unlink(missing_ok=True)
