"""The entries of a root's logs, and its note of what Vertex AI holds."""

from typing import Literal, Self

from pydantic import Field

from shardline.records.base import Record, SettingValues, Stored, Time, now
from shardline.records.datasets import Preprocessing
from shardline.records.evaluations import Shortfall, Verdict
from shardline.records.models import Hardware, Recipe
from shardline.records.runs import Fingerprint

DEPLOYMENT_FILE = "registry/settings.json"


class Entry(Stored):
    """An entry of a log, which gives it its number and time."""

    number: int = 0
    time: Time = Field(default_factory=now)


class Gap(Entry):
    """Written by a repair: in place of an entry that was lost, or to void all earlier ones."""

    gap: Literal["lost", "voids_earlier"]


class DatasetEntry(Entry):
    """Names the newest dataset."""

    dataset: str
    accepted_at: int | None = None
    """If a person accepted its change: the number of the champion log's last entry just then."""


class ModelEntry(Entry):
    """Names the newest model."""

    model: str


class ChampionEntry(Entry):
    """Names the champion. `rollback` and `withdraw` undo the promotions of the model `replaces`."""

    action: Literal["promote", "rollback", "withdraw"]
    """A repair withdraws a model that is damaged, which may leave no champion."""
    model: str | None
    run: str | None
    reason: str
    best: str | None = None
    replaces: str | None = None
    shortfalls: dict[str, Shortfall] = {}
    lost_images: dict[str, int] = {}
    """By class, what was removed or relabelled, less what was added, since a person decided."""

    @classmethod
    def from_verdict(cls, verdict: Verdict, model: str, run: str) -> Self:
        """The promotion that a verdict allows."""
        carried = verdict.model_dump(include={"reason", "best", "shortfalls", "lost_images"})
        return cls(action="promote", model=model, run=run, **carried)


class Basis(Record):
    """What a finished run's result rests on, besides its images."""

    settings: SettingValues
    """By dotted key."""
    preprocessing: Preprocessing
    recipe: Recipe
    train_images: int
    is_uneven: bool = False
    """Whether its classes called for weights."""
    trained_on: Hardware
    expected_hardware: Hardware
    """What its scan took the train step to have."""


class BaselineEntry(Entry):
    """The last run that ended on a current verdict, which "unchanged" is judged against."""

    run: str
    dataset: str
    listing: str
    fingerprint: Fingerprint
    model: str | None = None
    basis: Basis | None = None
    """None, like the model, if it is lost."""


class Deployment(Stored):
    """The registry and endpoint that follow this root's champion."""

    root: str
    settings: SettingValues
    done: str | None = None
    """`keys.of_deployment`, once Vertex AI holds what it describes."""
