"""What in a root is still needed."""

import posixpath
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from shardline.config import Retention
from shardline.data import dataset as datasets
from shardline.registry import baseline, champion, history, models, runs
from shardline.storage import documents

_RUNNING_FOR = timedelta(days=7)
"""A run with no ending counts as running for this long, which is Vertex AI's limit for a step."""

# Until a step has ended, nothing says which of these it is using.
_IN_USE_UNTIL = {
    "shard": ("shards", "unpacked", "work", "scans"),
    "train": ("checkpoints", "features", "tensorboard", "models"),
}


@dataclass
class Needed:
    names: set[tuple[str, str]] = field(default_factory=set)
    """Each an area of the root, and the stem of a name in it."""
    areas: set[str] = field(default_factory=set)
    running: list[str] = field(default_factory=list)

    def includes(self, area: str, path: str) -> bool:
        return area in self.areas or (area, posixpath.basename(path)) in self.names


def stem(path: str) -> str:
    """A shard shares it with its receipt and its features."""
    name = posixpath.basename(path)
    return name.partition(".")[0] or name


def needed(root: str, settings: Retention) -> Needed:
    found = Needed()
    standing = champion.succession(root)[-1 - settings.predecessors :]
    wanted = {
        "model": {entry[key] for entry in standing for key in ("model", "best") if entry[key]},
        "dataset": set(),
        "listing": set(),
    }
    entries = [
        baseline.last(root),
        *(documents.Log(root, name).last() for name in ("models", "datasets")),
    ]
    now = datetime.now(UTC)
    for run in runs.every(root):
        age = now - datetime.fromisoformat(run.started)
        running = age < _RUNNING_FOR and history.summary(run)["status"] == "unfinished"
        if not running and age >= timedelta(days=settings.days):
            continue
        results = {step: run.result(step) or {} for step in runs.STEPS}
        entries += [*results.values(), {"dataset": results["shard"].get("id")}]
        if running and not results["evaluate"]:
            found.running.append(run.id)
            for step, areas in _IN_USE_UNTIL.items():
                found.areas.update(
                    areas if run.command in ("run", step) and not results[step] else ()
                )
            if run.command in ("train", "evaluate"):  # It may have been given any dataset or model.
                found.areas.update(("datasets", "shards", "unpacked", "models"))
    for kind, ids in wanted.items():
        ids.update(entry[kind] for entry in entries if entry and entry.get(kind))

    found.names |= {("scans", id) for id in wanted["listing"]}
    for model in filter(None, (models.find(root, id) for id in wanted["model"])):
        found.names |= {("models", model.id), ("tensorboard", model.card["key"])}
        wanted["dataset"].add(model.card["dataset"])
    for dataset in filter(None, (datasets.find(root, id) for id in wanted["dataset"])):
        found.names.add(("datasets", dataset.id))
        found.names |= {
            (area, stem(s.path)) for s in dataset.shards() for area in ("shards", "features")
        }
        found.names |= {("unpacked", stem(path)) for path in dataset.manifest["unpacked"]}
    return found
