"""Blocks the promotion of models that still have the likely cause of a rollback.

Nobody says why a model was rolled back, so the cause is taken to be how it differed from the
restored champion: in its labelled images, and in its settings. The cause counts as gone once a
person has acted on that difference, by taking back any of its decisions, by removing or correcting
half of its images, or by changing one of its settings. Any promotion ends the hold.
"""

import collections

from shardline.base.errors import first_few
from shardline.datasets import dataset as datasets
from shardline.datasets.dataset import Dataset
from shardline.datasets.decision_log import Decisions
from shardline.records.datasets import SPLITS
from shardline.registry import champion, models
from shardline.registry.models import Model
from shardline.settings import Affects, parsing, schema


def objection(challenger: Model, restored: Model, log: Decisions) -> str | None:
    """Says which rollback holds the challenger back and why, or returns None if none does."""
    for id in champion.rollbacks_in_force(challenger.root):
        if cause := _remaining_cause(id, challenger, restored, log):
            return f"Model {id} was rolled back, and {cause}."
    return None


def _remaining_cause(id: str, challenger: Model, restored: Model, log: Decisions) -> str | None:
    root, rejected = challenger.root, models.find(challenger.root, id)
    three = (restored, rejected, challenger)
    found = [datasets.find(root, model.card.dataset) for model in three if model]
    if not (rejected and all(found)):
        return "what it was trained on is no longer known"
    before, then, now = map(_labels, filter(None, found))
    changed = {id for id in before.keys() | then.keys() if before.get(id) != then.get(id)}
    remaining = {id for id in changed if now.get(id) == then.get(id)}
    old, its, ours = map(_settings, (restored, rejected, challenger))
    keys = [key for key in its if its[key] != old.get(key, its[key])]
    if (
        any(ours.get(key) != its[key] for key in keys)
        or (changed and 2 * len(remaining) <= len(changed))
        or not log.withdrawn_images().isdisjoint(changed - remaining)
    ):
        return None
    causes = [f"its change of {first_few(keys)}"] if keys else []
    if remaining:
        by = collections.Counter(log.entry_of[id].who for id in remaining & log.standing.keys())
        origins = [f"{count:,} by {who!r}" for who, count in by.most_common(3)]
        if from_source := len(remaining) - by.total():
            origins.append(f"{from_source:,} in the source")
        causes.append(f"{len(remaining):,} of its changes to the data ({', '.join(origins)})")
    return f"this model still has {' and '.join(causes)}" if causes else None


def _labels(dataset: Dataset) -> dict[str, str]:
    images = dataset.images(*SPLITS)
    return dict(zip(images.values("id"), images.values("label"), strict=True))


def _settings(model: Model) -> dict[str, object]:
    """Returns the settings and the code that affected a model's training, by dotted key."""
    stored = parsing.from_stored(model.card.settings).by_key()
    deciding = {k: v for k, v in stored.items() if schema.affects(k) is not Affects.NOTHING}
    return deciding | {"the model's code": model.card.recipe.code}
