"""Logs the true labels that clients send to `/feedback` for earlier answers."""

import contextlib
import math
import threading
import time

import numpy as np

from shardline.base.errors import DamagedError, first_few
from shardline.datasets import dataset as datasets
from shardline.datasets import decisions
from shardline.datasets.decision_log import Decisions
from shardline.records import layout
from shardline.records.logs import DecisionEntry
from shardline.records.reviews import KEPT, ImageDecision, Names
from shardline.registry import captures
from shardline.serving.capture import Capture
from shardline.serving.protocol import Refusal
from shardline.table import columnar

_LISTED_EVERY = 600
"""Seconds between listings of the kept images, which other servers and pruning change too."""
_IN_SOURCE = "The source has this image, and feedback does not overrule the source."
_REVIEWED = "A person has decided on this image, and feedback does not overrule a person."


class Feedback:
    """Appends clients' labels to the decision log of the root that is served. Thread-safe."""

    def __init__(self, capture: Capture) -> None:
        self._capture, self._root, self._lock = capture, capture.root, threading.Lock()
        self._log: Decisions | None = None
        self._sizes: dict[str, int] = {}
        """The size of each image that the root keeps only because of feedback, by id."""
        self._kept_bytes, self._listed_at = 0, -math.inf
        self._datasets_read: set[str] = set()
        self._source_ids = np.empty(0, "S16")
        """The sorted ids of the source's images, in every dataset that this server has read."""
        threading.Thread(target=self._read_ahead, daemon=True).start()

    def save(self, answer_id: str, labels: Names, classes: list[str], who: str) -> str | None:
        """Logs the true labels of an answer's image. Returns why not, if they would not count.

        `classes` are those of the served model. Only a person can make a new class.
        """
        if unknown := set(labels) - set(classes):
            raise Refusal(
                400, f"There is no class {first_few(unknown)}; `shardline review` makes one."
            )
        record, data = self._capture.image_of(answer_id)
        with self._lock:
            log = self._up_to_date_log()
            if columnar.positions(self._source_ids, columnar.parse_ids([record.image]))[0] >= 0:
                return _IN_SOURCE

            def entry() -> DecisionEntry | None:
                if log.is_by_person(record.image):
                    return None
                self._take_room(log, record.image, len(data))
                decision = ImageDecision(
                    image=record.image,
                    path=record.name or record.image,
                    labels=sorted(set(labels)),
                    source=None,
                    file=decisions.keep(self._root, data),
                    size=len(data),
                    sampled_answer=record.answer if record.is_sample else None,
                )
                return DecisionEntry(who=who, is_feedback=True, decisions=[decision])

            return None if log.append_if(entry) else _REVIEWED

    def _take_room(self, log: Decisions, image: str, size: int) -> None:
        """Counts an image towards `--capture-mb`, or raises a 507 Refusal if that is used up.

        These may be the only copies of labelled images, so none is evicted to make room.
        """
        if time.monotonic() - self._listed_at > _LISTED_EVERY:
            kept = captures.own_files(self._root, KEPT)
            self._sizes = {id: file.size for id, file in kept if not log.is_by_person(id)}
            self._kept_bytes, self._listed_at = sum(self._sizes.values()), time.monotonic()
        if image in self._sizes:
            return
        if self._kept_bytes + size > self._capture.most_bytes:
            raise Refusal(
                507,
                "The images from feedback fill --capture-mb, so this one was not saved. Start the "
                "server with a larger --capture-mb.",
            )
        self._sizes[image] = size
        self._kept_bytes += size

    def _read_ahead(self) -> None:
        """Reads the log and the datasets early, so that the first feedback need not wait.

        If this fails, the first feedback request reports the cause.
        """
        with self._lock, contextlib.suppress(Exception):
            self._up_to_date_log()

    def _up_to_date_log(self) -> Decisions:
        """Returns the log, and reads the images of any dataset that is new."""
        for id in set(layout.stored_ids(self._root, "dataset")) - self._datasets_read:
            # One that is still being written is tried again. The scan applies the same rule.
            with contextlib.suppress(DamagedError):
                if (dataset := datasets.read(self._root, id)).classes:
                    found = decisions.ids_from_source(dataset.index())
                    self._source_ids = np.union1d(self._source_ids, found)
                self._datasets_read.add(id)
        self._log = self._log or Decisions(self._root, with_feedback=False)
        return self._log
