"""Tonight's data against the data that the champion was accepted on."""

import collections
import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardline.base.errors import DamagedError, NeedsChoice, first_few
from shardline.datasets import dataset as datasets
from shardline.datasets import labelling
from shardline.datasets.dataset import Dataset
from shardline.records import logs
from shardline.records.base import now
from shardline.records.datasets import SPLITS
from shardline.registry import champion, models
from shardline.settings import Data
from shardline.table import columnar, filenames
from shardline.table.columnar import Mask
from shardline.table.examples import Examples
from shardline.table.images import Images
from shardline.tasks.task import Task

_ORDINARY = 0.05
"""The share of images that an ordinary night may remove or correct."""
_MOST_IN_A_RUN, _MOST_OVER_TIME = 0.1, 0.2
_FALSE_ALARMS = 0.01
_SHOWN = 8


class Accepted(NamedTuple):
    """The data that a change is measured from."""

    dataset: Dataset
    since: str
    """For a message."""
    guards_a_champion: bool
    lost_images: Mapping[str, int] = {}


def find(root: str) -> Accepted | None:
    """What a person has accepted since the champion changed, or else the champion's dataset.

    Without those it is the newest dataset.
    """
    if (entry := logs.champions(root).last()) and entry.model:
        for made in logs.datasets(root).newest_first():
            if made.time < entry.time <= now():  # A clock may have been ahead.
                break
            if made.accepted_at == entry.number and (dataset := _whole(root, made.dataset)):
                return Accepted(dataset, f"dataset {dataset.id} was accepted", True)
        with contextlib.suppress(DamagedError):
            if dataset := _whole(root, models.read(root, entry.model).card.dataset):
                lost = champion.promotion(root).lost_images
                return Accepted(dataset, f"champion {entry.model} was accepted", True, lost)
    newest = datasets.previous(root)
    if newest and _whole(root, newest.id):
        return Accepted(newest, f"dataset {newest.id}", False)
    return None


def _whole(root: str, id: str) -> Dataset | None:
    with contextlib.suppress(DamagedError):  # It must not block the command that makes it again.
        (dataset := datasets.read(root, id)).read_index()
        return dataset
    return None


@dataclass
class _Class:
    """What became of one class's images."""

    before: int = 0
    missing: int = 0
    relabelled: collections.Counter[str] = field(default_factory=collections.Counter)
    """By the label that they have now."""
    taken_over: int = 0
    """Old images that had other classes."""
    added: int = 0


class Change:
    """From the accepted data to the images of a listing or an index."""

    def __init__(self, accepted: Accepted, examples: Examples, task: Task, settings: Data) -> None:
        self._accepted, self._task, self._settings = accepted, task, settings
        old = accepted.dataset.images(*SPLITS).only("id", "label", "before_review")
        # What a person has decided, or has taken back, is meant.
        reviewed = examples.digests("id")[~examples.where("before_review", "")]
        is_own = old.where("before_review", "") & ~np.isin(old.digests("id"), reviewed)
        self._old = old.take(is_own).by_id()
        new = examples.only("id", "label").take(Images.among(examples).usable_rows())
        places = columnar.positions(new.digests("id"), self._old.digests("id"))
        self._was, self._now = self._old.coded("label"), new.coded("label")
        self._codes_now = np.append(self._now.codes, -1)[places]
        """For each old image, its label's code; -1 if it is gone."""
        self._counts_now = task.class_counts(self._now.counts())
        self._classes: dict[str, _Class] = collections.defaultdict(_Class)
        self._count_old_images()
        is_added = np.ones(len(new), bool)
        is_added[places[places >= 0]] = False
        for name, count in task.class_counts(self._now.counts(is_added)).items():
            self._classes[name].added = count

    def _names_before(self, code: int, now: set[str]) -> set[str]:
        """What the settings rename or leave out is meant."""
        renames = self._settings.rename_labels
        renames = {filenames.class_name(a): filenames.class_name(b) for a, b in renames.items()}
        names = self._accepted.dataset.task.names(self._was.values[code])
        if any(filenames.class_name(name) in names for name in self._settings.ignore_labels):
            return set()
        return {name if name in now else renames.get(name, name) for name in names}

    def _count_old_images(self) -> None:
        self._moves: dict[int, set[str]] = {}
        """For each pair of a label before and now, the classes that such an image has lost."""
        width = len(self._now.values) + 1
        self._pairs = self._was.codes.astype(np.int64) * width + self._codes_now + 1
        self._lost = 0
        for pair, count in zip(*np.unique(self._pairs, return_counts=True), strict=True):
            code, code_now = int(pair // width), int(pair % width) - 1
            label = self._now.values[code_now] if code_now >= 0 else None
            now = set() if label is None else set(self._task.names(label))
            before = self._names_before(code, now)
            for name in before:
                self._classes[name].before += int(count)
            if label is None and self._settings.allow_shrink:
                continue
            for name in before - now:
                if label is None:
                    self._classes[name].missing += int(count)
                else:
                    self._classes[name].relabelled[self._task.shown(label)] += int(count)
            for name in now - before:
                self._classes[name].taken_over += int(count)
            if before - now:
                self._moves[int(pair)] = before - now
                self._lost += int(count)

    def lost_images(self) -> dict[str, int]:
        """`ChampionEntry.lost_images`, for a model that is trained on this data."""
        earlier = self._accepted.lost_images
        totals = {
            name: earlier.get(name, 0) + c.missing + c.relabelled.total() - c.added
            for name, c in self._classes.items()
        }
        return {name: total for name, total in totals.items() if total > 0}

    def suspicions(self) -> list[str]:
        """What no ordinary night does, a sentence each."""
        if not self._accepted.guards_a_champion:
            return list(self._half_synced())
        found = [*self._lookalikes(), *self._losses()]
        if not found and self._lost > max(2, _MOST_IN_A_RUN * len(self._old)):
            found.append(
                f"{self._lost:,} of the {len(self._old):,} images are missing or relabelled, such "
                f"as {self._examples(np.isin(self._pairs, list(self._moves)))}."
            )
        return found

    def _half_synced(self) -> Iterator[str]:
        """With no champion to protect, labels may be put right freely."""
        lost = {name for name, c in self._classes.items() if c.missing}
        if vanished := sorted(lost - self._counts_now.keys()):
            yield f"These classes have vanished: {first_few(vanished)}."
        before, now = len(self._old), len(self._now.codes)
        if 5 * now < 4 * before and 5 * self._lost > before:
            yield f"The data has shrunk from {before:,} images to {now:,}."

    def _lookalikes(self) -> Iterator[str]:
        old = {name for name, c in self._classes.items() if c.before}
        for name in self._counts_now.keys() - old:
            if similar := labelling.similar_class(name, old):
                count = self._counts_now[name]
                yield f"The new class {name!r}, with {count:,} images, is named like {similar!r}."

    def _losses(self) -> Iterator[str]:
        over_time = self.lost_images()
        old = {name: c for name, c in sorted(self._classes.items()) if c.before}
        for name, c in old.items():
            lost, now = c.missing + c.relabelled.total(), self._counts_now.get(name, 0)
            worn = over_time.get(name, 0)
            if lost and (not now or _is_beyond(lost, c.before, _MOST_IN_A_RUN, len(old))):
                yield f"{name!r} had {c.before:,} images: {self._fate(name)}."
            elif lost and _is_beyond(worn, now + worn, _MOST_OVER_TIME, len(old)):
                yield (
                    f"{name!r} has lost {worn:,} images over several nights, and has {now:,} left: "
                    f"tonight {self._fate(name)}."
                )
            elif c.taken_over > max(10, min(c.before, _MOST_IN_A_RUN * len(self._old))):
                yield f"{name!r} had {c.before:,} images, and {c.taken_over:,} others now have it."

    def _fate(self, name: str) -> str:
        c = self._classes[name]
        parts = [f"{count:,} are now {label!r}" for label, count in c.relabelled.most_common(3)]
        if c.missing:
            parts.insert(0, f"{c.missing:,} are missing")
        pairs = [pair for pair, names in self._moves.items() if name in names]
        return f"{' and '.join(parts)}, such as {self._examples(np.isin(self._pairs, pairs))}"

    def _examples(self, chosen: Mask) -> str:
        return first_few(self._old.take(np.flatnonzero(chosen)[:2]).values("path"))

    def token(self) -> str:
        """Names what is lost and which classes are new. Added images do not change it."""
        is_lost = np.isin(self._pairs, list(self._moves))
        digest = hashlib.sha256(self._old.digests("id")[is_lost].tobytes())
        labels = [self._now.values[code] if code >= 0 else "" for code in self._codes_now[is_lost]]
        digest.update(repr((self._accepted.dataset.id, labels, list(self._counts_now))).encode())
        return digest.hexdigest()[:10]

    def require_ordinary(self) -> bool:
        """Refuses a suspicious change, unless a person accepts it. Returns whether one did."""
        if not (found := self.suspicions()):
            return False
        if self._settings.accept_change == self.token():
            return True
        lines = "".join(f"\n  {line}" for line in found[:_SHOWN])
        if len(found) > _SHOWN:
            lines += f"\n  And {len(found) - _SHOWN:,} more such changes."
        raise NeedsChoice(
            f"The data has changed suspiciously since {self._accepted.since}:{lines}\n"
            "Nothing was trained or promoted. If the source is half synced or mixed up, put it "
            "right. To accept this one change:",
            {"data.accept_change": self.token()},
        )


def _is_beyond(count: int, among: int, share: float, classes: int) -> bool:
    """Over this share, and more than falls to a small class by chance on an ordinary night."""
    if count < 2 or count <= share * among:
        return False
    from shardline.tasks import statistics  # It imports SciPy, which most scans can do without.

    chance = 1 - statistics.binomial_at_most(count - 1, among, _ORDINARY)
    return bool(2 * count > among or chance < _FALSE_ALARMS / classes)


def change_to(root: str, examples: Examples, task: Task, settings: Data) -> Change | None:
    """None for a root's first data."""
    accepted = find(root)
    return Change(accepted, examples, task, settings) if accepted else None
