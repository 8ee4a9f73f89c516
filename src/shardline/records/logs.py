"""A root's logs: numbered, create-only sequences of entries, safe for racing writers."""

import re
from collections.abc import Iterator
from typing import Annotated, Generic, Literal, Self, TypeVar

from pydantic import Field

from shardline import storage
from shardline.base.errors import DamagedError
from shardline.records import store
from shardline.records.base import ONLY_IF_SET, Record, SettingValues, Stored, Time, now
from shardline.records.datasets import Preprocessing
from shardline.records.evaluations import CumulativeRegression, Verdict
from shardline.records.models import Hardware, Recipe
from shardline.records.reviews import ImageDecision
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
    who: Annotated[str | None, ONLY_IF_SET] = None
    """The person, where it was not a run."""
    best: str | None = None
    replaces: str | None = None
    cumulative_regressions: list[CumulativeRegression] = []
    before_feedback: Annotated[str | None, ONLY_IF_SET] = None
    lost_images: dict[str, int] = {}
    """By class, what was removed or relabelled, less what was added, since a person decided."""

    @classmethod
    def from_verdict(cls, verdict: Verdict, model: str, run: str) -> Self:
        """The promotion that a verdict allows."""
        names = ("reason", "best", "cumulative_regressions", "before_feedback", "lost_images")
        carried = {name: getattr(verdict, name) for name in names}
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


class DecisionEntry(Entry):
    """Decisions that were saved together, or the taking back of earlier ones."""

    who: str
    is_feedback: bool = False
    """Whether a client sent it to `/feedback`. Otherwise it is a person's."""
    decisions: list[ImageDecision] = []
    undoes: int | None = None
    """An earlier entry's number."""
    withdraws: str | None = None
    """The `who` whose earlier decisions are all taken back."""
    voids: list[str] = []
    """The ids of images whose earlier decisions no longer count."""


class Deployment(Stored):
    """The registry and endpoint that follow this root's champion."""

    root: str
    settings: SettingValues
    done: str | None = None
    """`keys.of_deployment`, once Vertex AI holds what it describes."""


Kind = TypeVar("Kind", bound=Entry)


class Log(Generic[Kind]):
    """The folder `log/NAME` of a root. Reading a damaged or missing entry raises DamagedError."""

    def __init__(self, root: str, name: str, kind: type[Kind]) -> None:
        self.root, self.name, self._kind = root, name, kind

    def file(self, number: int) -> str:
        """The path of an entry, relative to the root."""
        return f"log/{self.name}/{number:08}.json"

    def length(self) -> int:
        """The last entry's number, or 0. Spare copies count, so a deleted entry is missed."""
        folders = (f"log/{self.name}", store.backup_of(f"log/{self.name}"))
        names = (name for at in folders for name in storage.children(storage.join(self.root, at)))
        return max((int(n[:8]) for n in names if re.fullmatch(r"[0-9]{8}\.json", n)), default=0)

    def length_from(self, known: int) -> int:
        """`length`, for a log that has at least `known` entries. It lists no folder."""
        while any(
            storage.exists(storage.join(self.root, file))
            for file in (self.file(known + 1), store.backup_of(self.file(known + 1)))
        ):
            known += 1
        return known

    def read(self, number: int, *, backup: bool = False) -> Kind | Gap:
        """An entry, or its spare copy."""
        file = store.backup_of(self.file(number)) if backup else self.file(number)
        values = store.read_json(self.root, file)
        entry: Kind | Gap
        if "gap" in values:
            entry = store.parse(values, Gap, self.root, file)
        else:
            entry = store.parse(values, self._kind, self.root, file)
        if entry.number != number:
            raise DamagedError(self.root, file, f"holds entry {entry.number}")
        return entry

    def newest_first(self, start: int | None = None) -> Iterator[Kind]:
        """The entries that count, from the last or from number `start` back."""
        for number in range(self.length() if start is None else start, 0, -1):
            entry = self.read(number)
            if not isinstance(entry, Gap):
                yield entry
            elif entry.gap == "voids_earlier":
                return

    def last(self) -> Kind | None:
        """The newest entry that counts."""
        return next(self.newest_first(), None)

    def append_after(self, number: int, entry: Kind | Gap) -> bool:
        """Appends only if entry `number` is still the last one; 0 stands for an empty log."""
        try:
            self.put(entry.replace(number=number + 1, time=now()))
        except FileExistsError:
            return False
        return True

    def put(self, entry: Kind | Gap) -> None:
        """Writes an entry under the number that it has, which must be free."""
        store.write(self.root, self.file(entry.number), entry, backup=True, new=True)

    def append(self, entry: Kind | Gap) -> None:
        """Appends, unless the last entry already says the same."""
        while True:
            length = self.length()
            last = next(self.newest_first(length), None)
            if last and last == entry.replace(number=last.number, time=last.time):
                return
            if self.append_after(length, entry):
                return


def champions(root: str) -> Log[ChampionEntry]:
    """Promotions, and what undid them."""
    return Log(root, "champion", ChampionEntry)


def baselines(root: str) -> Log[BaselineEntry]:
    """Runs that ended on a current verdict."""
    return Log(root, "baseline", BaselineEntry)


def datasets(root: str) -> Log[DatasetEntry]:
    """Datasets, in the order in which they became the newest."""
    return Log(root, "datasets", DatasetEntry)


def models(root: str) -> Log[ModelEntry]:
    """Models, in the order in which they became the newest."""
    return Log(root, "models", ModelEntry)


def decisions(root: str) -> Log[DecisionEntry]:
    """People's decisions on images."""
    return Log(root, "decisions", DecisionEntry)
