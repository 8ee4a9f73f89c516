"""Keeps what the screens show of a root in memory, and follows the root as it changes."""

import itertools
import threading
import time
from collections.abc import Callable

from shardline.base.errors import first_line
from shardline.datasets.stored_images import RandomAccess
from shardline.records import logs
from shardline.records.logs import ChampionEntry
from shardline.records.runs import RunRow
from shardline.registry import history
from shardline.review.items import Item
from shardline.review.search import WaitingIndex, WordIndex
from shardline.review.session import ReviewSession
from shardline.ui.claims import Claims

_POLL_SECONDS, _SUGGEST_SECONDS = 2, 0.5


class Snapshot:
    """A review session on one dataset and one model, with what is derived from those."""

    def __init__(self, session: ReviewSession) -> None:
        self.session, self.alike, self.words = session, WaitingIndex(session), WordIndex(session)
        self.stored = RandomAccess(session.root)
        self._threads: dict[Callable[[], None], threading.Thread] = {}
        self._embedded: set[str] = set()

    def start(self) -> None:
        """Starts to fill the queues and the search indexes, until the session is closed."""
        self.in_background(self._follow_servers)
        self.in_background(self._follow_decisions)
        self.in_background(self._fill)

    def in_background(self, work: Callable[[], None]) -> bool:
        """Starts some work, unless it has been started before. Returns whether it is going on."""
        thread = threading.Thread(target=self.attempt, args=(work,), daemon=True)
        if self._threads.setdefault(work, thread) is thread:
            thread.start()
        return self._threads[work].is_alive()

    def attempt(self, work: Callable[[], None]) -> None:
        """Does some work. If that fails, the error joins the problems that the page shows."""
        try:
            work()
        except Exception as error:  # noqa: BLE001 - The other work must go on.
            if (problem := first_line(error)) not in self.session.problems:
                self.session.problems.insert(0, problem)

    def _repeat(self, work: Callable[[], None], seconds: float, idle_ratio: float) -> None:
        """Repeats some work, with pauses of at least `idle_ratio` times as long as it takes."""
        while not self.session.is_closed:
            started = time.monotonic()
            self.attempt(work)
            time.sleep(max(seconds, min(60, idle_ratio * (time.monotonic() - started))))

    def _follow_servers(self) -> None:
        self._repeat(self.session.take_in_captured, _POLL_SECONDS, 10)

    def _follow_decisions(self) -> None:
        self._repeat(self.session.update_suggestions, _SUGGEST_SECONDS, 2)

    def _fill(self) -> None:
        self.attempt(self.session.fill)
        if self.words.has_features:
            self.in_background(self.words.fill)
        self._repeat(self._embed_new_images, _SUGGEST_SECONDS, 0.5)

    def _embed_new_images(self) -> None:
        if (ids := set(self.session.items)) - self._embedded:
            self._embedded = ids
            self.session.embed_captured()
            self.alike.catch_up()


class Workspace:
    """A root as the application sees it. Thread-safe."""

    def __init__(self, session: ReviewSession) -> None:
        self.root, self.claims = session.root, Claims(session.root)
        self.now, self._earlier_items = Snapshot(session), dict[str, Item]()
        self._lock = threading.Lock()
        self._runs: list[RunRow] | None = None
        self._champions: list[ChampionEntry] = []
        self._logs = [log(self.root) for log in (logs.champions, logs.datasets, logs.models)]
        self._lengths = [log.length() for log in self._logs]

    def runs(self) -> list[RunRow]:
        """Returns a row for each run, oldest first."""
        with self._lock:
            self._runs = history.rows(self.root, self._runs)
            return self._runs

    def champions(self) -> list[ChampionEntry]:
        """Returns the champion log, oldest first. It reads only the entries that are new."""
        with self._lock:
            log, known = (
                logs.champions(self.root),
                len(self._champions) and self._champions[-1].number,
            )
            length = log.length_from(known) if known else log.length()
            if length > known:
                new = itertools.takewhile(lambda e: e.number > known, log.newest_first(length))
                self._champions = self._champions + list(new)[::-1]
            return self._champions

    def item(self, id: str) -> Item:
        """Returns an image, which a page may have got before the last change of champion."""
        try:
            return self.now.session.item_of(id)
        except KeyError:
            return self._earlier_items[id]

    def follow(self) -> None:
        """Follows the root for ever, and opens it again after each new dataset or champion."""
        self.now.start()
        self.now.attempt(self._read_history)
        while True:
            self.now.attempt(self.claims.exchange)
            self.now.attempt(self._reopen_if_changed)
            time.sleep(_POLL_SECONDS)

    def _read_history(self) -> None:
        self.runs()
        self.champions()

    def _reopen_if_changed(self) -> None:
        lengths = [log.length_from(n) for log, n in zip(self._logs, self._lengths, strict=True)]
        if lengths[0]:  # With a champion, the newest model does not matter.
            lengths[2] = self._lengths[2]
        if lengths != self._lengths:
            (new := Snapshot(self.now.session.reopened())).start()
            self.now.session.is_closed, self._lengths = True, lengths
            self._earlier_items, self.now = self.now.session.items, new
