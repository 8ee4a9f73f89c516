"""A root's logs: numbered, create-only sequences of entries, safe for racing writers."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Annotated, Generic, Literal, Self, TypeVar

from pydantic import Field

from shardline import storage
from shardline.base.errors import DamagedError
from shardline.records import store
from shardline.records.base import ONLY_IF_SET, Record, SettingValues, Stored, Time, now
from shardline.records.datasets import Preprocessing
from shardline.records.erasures import Erasure
from shardline.records.evaluations import CumulativeRegression, Verdict
from shardline.records.models import Hardware, Recipe
from shardline.records.reviews import ImageDecision, Project
from shardline.records.runs import Fingerprint

DEPLOYMENT_FILE = "registry/settings.json"


class Entry(Stored):
    """An entry of a log. Appending it sets its number and time."""

    number: int = 0
    time: Time = Field(default_factory=now)


class Gap(Entry):
    """An entry that a repair writes, to replace a lost entry or to void all earlier ones."""

    gap: Literal["lost", "voids_earlier"]


class DatasetEntry(Entry):
    """An entry that names the newest dataset."""

    dataset: str
    accepted_at: int | None = None
    """If a person accepted the dataset's change, the champion log's last entry number then."""


class ModelEntry(Entry):
    """An entry that names the newest model."""

    model: str


class ChampionEntry(Entry):
    """An entry that names the champion.

    The actions `rollback` and `withdraw` undo the promotions of the model `replaces`.
    """

    action: Literal["promote", "rollback", "withdraw"]
    """What happened. A repair withdraws a damaged model, which may leave no champion."""
    model: str | None
    run: str | None
    reason: str
    who: Annotated[str | None, ONLY_IF_SET] = None
    """The person who made the change, if a run did not."""
    best: str | None = None
    replaces: str | None = None
    cumulative_regressions: list[CumulativeRegression] = []
    before_feedback: Annotated[str | None, ONLY_IF_SET] = None
    lost_images: dict[str, int] = {}
    """By class, the images removed or relabelled minus those added, since a person last decided."""

    @classmethod
    def from_verdict(cls, verdict: Verdict, model: str, run: str) -> Self:
        """Returns the promotion entry for a model that this verdict lets through."""
        names = ("reason", "best", "cumulative_regressions", "before_feedback", "lost_images")
        carried = {name: getattr(verdict, name) for name in names}
        return cls(action="promote", model=model, run=run, **carried)


class Basis(Record):
    """The inputs that determined a finished run's result, other than its images."""

    settings: SettingValues
    """The run's settings, by dotted key."""
    preprocessing: Preprocessing
    recipe: Recipe
    train_images: int
    is_uneven: bool = False
    """Whether the classes were imbalanced enough to need class weights."""
    trained_on: Hardware
    expected_hardware: Hardware
    """The hardware that the scan expected the train step to have."""


class BaselineEntry(Entry):
    """An entry for the last run that ended on an up-to-date verdict.

    A scan compares with this run to decide whether the next one is "unchanged".
    """

    run: str
    dataset: str
    listing: str
    fingerprint: Fingerprint
    model: str | None = None
    basis: Basis | None = None
    """The run's inputs. It and `model` are None if the records that held them are lost."""


class DecisionEntry(Entry):
    """An entry with review decisions that were saved together, or that retracts earlier ones."""

    who: str
    is_feedback: bool = False
    """Whether a client sent it to `/feedback`. Otherwise a person made the decisions."""
    decisions: list[ImageDecision] = []
    undoes: int | None = None
    """The number of an earlier entry that this one undoes."""
    withdraws: str | None = None
    """The `who` whose earlier decisions are all retracted."""
    voids: list[str] = []
    """The ids of images whose earlier decisions no longer count."""
    project: Annotated[Project | None, ONLY_IF_SET] = None
    """The root's project, if this entry starts or changes it."""


class ErasureEntry(Entry):
    """An entry for one use of `forget`. It holds nothing that identifies a person or an image."""

    who: str
    erased: Erasure
    hashes: list[str]
    """The hashes by which `table.forgotten` keeps the images out of later runs."""


class ExportEntry(Entry):
    """An entry for a model or a table of images that was written outside the root."""

    path: str
    model: str | None = None
    """The model's id, or None for a table."""


class Pin(Stored):
    """Who pinned a model and why, stored as `registry/pins/ID.json`."""

    who: str
    reason: str
    time: Time


class Deployment(Stored):
    """The registry and endpoint that follow this root's champion."""

    root: str
    settings: SettingValues
    done: str | None = None
    """The `keys.of_deployment` hash, set once Vertex AI is in the state that it describes."""


Kind = TypeVar("Kind", bound=Entry)


class Log(Generic[Kind]):
    """The log in a root's folder `log/NAME`. A damaged or missing entry raises DamagedError."""

    def __init__(self, root: str, name: str, kind: type[Kind]) -> None:
        self.root, self.name, self._kind = root, name, kind

    def file(self, number: int) -> str:
        """Returns the path of an entry, relative to the root."""
        return f"log/{self.name}/{number:08}.json"

    def length(self) -> int:
        """Returns the last entry's number, or 0. Backups count, so a deleted entry is noticed."""
        folders = (f"log/{self.name}", store.backup_of(f"log/{self.name}"))
        paths = [storage.join(self.root, folder) for folder in folders]
        names = itertools.chain(*storage.overlapped(self.root, storage.children, paths))
        return max((int(n[:8]) for n in names if re.fullmatch(r"[0-9]{8}\.json", n)), default=0)

    def length_from(self, known: int) -> int:
        """Returns `length` without listing a folder, for a log with at least `known` entries."""
        while any(
            storage.exists(storage.join(self.root, file))
            for file in (self.file(known + 1), store.backup_of(self.file(known + 1)))
        ):
            known += 1
        return known

    def read(self, number: int, *, backup: bool = False) -> Kind | Gap:
        """Reads an entry, or with `backup` its backup copy."""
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
        """Yields the valid entries backwards, from the last one or from number `start`.

        Lost entries are skipped, and a `voids_earlier` gap ends the log.
        """
        for number in range(self.length() if start is None else start, 0, -1):
            entry = self.read(number)
            if not isinstance(entry, Gap):
                yield entry
            elif entry.gap == "voids_earlier":
                return

    def last(self) -> Kind | None:
        """Returns the newest valid entry, if there is one."""
        return next(self.newest_first(), None)

    def append_after(self, number: int, entry: Kind | Gap) -> bool:
        """Appends an entry only if `number` is still the last, and returns whether it did.

        A `number` of 0 stands for an empty log.
        """
        try:
            self.put(entry.replace(number=number + 1, time=now()))
        except FileExistsError:
            return False
        return True

    def put(self, entry: Kind | Gap) -> None:
        """Writes an entry under its own number, which must not be taken."""
        store.write(self.root, self.file(entry.number), entry, backup=True, new=True)

    def append(self, entry: Kind | Gap) -> None:
        """Appends an entry, unless the last one is the same apart from its number and time."""
        while True:
            length = self.length()
            last = next(self.newest_first(length), None)
            if last and last == entry.replace(number=last.number, time=last.time):
                return
            if self.append_after(length, entry):
                return


def champions(root: str) -> Log[ChampionEntry]:
    """Returns the log of promotions, rollbacks and withdrawals."""
    return Log(root, "champion", ChampionEntry)


def baselines(root: str) -> Log[BaselineEntry]:
    """Returns the log of runs that ended on an up-to-date verdict."""
    return Log(root, "baseline", BaselineEntry)


def datasets(root: str) -> Log[DatasetEntry]:
    """Returns the log of datasets, in the order in which they became the newest."""
    return Log(root, "datasets", DatasetEntry)


def models(root: str) -> Log[ModelEntry]:
    """Returns the log of models, in the order in which they became the newest."""
    return Log(root, "models", ModelEntry)


def decisions(root: str) -> Log[DecisionEntry]:
    """Returns the log of review decisions on images."""
    return Log(root, "decisions", DecisionEntry)


def erasures(root: str) -> Log[ErasureEntry]:
    """Returns the log of what `forget` has erased."""
    return Log(root, "erasures", ErasureEntry)


def exports(root: str) -> Log[ExportEntry]:
    """Returns the log of files that were exported, which `forget` names but cannot erase."""
    return Log(root, "exports", ExportEntry)


def record_export(root: str, path: str, model: str | None = None) -> None:
    """Logs an exported model or table, unless the root is read-only or that log is damaged."""
    with contextlib.suppress(OSError, DamagedError):
        exports(root).append(ExportEntry(path=path, model=model))
