"""Reads and appends to a root's log of labels from reviewers and from `/feedback`."""

import collections
import contextlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import pydantic

from shardline import storage
from shardline.base import machine
from shardline.base.errors import DamagedError, InputError, first_few
from shardline.records import logs, store
from shardline.records.logs import DecisionEntry
from shardline.records.reviews import ImageDecision, Project

SNAPSHOT_FILE = "cache/decisions.parquet"
_SNAPSHOT_EVERY = 500
"""Once this many entries had to be read from their own files, the snapshot is written again."""


class _SnapshotRow(NamedTuple):
    number: int
    is_feedback: int
    json: str


class Decisions:
    """The review decisions in effect, from the log as far as it has been read. Not thread-safe.

    For each image, the latest decision by a person applies. Feedback applies only to an image that
    no person has decided on. A server passes `with_feedback=False`, since it needs only people's
    decisions, and its memory then does not grow with the feedback that it receives.
    """

    def __init__(self, root: str, with_feedback: bool = True) -> None:
        self.root, self._log, self._with_feedback = root, logs.decisions(root), with_feedback
        self.entries: dict[int, DecisionEntry] = {}
        self.taken_back: dict[int, str] = {}
        """The numbers of the entries that were undone or withdrawn, each with the time of that."""
        self.standing: dict[str, ImageDecision] = {}
        """The decision in effect, by image id."""
        self.voided: dict[str, ImageDecision] = {}
        """Decisions that applied until the source gained their image, or its copy was lost."""
        self.entry_of: dict[str, DecisionEntry] = {}
        """By image id, the entry that holds its standing or voided decision."""
        self.project: Project | None = None
        """Set if the root was started from unlabelled images."""
        self._length = self._in_snapshot = self._read_snapshot()
        self._read_up_to(self._log.length())

    def refresh(self) -> None:
        """Reads the entries added since the last read. The cost does not grow with the log."""
        self._read_up_to(self._log.length_from(self._length))

    def append_if(self, make_entry: Callable[[], DecisionEntry | None]) -> int | None:
        """Appends the entry that `make_entry` returns, if any, and returns its number.

        `make_entry` sees the whole log before its entry: if another writer gets in first, it is
        called again.
        """
        self.refresh()
        while entry := make_entry():
            number = self._length + 1
            is_stored = self._log.append_after(self._length, entry)
            self._read_up_to(self._log.length_from(number))
            if is_stored:
                return number
        return None

    def is_by_person(self, image: str) -> bool:
        """Returns whether the decision in effect for this image id is a person's, not feedback."""
        return image in self.standing and not self.entry_of[image].is_feedback

    def feedback(self) -> dict[str, str]:
        """Returns the sender of each label that came from `/feedback`, by image id."""
        entries = ((id, self.entry_of[id]) for id in self.standing)
        return {id: entry.who for id, entry in entries if entry.is_feedback}

    def sample_labels(self) -> dict[str, ImageDecision]:
        """Returns the labels of the server's random sample, by image id and oldest first.

        They measure the server's accuracy. A sender that has never confirmed an answer sends only
        corrections, and would make the accuracy look like zero, so its labels are left out.
        """
        sampled = {
            id: decision
            for id, decision in (self.voided | self.standing).items()
            if decision.sampled_answer is not None and decision.labels is not None
        }
        confirming = {
            self.entry_of[id].who for id, d in sampled.items() if d.labels == d.sampled_answer
        }
        return {
            id: sampled[id]
            for id in sorted(sampled, key=lambda id: self.entry_of[id].number)
            if not self.entry_of[id].is_feedback or self.entry_of[id].who in confirming
        }

    def withdrawn_images(self) -> set[str]:
        """Returns the ids of the images that have had a decision undone or withdrawn."""
        return {d.image for number in self.taken_back for d in self.entries[number].decisions}

    def withdraw(self, sender: str, who: str) -> int:
        """Withdraws every decision by `sender` so far. Returns the number of images affected."""
        images: dict[str, set[str]] = collections.defaultdict(set)
        for number, entry in self.entries.items():
            if entry.decisions and number not in self.taken_back:
                images[entry.who].update(decision.image for decision in entry.decisions)
        if sender not in images:
            others = f" There are some by {first_few(sorted(images), 20)}." if images else ""
            raise InputError(f"There are no decisions by {sender!r} to withdraw.{others}")
        self.append_if(lambda: DecisionEntry(who=who, withdraws=sender))
        return len(images[sender])

    def void(self, images: Iterable[str], who: str) -> None:
        """Voids the decisions on these images, so that they are no longer added to datasets."""
        if ids := sorted(images):
            self.append_if(lambda: DecisionEntry(who=who, voids=ids))

    def save_snapshot(self) -> None:
        """Caches the entries in one table, if enough are new, so that a long log opens quickly."""
        if self._with_feedback and self._length - self._in_snapshot >= _SNAPSHOT_EVERY:
            rows = (
                _SnapshotRow(number, int(entry.is_feedback), entry.model_dump_json())
                for number, entry in self.entries.items()
            )
            store.write_table(self.root, SNAPSHOT_FILE, store.table_of_rows(_SnapshotRow, rows))
            self._in_snapshot = self._length

    def _read_snapshot(self) -> int:
        """Loads the snapshot. Returns its last entry's number, or 0 if none matches this log."""
        with contextlib.suppress(DamagedError, pydantic.ValidationError):  # It is only a cache.
            entries, row = [], None
            with machine.gc_disabled():
                for row in store.read_rows(self.root, SNAPSHOT_FILE, _SnapshotRow):
                    if self._with_feedback or not row.is_feedback:
                        entries.append(DecisionEntry.model_validate_json(row.json))
            if row and self._log.read(row.number).model_dump_json() == row.json:
                self._add(entries)
                return row.number
        return 0

    def _read_up_to(self, length: int) -> None:
        numbers = range(self._length + 1, length + 1)
        self._add(
            [
                entry
                for entry in storage.overlapped(self.root, self._log.read, numbers)
                if isinstance(entry, DecisionEntry)
                and (self._with_feedback or not entry.is_feedback)
            ]
        )
        self._length += len(numbers)

    def _add(self, new: list[DecisionEntry]) -> None:
        taken_back_before = len(self.taken_back)
        for entry in new:
            if entry.undoes in self.entries:
                self.taken_back.setdefault(entry.undoes, entry.time)
            if entry.withdraws is not None:
                for number, earlier in self.entries.items():
                    if earlier.who == entry.withdraws and earlier.decisions:
                        self.taken_back.setdefault(number, entry.time)
            self.entries[entry.number], self.project = entry, entry.project or self.project
        if len(self.taken_back) > taken_back_before:  # Earlier decisions may apply again.
            new = [entry for entry in self.entries.values() if entry.number not in self.taken_back]
            self.standing, self.voided, self.entry_of = {}, {}, {}
        for entry in new:
            for id in self.standing.keys() & entry.voids:
                self.voided[id] = self.standing.pop(id)
            for decision in entry.decisions:
                if not (entry.is_feedback and self.is_by_person(decision.image)):
                    self.standing[decision.image], self.entry_of[decision.image] = decision, entry
