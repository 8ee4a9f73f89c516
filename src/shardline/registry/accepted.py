"""Detects suspicious changes between a run's data and the data the champion was accepted on."""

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

_ORDINARY_LOSS = 0.05
"""The share of images that may normally be removed or relabelled between two runs."""
_MOST_IN_A_RUN, _MOST_OVER_TIME = 0.1, 0.2
_FALSE_ALARM_RATE = 0.01
_MOST_WARNINGS_SHOWN = 8


class Accepted(NamedTuple):
    """The reference dataset that a change is measured from."""

    dataset: Dataset
    since: str
    """The words that follow "since" in a message about the change."""
    guards_a_champion: bool
    lost_images: Mapping[str, int] = {}


def find(root: str) -> Accepted | None:
    """Returns the reference dataset, or None if the root has no usable dataset.

    In order of preference, it is a dataset that a person has accepted since the champion last
    changed, the champion's dataset, or the newest dataset.
    """
    if (entry := logs.champions(root).last()) and entry.model:
        for dataset_entry in logs.datasets(root).newest_first():
            if dataset_entry.time < entry.time <= now():  # A clock may have been ahead.
                break
            if dataset_entry.accepted_at == entry.number and (
                dataset := _intact_dataset(root, dataset_entry.dataset)
            ):
                return Accepted(dataset, f"dataset {dataset.id} was accepted", True)
        with contextlib.suppress(DamagedError):
            if dataset := _intact_dataset(root, models.read(root, entry.model).card.dataset):
                lost = collections.Counter(champion.promotion(root).lost_images)
                lost.update(dataset.manifest.lost_images)
                return Accepted(dataset, f"champion {entry.model} was accepted", True, lost)
    newest = datasets.previous(root)
    if newest and _intact_dataset(root, newest.id):
        return Accepted(newest, f"dataset {newest.id}", False)
    return None


def _intact_dataset(root: str, id: str) -> Dataset | None:
    with contextlib.suppress(DamagedError):  # Damage must not block the command that rebuilds it.
        (dataset := datasets.read(root, id)).read_index()
        return dataset
    return None


@dataclass
class _ClassChange:
    """Counts of what happened to one class's images."""

    before: int = 0
    missing: int = 0
    relabelled: collections.Counter[str] = field(default_factory=collections.Counter)
    """The number of relabelled images, by their new label."""
    newly_labelled: int = 0
    """The number of existing images that did not have this class, and now do."""
    added: int = 0


class Change:
    """The difference between the accepted data and the images of a listing or an index."""

    def __init__(self, accepted: Accepted, examples: Examples, task: Task, settings: Data) -> None:
        self._accepted, self._task, self._settings = accepted, task, settings
        old = accepted.dataset.images(*SPLITS).only("id", "label", "before_review")
        # Changes from review decisions, or from retracting them, are intentional.
        reviewed = examples.digests("id")[~examples.where("before_review", "")]
        is_unreviewed = old.where("before_review", "") & ~np.isin(old.digests("id"), reviewed)
        self._old = old.take(is_unreviewed).by_id()
        new = examples.only("id", "label").take(Images.among(examples).usable_rows())
        places = columnar.positions(new.digests("id"), self._old.digests("id"))
        self._labels_before, self._labels_now = self._old.coded("label"), new.coded("label")
        self._codes_now = np.append(self._labels_now.codes, -1)[places]
        """For each old image, the code of its current label; -1 if the image is gone."""
        self._counts_now = task.class_counts(self._labels_now.counts())
        self._classes: dict[str, _ClassChange] = collections.defaultdict(_ClassChange)
        self._count_old_images()
        is_added = np.ones(len(new), bool)
        is_added[places[places >= 0]] = False
        for name, count in task.class_counts(self._labels_now.counts(is_added)).items():
            self._classes[name].added = count

    def _names_before(self, code: int, now: set[str]) -> set[str]:
        """Returns an old label's class names, after `data.rename_labels` and `data.ignore_labels`.

        Changes that those settings make are intentional, and so do not count as losses.
        """
        renames = self._settings.rename_labels
        renames = {filenames.class_name(a): filenames.class_name(b) for a, b in renames.items()}
        names = self._accepted.dataset.task.names(self._labels_before.values[code])
        if any(filenames.class_name(name) in names for name in self._settings.ignore_labels):
            return set()
        return {name if name in now else renames.get(name, name) for name in names}

    def _count_old_images(self) -> None:
        self._lost_classes: dict[int, set[str]] = {}
        """For each pair of old and new label, the classes that such an image has lost."""
        width = len(self._labels_now.values) + 1
        self._pairs = self._labels_before.codes.astype(np.int64) * width + self._codes_now + 1
        self._lost = 0
        for pair, count in zip(*np.unique(self._pairs, return_counts=True), strict=True):
            code, code_now = int(pair // width), int(pair % width) - 1
            label = self._labels_now.values[code_now] if code_now >= 0 else None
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
                self._classes[name].newly_labelled += int(count)
            if before - now:
                self._lost_classes[int(pair)] = before - now
                self._lost += int(count)

    def lost_images(self) -> dict[str, int]:
        """Returns `ChampionEntry.lost_images` for a model that is trained on this data."""
        earlier = self._accepted.lost_images
        totals = {
            name: earlier.get(name, 0) + c.missing + c.relabelled.total() - c.added
            for name, c in self._classes.items()
        }
        return {name: total for name, total in totals.items() if total > 0}

    def suspicions(self) -> list[str]:
        """Returns one sentence for each suspicious change."""
        if not self._accepted.guards_a_champion:
            return list(self._partial_sync_warnings())
        found = [*self._similar_name_warnings(), *self._loss_warnings()]
        if not found and self._lost > max(2, _MOST_IN_A_RUN * len(self._old)):
            found.append(
                f"{self._lost:,} of the {len(self._old):,} images are missing or relabelled, such "
                f"as {self._example_paths(np.isin(self._pairs, list(self._lost_classes)))}."
            )
        return found

    def _partial_sync_warnings(self) -> Iterator[str]:
        """Yields signs of a partly synced source. With no champion, relabelling is not checked."""
        lost = {name for name, c in self._classes.items() if c.missing}
        if vanished := sorted(lost - self._counts_now.keys()):
            yield f"These classes have vanished: {first_few(vanished)}."
        before, now = len(self._old), len(self._labels_now.codes)
        if 5 * now < 4 * before and 5 * self._lost > before:
            yield f"The data has shrunk from {before:,} images to {now:,}."

    def _similar_name_warnings(self) -> Iterator[str]:
        old = {name for name, c in self._classes.items() if c.before}
        for name in self._counts_now.keys() - old:
            if similar := labelling.similar_class(name, old):
                count = self._counts_now[name]
                yield f"The new class {name!r}, with {count:,} images, is named like {similar!r}."

    def _loss_warnings(self) -> Iterator[str]:
        over_time = self.lost_images()
        old = {name: c for name, c in sorted(self._classes.items()) if c.before}
        for name, c in old.items():
            lost, now = c.missing + c.relabelled.total(), self._counts_now.get(name, 0)
            lost_over_time = over_time.get(name, 0)
            if lost and (not now or _is_excessive_loss(lost, c.before, _MOST_IN_A_RUN, len(old))):
                yield f"{name!r} had {c.before:,} images: {self._describe_losses(name)}."
            elif lost and _is_excessive_loss(
                lost_over_time, now + lost_over_time, _MOST_OVER_TIME, len(old)
            ):
                yield (
                    f"{name!r} has lost {lost_over_time:,} images over several runs, "
                    f"and has {now:,} left: in this run {self._describe_losses(name)}."
                )
            elif c.newly_labelled > max(10, min(c.before, _MOST_IN_A_RUN * len(self._old))):
                yield (
                    f"{name!r} had {c.before:,} images, "
                    f"and {c.newly_labelled:,} others now have it."
                )

    def _describe_losses(self, name: str) -> str:
        c = self._classes[name]
        parts = [f"{count:,} are now {label!r}" for label, count in c.relabelled.most_common(3)]
        if c.missing:
            parts.insert(0, f"{c.missing:,} are missing")
        pairs = [pair for pair, names in self._lost_classes.items() if name in names]
        return f"{' and '.join(parts)}, such as {self._example_paths(np.isin(self._pairs, pairs))}"

    def _example_paths(self, chosen: Mask) -> str:
        return first_few(self._old.take(np.flatnonzero(chosen)[:2]).values("path"))

    def token(self) -> str:
        """Returns the value of `data.accept_change` that accepts this change.

        It hashes the lost images and the current classes, so adding images does not change it.
        """
        is_lost = np.isin(self._pairs, list(self._lost_classes))
        digest = hashlib.sha256(self._old.digests("id")[is_lost].tobytes())
        labels = [
            self._labels_now.values[code] if code >= 0 else "" for code in self._codes_now[is_lost]
        ]
        digest.update(repr((self._accepted.dataset.id, labels, list(self._counts_now))).encode())
        return digest.hexdigest()[:10]

    def require_safe_or_accepted(self) -> bool:
        """Raises NeedsChoice if the change is suspicious and `data.accept_change` does not match.

        Returns whether a suspicious change was accepted.
        """
        if not (found := self.suspicions()):
            return False
        if self._settings.accept_change == self.token():
            return True
        lines = "".join(f"\n  {line}" for line in found[:_MOST_WARNINGS_SHOWN])
        if len(found) > _MOST_WARNINGS_SHOWN:
            lines += f"\n  And {len(found) - _MOST_WARNINGS_SHOWN:,} more such changes."
        raise NeedsChoice(
            f"The data has changed suspiciously since {self._accepted.since}:{lines}\n"
            "Nothing was trained or promoted. If the source is half synced or mixed up, put it "
            "right. To accept this one change:",
            {"data.accept_change": self.token()},
        )


def _is_excessive_loss(count: int, among: int, share: float, classes: int) -> bool:
    """Returns whether losing `count` of `among` images exceeds `share`, and is not chance.

    A small class can exceed the share by chance in an ordinary run. So the loss must also be over
    half of the class, or significant in a binomial test that is corrected for `classes` tests.
    """
    if count < 2 or count <= share * among:
        return False
    from shardline.tasks import statistics  # It imports SciPy, which most scans can do without.

    chance = 1 - statistics.binomial_at_most(count - 1, among, _ORDINARY_LOSS)
    return bool(2 * count > among or chance < _FALSE_ALARM_RATE / classes)


def change_to(root: str, examples: Examples, task: Task, settings: Data) -> Change | None:
    """Returns the change from the accepted data to these examples; None if there is no such
    data."""
    accepted = find(root)
    return Change(accepted, examples, task, settings) if accepted else None
