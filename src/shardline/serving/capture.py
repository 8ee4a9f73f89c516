"""Keeps the served images that are worth a person's time, and takes their true labels."""

import collections
import contextlib
import logging
import queue
import re
import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from shardline import storage
from shardline.base.errors import DamagedError, first_few, first_line
from shardline.datasets import decisions, splits
from shardline.records import store
from shardline.records.base import now
from shardline.records.logs import DecisionEntry
from shardline.records.reviews import CAPTURED, Captured, ImageDecision, Names
from shardline.serving.protocol import Refusal
from shardline.table import filenames
from shardline.table.examples import content_id

SAMPLED = 0.02
"""The share of all images that is kept by lot."""

_WAITING_BYTES = 64 << 20
"""Of images that are still to be written. While a store is slow, further ones are not kept."""
_RECENT_BYTES = 128 << 20
"""Of the latest images, which can get a true label though they were not kept."""
_OVERHEAD_BYTES = 2000
_LISTED_EVERY = 600
"""Seconds. Other servers may write to the same root."""
_OURS = re.compile(r"([0-9a-f]{32})\.\w+")

_log = logging.getLogger("shardline")


def own_files(root: str) -> Iterator[tuple[str, storage.FileInfo]]:
    """Each captured image's id, with its file and with its record's."""
    for file in storage.files(storage.join(root, CAPTURED)):
        if match := _OURS.fullmatch(file.name):
            yield match[1], file


def find(root: str, image: str) -> Captured | None:
    """None if it was never kept, has made room for another, or is damaged."""
    with contextlib.suppress(DamagedError):
        return store.read(root, f"{CAPTURED}/{image}.json", Captured)
    return None


class Capture:
    """A thread of its own writes, so that no answer waits for the root or fails with it."""

    def __init__(self, root: str, most_bytes: int) -> None:
        self.root, self._most_bytes, self.dropped = root, most_bytes, 0
        self._lock, self._deciding = threading.Lock(), threading.Lock()
        self._recent = collections.OrderedDict[str, tuple[Captured, bytes]]()
        self._waiting = queue.SimpleQueue[tuple[Captured, bytes]]()
        self._recent_bytes = self._waiting_bytes = self._stored_bytes = 0
        self._stored = collections.OrderedDict[str, dict[str, int]]()
        """Oldest first: for each image, the sizes of its files by name."""
        self._decisions: decisions.Decisions | None = None
        threading.Thread(target=self._write_for_ever, daemon=True).start()

    def offer(self, data: bytes, name: str, row: Mapping[str, Any]) -> str:
        """For an image and its row of a reply. Returns the answer's id."""
        image = content_id(data)
        record = Captured(
            request=f"{image}-{secrets.token_hex(4)}",
            image=image,
            file="",
            name=filenames.printable(name)[-200:],
            time=now(),
            model=row["model"],
            answer=sorted(row.get("labels", [row["label"]])),
            confidence=row["confidence"],
            reason=row["reason"],
            is_sample=splits.position(f"sample {image}") < SAMPLED,
        )
        size = len(data) + _OVERHEAD_BYTES
        with self._lock:
            self._recent_bytes += 0 if image in self._recent else size
            self._recent[image] = record, data
            self._recent.move_to_end(image)
            while self._recent_bytes > _RECENT_BYTES:
                self._recent_bytes -= len(self._recent.popitem(last=False)[1][1]) + _OVERHEAD_BYTES
            if record.reason or record.is_sample:
                if self._waiting_bytes > _WAITING_BYTES:
                    self.dropped += 1
                else:
                    self._waiting_bytes += size
                    self._waiting.put((record, data))
        return record.request

    def _write_for_ever(self) -> None:
        listed_at, complaint = -float(_LISTED_EVERY), ""
        while True:
            record, data = self._waiting.get()
            try:
                if not self._stored or time.monotonic() - listed_at > _LISTED_EVERY:
                    self._list()
                    listed_at = time.monotonic()
                self._write(record, data)
            except Exception as error:  # noqa: BLE001 - Nothing that a root does may stop serving.
                self.dropped += 1
                if complaint != (complaint := getattr(error, "strerror", "") or first_line(error)):
                    _log.error("Images are not being captured: %s", complaint)
            with self._lock:
                self._waiting_bytes -= len(data) + _OVERHEAD_BYTES

    def _list(self) -> None:
        self._stored.clear()
        for image, file in sorted(own_files(self.root), key=lambda pair: pair[1].modified):
            self._stored.setdefault(image, {})[file.name] = file.size
        self._stored_bytes = sum(sum(sizes.values()) for sizes in self._stored.values())

    def _write(self, record: Captured, data: bytes) -> None:
        name, note = record.image + filenames.ending_for(data), f"{record.image}.json"
        sizes = {note: _OVERHEAD_BYTES, name: len(data)}
        if note in self._stored.get(record.image, ()) or sum(sizes.values()) > self._most_bytes:
            return
        while self._stored and self._stored_bytes + sum(sizes.values()) > self._most_bytes:
            for old, size in self._stored.popitem(last=False)[1].items():
                storage.delete(storage.join(self.root, CAPTURED, old))
                self._stored_bytes -= size
        storage.write(storage.join(self.root, CAPTURED, name), data)
        store.write(self.root, f"{CAPTURED}/{note}", record.replace(file=f"{CAPTURED}/{name}"))
        self._stored[record.image] = sizes
        self._stored_bytes += sum(sizes.values())

    def label(self, request: str, labels: Names, classes: list[str], who: str) -> None:
        """Logs the true label of an earlier answer's image. Only a person makes a new class."""
        if unknown := set(labels) - set(classes):
            raise Refusal(
                400, f"There is no class {first_few(unknown)}; `shardline review` makes one."
            )
        record, data = self._image_of(request)
        with self._deciding:
            log = self._decisions = self._decisions or decisions.Decisions(self.root)
            log.refresh()
            earlier = log.standing.get(record.image)
            decision = ImageDecision(
                image=record.image,
                path=record.name or record.request,
                labels=sorted(set(labels)),
                source=earlier.source if earlier else None,
                file=decisions.keep(self.root, data),
                size=len(data),
                sampled_answer=record.answer if record.is_sample else None,
            )
            if decision != earlier:
                log.append(DecisionEntry(who=who, decisions=[decision]))

    def _image_of(self, request: str) -> tuple[Captured, bytes]:
        image = request.partition("-")[0]
        if recent := self._recent.get(image):
            return recent
        if _OURS.fullmatch(f"{image}.json") and (record := find(self.root, image)):
            with contextlib.suppress(FileNotFoundError):
                return record, storage.read(storage.join(self.root, record.file))
        raise Refusal(404, "The image of that id is no longer kept. Send it again, for a new id.")
