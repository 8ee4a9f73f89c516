"""Stores the served images that are worth reviewing, and gives each answer an id."""

import collections
import contextlib
import hmac
import logging
import queue
import re
import secrets
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardline import storage
from shardline.base.errors import first_line
from shardline.datasets import splits
from shardline.imaging import decoding, metadata
from shardline.records import logs, store
from shardline.records.base import now
from shardline.records.models import Description
from shardline.records.reviews import ANSWER_KEY_FILE, CAPTURED, Captured
from shardline.registry import captures
from shardline.serving.protocol import Refusal
from shardline.serving.recent import RecentSample
from shardline.table import filenames
from shardline.table.examples import md5_of
from shardline.table.forgotten import Forgotten

SAMPLED = 0.02
"""The share of all served images that is kept as a random sample."""

_WAITING_BYTES = 64 << 20
"""The most bytes of images that may wait to be written. Further images are dropped."""
_RECENT_BYTES = 128 << 20
"""The memory for the latest images, which can get feedback even if they were not stored."""
_OVERHEAD_BYTES = 2000
_SHARE_FOR_THE_GATE = 0.2
"""The largest share of `--capture-mb` that the sample of recent images may take."""
_FINISH_SECONDS = 10
_LISTED_EVERY = 600
"""Seconds between listings of the captured files, as other servers may write to the same root."""
_ANSWER_ID = re.compile(r"([0-9a-f]{32})-([0-9a-f]{8})[0-9a-f]*")
"""Matches an answer id: an image's id, a random part, and then the signature of both."""

_log = logging.getLogger("shardline")


def _answer_key(root: str) -> bytes:
    """Returns the secret that all servers of a root share, so that ids outlast a restart."""
    path, new = storage.join(root, ANSWER_KEY_FILE), secrets.token_hex(32).encode()
    with contextlib.suppress(OSError):  # It is there already, or the root cannot be written.
        storage.create(path, new)
    with contextlib.suppress(OSError):
        return storage.read(path) or new
    return new


class _Served(NamedTuple):
    record: Captured
    data: bytes
    model: Description
    is_drawn: bool
    """Whether the image was drawn for the sample of recent images."""

    def private_copy(self) -> bytes:
        return metadata.private_copy(self.data, self.record.image, self.model.preprocessing)


class Capture:
    """Stores served images in a root. Thread-safe.

    A background thread does the writing, so that a slow or failing root affects no answer.
    """

    def __init__(self, root: str, most_bytes: int) -> None:
        for_the_gate = round(_SHARE_FOR_THE_GATE * most_bytes)
        self.root, self._room_bytes, self.dropped = root, most_bytes - for_the_gate, 0
        self._sample, self._key = RecentSample(root, for_the_gate), _answer_key(root)
        self.most_bytes = most_bytes
        self._forgotten = 0, Forgotten()
        """The length of the root's log of erasures, and what it held then."""
        self._lock = threading.Lock()
        self._recent = collections.OrderedDict[str, _Served]()
        self._waiting = queue.SimpleQueue[_Served]()
        self._recent_bytes = self._waiting_bytes = self._stored_bytes = 0
        self._stored = collections.OrderedDict[str, dict[str, int]]()
        """The sizes of each stored image's files by name, the oldest image first."""
        threading.Thread(target=self._write_for_ever, daemon=True).start()

    def offer(self, data: bytes, name: str, row: Mapping[str, Any], model: Description) -> str:
        """Queues an image for storing if it needs review or is sampled. Returns its answer id.

        `row` is the image's row of the reply, from `protocol.row`.
        """
        image = md5_of(data := decoding.without_patient_tags(data))
        record = Captured(
            request=self._signed_id(image, secrets.token_hex(4)),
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
            is_drawn = self._sample.is_drawn(row["label"], len(model.classes))
            self._recent[image] = served = _Served(record, data, model, is_drawn)
            self._recent.move_to_end(image)
            while self._recent_bytes > _RECENT_BYTES:
                self._recent_bytes -= (
                    len(self._recent.popitem(last=False)[1].data) + _OVERHEAD_BYTES
                )
            if record.reason or record.is_sample or is_drawn:
                if self._waiting_bytes > _WAITING_BYTES:
                    self.dropped += 1
                else:
                    self._waiting_bytes += size
                    self._waiting.put(served)
        return record.request

    def finish(self) -> None:
        """Waits a few seconds at most for the images that are still to be written."""
        deadline = time.monotonic() + _FINISH_SECONDS
        while self._waiting_bytes and time.monotonic() < deadline:
            time.sleep(0.02)

    def _write_for_ever(self) -> None:
        listed_at, complaint = -float(_LISTED_EVERY), ""
        while True:
            record, data, model, is_drawn = served = self._waiting.get()
            try:
                is_wanted = not self.is_forgotten(record.image)
                if is_wanted and (record.reason or record.is_sample):
                    if not self._stored or time.monotonic() - listed_at > _LISTED_EVERY:
                        self._list()
                        listed_at = time.monotonic()
                    self._write(served)
                if is_wanted and is_drawn:
                    self._sample.write(record, data, model)
            except Exception as error:  # noqa: BLE001 - Nothing that a root does may stop serving.
                self.dropped += 1
                if complaint != (complaint := getattr(error, "strerror", "") or first_line(error)):
                    _log.error("Images are not being captured: %s", complaint)
            with self._lock:
                self._waiting_bytes -= len(data) + _OVERHEAD_BYTES

    def _list(self) -> None:
        self._stored.clear()
        for image, file in sorted(captures.own_files(self.root), key=lambda pair: pair[1].modified):
            self._stored.setdefault(image, {})[file.name] = file.size
        self._stored_bytes = sum(sum(sizes.values()) for sizes in self._stored.values())

    def is_forgotten(self, image: str) -> bool:
        """Returns whether `forget` has erased an image, so that it must not be stored again."""
        known, forgotten = self._forgotten
        if (length := logs.erasures(self.root).length_from(known)) > known:
            self._forgotten = length, (forgotten := Forgotten.read(self.root))
        return image in forgotten

    def _write(self, served: _Served) -> None:
        record, note = served.record, f"{served.record.image}.json"
        if note in self._stored.get(record.image, ()):
            return
        name = record.image + filenames.extension_for(data := served.private_copy())
        sizes = {note: _OVERHEAD_BYTES, name: len(data)}
        if sum(sizes.values()) > self._room_bytes:
            return
        while self._stored and self._stored_bytes + sum(sizes.values()) > self._room_bytes:
            for old, size in self._stored.popitem(last=False)[1].items():
                storage.delete(storage.join(self.root, CAPTURED, old))
                self._stored_bytes -= size
        storage.write(storage.join(self.root, CAPTURED, name), data)
        store.write(self.root, f"{CAPTURED}/{note}", record.replace(file=f"{CAPTURED}/{name}"))
        self._stored[record.image] = sizes
        self._stored_bytes += sum(sizes.values())

    def _signed_id(self, image: str, random_part: str) -> str:
        start = f"{image}-{random_part}"
        return start + hmac.digest(self._key, start.encode(), "sha256")[:12].hex()

    def image_of(self, answer_id: str) -> tuple[Captured, bytes]:
        """Returns the record of an answer's image, and the image without its metadata.

        Raises a 404 Refusal if the id was never issued, or if the image is no longer kept.
        """
        if match := _ANSWER_ID.fullmatch(answer_id):
            recent, stored = self._recent.get(match[1]), captures.find(self.root, match[1])
            given = self._signed_id(*match.groups()), stored.request if stored else ""
            is_issued = any(hmac.compare_digest(answer_id, id) for id in given)
            if is_issued and not self.is_forgotten(match[1]):
                if recent:
                    return recent.record, recent.private_copy()
                with contextlib.suppress(FileNotFoundError):
                    if stored:
                        return stored, storage.read(storage.join(self.root, stored.file))
        raise Refusal(
            404,
            "No answer has that id, or its image is no longer kept. Send it again, for a new id.",
        )
