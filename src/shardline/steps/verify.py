"""verify: read every dataset and model in a root, and name what is damaged."""

import collections
from collections.abc import Iterator

from shardline import machine, progress, storage
from shardline.data import dataset as datasets
from shardline.data import records, shards
from shardline.data.shards import Shard
from shardline.errors import InputError, ShardlineError
from shardline.registry import models
from shardline.storage.documents import Document


def verify(root: str) -> Document:
    dataset_ids, model_ids = (
        storage.children(storage.join(root, kind)) for kind in ("datasets", "models")
    )
    if not dataset_ids and not model_ids:
        raise InputError(f"There is nothing to verify in {root}.")
    damaged: list[Document] = []
    users = collections.defaultdict(list)
    for id in dataset_ids:
        try:
            if dataset := datasets.find(root, id):
                for shard in dataset.shards():
                    users[shard].append(id)
                if sum(1 for _ in dataset.index()) != dataset.manifest["counts"]["found"]:
                    raise ShardlineError("its index has the wrong number of rows")
        except (ShardlineError, FileNotFoundError) as error:
            damaged.append({"path": f"datasets/{id}", "problem": str(error), "used_by": [id]})

    problems = machine.in_threads(lambda shard: _problem(root, shard), users, machine.cores())
    with progress.Bar("Verify", sum(shard.records for shard in users)) as bar:
        for shard, problem in zip(users, problems, strict=True):
            bar.advance(shard.records)
            if problem:
                damaged.append({"path": shard.path, "problem": problem, "used_by": users[shard]})
    for id in model_ids:
        damaged += (
            {"path": p, "problem": why, "used_by": [id]} for p, why in _model_problems(root, id)
        )
    return {
        "ok": not damaged,
        "shards": len(users),
        "records": sum(s.records for s in users),
        "damaged": damaged,
    }


def _problem(root: str, shard: Shard) -> str:
    if damage := shards.damage(root, shard):
        return damage
    try:
        count = sum(1 for _ in shards.read(root, shard))
    except records.DamagedRecord as error:
        return str(error)
    return "" if count == shard.records else f"has {count:,} records instead of {shard.records:,}"


def _model_problems(root: str, id: str) -> Iterator[tuple[str, str]]:
    try:
        model = models.find(root, id)
    except ShardlineError as error:
        yield f"models/{id}/model.json", str(error)
    else:
        yield from model.damage() if model else ()
