"""Works out which files of a root are still needed, and so must not be pruned."""

import collections
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial

from shardline import storage
from shardline.datasets import dataset as datasets
from shardline.records import layout, logs
from shardline.records.base import seconds_of
from shardline.registry import accepted, champion, history, models, outcomes, pins
from shardline.registry.journal import EVALUATE, SCAN, SHARD, TRAIN, StoredRun
from shardline.settings import Retention

RUNNING_FOR = timedelta(days=7)
"""How long a run with no outcome counts as running. It is Vertex AI's time limit for a step."""


@dataclass
class Needed:
    """What pruning must keep: units by area, and whole areas that an unfinished run may be
    using."""

    units: dict[str, set[str | None]] = field(default_factory=lambda: collections.defaultdict(set))
    areas: set[str] = field(default_factory=set)
    running: list[str] = field(default_factory=list)

    def includes(self, area: str, unit: str) -> bool:
        """Returns whether a unit, named as by `layout.unit_of`, must be kept."""
        return area in self.areas or unit in self.units[area]


def young_units(
    root: str, units: Mapping[str, Mapping[str, list[storage.FileInfo]]], cutoff: float
) -> dict[str, set[str]]:
    """Returns by area the units that were written after the time `cutoff`.

    Erasing rewrites the files of old models and datasets, which does not make them young again.
    """
    created = {("models", model.id): model.card.created for model in models.stored(root)}
    created |= {("datasets", one.id): one.manifest.created for one in datasets.stored(root)}
    old = {unit for unit, time in created.items() if seconds_of(time) < cutoff}
    return {
        area: {
            unit
            for unit, files in units[area].items()
            if (area, unit) not in old and max(file.modified for file in files) >= cutoff
        }
        for area in units
    }


def files_to_keep(root: str, settings: Retention, young: Mapping[str, set[str]]) -> Needed:
    """Returns what must be kept: the `young` units, and all that they, the logs and recent runs
    refer to."""
    found = Needed()
    units = found.units
    for area, names in young.items():
        units[area].update(names)
    promotions = list(itertools.islice(champion.in_force(root), 1 + settings.predecessors))
    units["models"].update(entry.model for entry in promotions)
    units["models"].add(champion.current(root).model)
    units["models"].update(champion.rollbacks_in_force(root))  # The gate checks for their causes.
    units["models"].update(pins.pinned(root))
    if newest_model := logs.models(root).last():
        units["models"].add(newest_model.model)
    if newest_dataset := logs.datasets(root).last():
        units["datasets"].add(newest_dataset.dataset)
    if data := accepted.find(root):
        units["datasets"].add(data.dataset.id)
    if last := logs.baselines(root).last():
        units["datasets"].add(last.dataset)
        units["models"].add(last.model)
        units["scans"].add(last.listing)
    runs = history.recent_runs(root, settings.days)
    for needed in storage.overlapped(root, partial(_needed_by, settings.days), runs):
        for area, used in needed.units.items():
            units[area] |= used
        found.areas |= needed.areas
        found.running += needed.running

    for id in list(units["models"]):
        if model := id and models.find(root, id):
            units["models"].add(model.card.teacher)
    # The gate needs only these models' predictions, so their datasets can be pruned.
    predict_only = {entry.before_feedback for entry in promotions} - units["models"]
    units["models"] |= predict_only
    for id in units["models"]:
        if model := id and models.find(root, id):
            units["backbones"] |= set(map(layout.unit_of, model.card.backbone_crc32c))
            units["tensorboard"].add(model.card.key)
            units["features"] |= {model.card.features, *model.card.trained_on_features}
            units["datasets"].add(None if id in predict_only else model.card.dataset)
    for id in list(units["datasets"]):
        if dataset := id and datasets.find(root, id):
            units["datasets"].add(dataset.manifest.unlabelled)
    for id in filter(None, list(units["datasets"])):
        units["datasets"].update(datasets.replacements(root, id))
    for id in units["datasets"]:
        if dataset := id and datasets.find(root, id):
            units["shards"] |= {layout.unit_of(shard.path) for shard in dataset.shards()}
            units["unpacked"] |= set(map(layout.unit_of, dataset.manifest.unpacked))
    return found


def _needed_by(days: float, run: StoredRun) -> Needed:
    """Returns what a run refers to, if it is still running or is under `days` old."""
    found, age = Needed(), datetime.now(UTC) - datetime.fromisoformat(run.request.time)
    is_running = age < RUNNING_FOR and outcomes.summary(run).status == "unfinished"
    if not is_running and age >= timedelta(days=days):
        return found
    scan = run.result(SCAN)
    shard = run.result(SHARD)
    training = run.result(TRAIN)
    evaluation = run.result(EVALUATE)
    found.units["scans"].add(scan.listing if scan else None)
    found.units["datasets"].add(shard.id if shard else None)
    if used := training or evaluation:
        found.units["models"].add(used.model)
        found.units["datasets"].add(used.dataset)
    if not is_running or evaluation:
        return found

    # Until a step has ended, nothing says which units it is using.
    found.running.append(run.id)
    found.areas.add("work")
    command = run.request.command
    if command != "run" or not shard:  # A step that runs alone may use any dataset.
        found.areas |= {"datasets", "shards", "unpacked"}
    if command in ("run", "shard") and not shard:
        found.areas.add("scans")
    if command in ("run", "train") and not training:
        found.areas |= {"checkpoints", "tensorboard", "features", "models", "backbones"}
    if command in ("evaluate", "audit", "drift"):
        found.areas |= {"features", "models", "backbones"}
    return found
