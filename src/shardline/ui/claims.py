"""Tracks which waiting images are on whose screen, so that two reviewers get different ones."""

import contextlib
import secrets
import time
from collections.abc import Iterable

from shardline import storage
from shardline.base.errors import DamagedError
from shardline.records import store
from shardline.records.reviews import CLAIMS, Claim, ClaimList

_LAPSES_AFTER, _SHARED_FOR = 15, 90
"""Seconds for which a claim outlasts its page's last request, and its server's last write."""


class Claims:
    """The claims of this server's browsers, and of those of other servers on the same root."""

    def __init__(self, root: str) -> None:
        self._root, self._file = root, f"{CLAIMS}/{secrets.token_hex(8)}.json"
        self._own: dict[str, tuple[float, Claim]] = {}
        self._others: list[Claim] = []
        self._written: tuple[float, list[Claim]] = 0, []

    def hold(self, browser: str, who: str, ids: Iterable[str]) -> None:
        """Records the images that a browser shows, in place of those that it showed before."""
        self._own[browser] = time.monotonic(), Claim(who=who, images=sorted(ids))

    def of_others(self, browser: str) -> dict[str, str]:
        """Returns by image id who has it on their screen, apart from this browser."""
        claims = [*self._others, *(claim for at, claim in self._live().items() if at != browser)]
        return {id: claim.who for claim in claims for id in claim.images}

    def _live(self) -> dict[str, Claim]:
        since = time.monotonic() - _LAPSES_AFTER
        return {at: c for at, (seen, c) in list(self._own.items()) if seen > since and c.images}

    def exchange(self) -> None:
        """Writes this server's claims into the root, and reads those of the other servers."""
        own, (written_at, written), now = list(self._live().values()), self._written, time.time()
        with contextlib.suppress(PermissionError):  # The root may be read-only.
            if own and (own != written or now - written_at > _SHARED_FOR / 3):
                store.write(self._root, self._file, ClaimList(claims=own))
                self._written = now, own
            elif written and not own:
                self.release()
        others = []
        for file in storage.files(storage.join(self._root, CLAIMS)):
            if (
                name := f"{CLAIMS}/{file.name}"
            ) != self._file and now - file.modified < _SHARED_FOR:
                with contextlib.suppress(DamagedError):
                    others += store.read(self._root, name, ClaimList).claims
        self._others = others

    def release(self) -> None:
        """Takes this server's claims out of the root."""
        if self._written[1]:
            storage.delete(storage.join(self._root, self._file))
            self._written = 0, []
