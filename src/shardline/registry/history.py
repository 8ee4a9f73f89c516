"""Lists a root's runs without reading each of them again, and writes the page that indexes them."""

import contextlib
import time
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from shardline import storage
from shardline.base import machine
from shardline.base.errors import DamagedError, ShardlineError
from shardline.records import store
from shardline.records.base import seconds_of
from shardline.records.runs import RunRow, RunRows
from shardline.registry import champion, journal, outcomes

CACHE_FILE, INDEX_FILE = "cache/history.json", "index.html"
_OUR_PAGE = b'<meta name="generator" content="Shardline">'
_WEAKEST, _INDEXED = 10, 1000
_RETRIED_WITHIN = timedelta(days=7)


def rows(root: str, known: Iterable[RunRow] | None = None) -> list[RunRow]:
    """Returns a row for each run, oldest first. `known` is an earlier result, to save reading."""
    ended = {row.id: row for row in (_cached(root) if known is None else known) if _has_ended(row)}
    ids = storage.children(storage.join(root, "runs"))
    new = machine.in_threads(lambda id: _read_row(root, id), set(ids) - ended.keys(), 8)
    found = [*(ended[id] for id in ids if id in ended), *filter(None, new)]
    return sorted(found, key=lambda row: (row.number, row.started, row.id))


def recent_runs(root: str, days: float = 0, count: int = 0) -> list[journal.StoredRun]:
    """Returns the runs of the last `days`, the last `count`, and all that may not have ended.

    The others are not read.
    """
    ended, cutoff = _cached(root), time.time() - days * 86_400
    old = {
        row.id for row in ended[: max(0, len(ended) - count)] if seconds_of(row.started) < cutoff
    }
    return journal.in_order(root, set(storage.children(storage.join(root, "runs"))) - old)


def _cached(root: str) -> list[RunRow]:
    with contextlib.suppress(DamagedError):
        return store.read(root, CACHE_FILE, RunRows).rows
    return []


def _has_ended(row: RunRow) -> bool:
    """Returns whether a run can no longer change. A platform may retry one that has failed."""
    age = datetime.now(UTC) - datetime.fromisoformat(row.started)
    return row.status in (*outcomes.FINISHED, "done") or age > _RETRIED_WITHIN


def _read_row(root: str, id: str) -> RunRow | None:
    if not (run := journal.find(root, id)):
        return None
    ended = outcomes.summary(run)
    result, is_own = ended.evaluation, ended.status != "unchanged"
    scores = result.per_class.items() if result and result.names_classes else ()
    lowest = sorted((row.score, name) for name, row in scores if row.count)[:_WEAKEST]
    files = storage.children(storage.join(root, "runs", id))
    return RunRow(
        id=id,
        number=run.request.number,
        command=ended.command,
        status=ended.status,
        reason=ended.reason.partition("\n")[0],
        started=ended.started,
        model=(used := ended.training or result) and used.model,
        model_name=ended.model_name,
        images=ended.dataset and ended.dataset.counts.written,
        changes=ended.dataset.changes if ended.dataset and is_own else {},
        score=result and result.headline,
        weakest={name: round(score, 4) for score, name in lowest},
        reports=sorted(name for name in files if name.endswith(".html")),
    )


def update_index(root: str, for_run: str = "") -> None:
    """Calls `write_index`, unless the index already shows how the run `for_run` has ended.

    If the root is damaged or read-only, the index is left to the next run.
    """
    with contextlib.suppress(OSError, ShardlineError):
        if not (for_run and any(row.id == for_run for row in _cached(root))):
            write_index(root)


def write_index(root: str) -> None:
    """Writes the root's `index.html`, unless the user has a file of that name there."""
    from shardline.base import pages  # The install for serving lacks Jinja.

    runs, path = rows(root), storage.join(root, INDEX_FILE)
    if not storage.exists(path) or _OUR_PAGE in storage.read(path):
        shown, model = runs[::-1][:_INDEXED], champion.current(root).model
        storage.write(path, pages.render("index.html", runs=shown, count=len(runs), champion=model))
    store.write(root, CACHE_FILE, RunRows(rows=list(filter(_has_ended, runs))))
