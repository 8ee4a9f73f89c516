"""Answers the requests of the grid of images, which both "Review" and "Images" show."""

import collections
import itertools
from typing import Annotated, Any, get_args

import pydantic

from shardline.base import machine
from shardline.review import deciding
from shardline.review.items import Item, Queue
from shardline.review.session import ReviewSession
from shardline.ui import browsing
from shardline.ui.browsing import Filters
from shardline.ui.workspace import Workspace

_PER_PAGE, _ENTRIES_PER_PAGE, _PICTURES_PER_ENTRY = 48, 30, 6


class Asked(pydantic.BaseModel):
    """The JSON body of a request from the grid. Each action reads only some of the fields."""

    who: Annotated[str, pydantic.Field(max_length=200)] = ""
    browser: Annotated[str, pydantic.Field(max_length=64)] = ""
    """A random name by which the server tells reviewers apart."""
    filters: Filters | None = None
    """If given, the grid shows the dataset and not a queue."""
    queue: Queue | None = None
    only: list[str] | None = None
    """If given, only the images with these suggested labels are shown."""
    like: list[str] = []
    offset: pydantic.NonNegativeInt = 0
    shares: bool = False
    """Whether to include the images that another reviewer has on their screen."""
    shown: list[str] | None = None
    """If given, the page keeps these images, and only wants news of them and the counts."""
    labels: dict[str, list[str] | None] = {}
    seen: dict[str, int] = {}
    entry: int = 0


class Grid:
    """The grid's actions, and the history of the decisions that it saves."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._alike: dict[str, tuple[list[str], list[str]]] = {}
        """By browser, its last search among the waiting images, and the result."""
        self._passed: dict[str, set[str]] = {}
        """By browser, the images on its page and on the pages before."""

    def view(self, asked: Asked) -> dict[str, Any]:
        """Returns a page of images, with the counts and the classes that the screen shows."""
        session = self._workspace.now.session
        with session.lock:
            session.log.refresh()
        page = self._of_queue(asked) if asked.filters is None else self._of_dataset(asked)
        items: list[Item] = page["items"]
        ids = [item.id for item in items] if asked.shown is None else asked.shown
        if asked.filters is None:
            self._workspace.claims.hold(asked.browser, asked.who or machine.user(), ids)
        return page | {
            "hasLists": session.task.is_multi_label,
            "model": session.model and session.model.id,
            "classes": session.classes(),
            "perPage": _PER_PAGE,
            "items": list(map(_as_json, items)),
            "decided": _decided(session, ids),
            "problems": len(session.problems),
            "firstProblems": session.problems[:3],
        }

    def _of_queue(self, asked: Asked) -> dict[str, Any]:
        now = self._workspace.now
        session, waiting, notes = now.session, now.session.waiting(), []
        counts = collections.Counter(item.queue for item in waiting)
        queues = {name: counts[name] for name in get_args(Queue)}
        queue = asked.queue or next((name for name in queues if queues[name]), None)
        if asked.like:
            like, ranked = self._alike.get(asked.browser, ([], []))
            if like != asked.like:
                self._alike[asked.browser] = (
                    asked.like,
                    (ranked := now.alike.most_alike(asked.like)),
                )
            by_id = {item.id: item for item in waiting}
            items = [by_id[id] for id in ranked if id in by_id]
            if missing := len(waiting) - len(items):
                notes.append(f"{missing:,} newer images were not searched.")
        else:
            self._alike.pop(asked.browser, None)
            items = [item for item in waiting if item.queue == queue]
        suggestions = collections.Counter(tuple(item.suggested) for item in items)
        if asked.only is not None:
            items = [item for item in items if item.suggested == asked.only]
        claimed = {} if asked.shares else self._workspace.claims.of_others(asked.browser)
        others = collections.Counter(claimed[item.id] for item in items if item.id in claimed)
        items = [item for item in items if item.id not in claimed]
        offset = _offset(asked, len(items))
        if asked.shown is None:
            self._passed[asked.browser] = {item.id for item in items[: offset + _PER_PAGE]}
        session.on_screen = set().union(*list(self._passed.values()))
        if session.still_to_come:
            notes.append(f"{session.still_to_come:,} more are being looked at.")
        return {
            "queues": queues,
            "queue": queue,
            "suggestions": sorted(suggestions.items()),
            "others": others,
            "count": len(items),
            "offset": offset,
            "items": items[offset : offset + _PER_PAGE],
            "note": " ".join(notes),
        }

    def _of_dataset(self, asked: Asked) -> dict[str, Any]:
        assert asked.filters
        now = self._workspace.now
        session, note = now.session, ""
        if number := asked.filters.decision:
            ids = [decision.image for decision in session.log.entries[number].decisions]
            count, offset = len(ids), _offset(asked, len(ids))
            ids = [id for id in ids[offset : offset + _PER_PAGE] if session.has_image(id)]
        else:
            rows, note = browsing.select(now, asked.filters, asked.like)
            count, offset = len(rows), _offset(asked, len(rows))
            ids = session.labelled.only("id").take(rows[offset : offset + _PER_PAGE]).values("id")
        items = [session.labelled_item(id) for id in ids if asked.shown is None]
        return {"count": count, "offset": offset, "items": items, "note": note}

    def decide(self, asked: Asked) -> dict[str, Any]:
        """Saves labels. Returns their log entry, and why any image was skipped."""
        session, labels, evicted = self._workspace.now.session, [], {}
        classes = session.classes()
        for id, names in asked.labels.items():
            checked = (
                None if names is None else deciding.checked_labels(session.task, names, classes)
            )
            try:
                labels.append((self._workspace.item(id), checked))
            except KeyError:
                evicted[id] = "it is no longer kept"
        saved = deciding.save(session, asked.who or machine.user(), labels, asked.seen)
        decided = _decided(session, list(asked.labels))
        return {"entry": saved.entry, "skipped": evicted | saved.skipped, "decided": decided}

    def undo(self, asked: Asked) -> dict[str, Any]:
        """Takes back a log entry, and returns the effect."""
        session = self._workspace.now.session
        undone = deciding.undo(session, asked.who or machine.user(), asked.entry)
        ids = [decision.image for decision in session.log.entries[asked.entry].decisions]
        effect = {"images": undone.images, "overruledBy": undone.overruled_by}
        return effect | {"ids": ids, "decided": _decided(session, ids)}

    def nearest(self, asked: Asked) -> dict[str, Any]:
        """Returns the labelled images that are most like one image."""
        session = self._workspace.now.session
        images = [image for id in asked.like[:1] for image in session.nearest(id)]
        shown = session.task.shown
        return {"items": [{"id": i.id, "path": i.path, "label": shown(i.label)} for i in images]}

    def history(self, who: str, page: int) -> dict[str, Any]:
        """Returns what `decisions.html` shows: the log's entries, the newest first."""
        session, log = self._workspace.now.session, self._workspace.now.session.log
        with session.lock:
            log.refresh()
            entries = [entry for entry in reversed(log.entries.values()) if entry.decisions]
            taken_back = set(log.taken_back)
        theirs = [entry for entry in entries if who in ("", entry.who)]
        start = page * _ENTRIES_PER_PAGE
        shown = theirs[start : start + _ENTRIES_PER_PAGE]
        pictured = itertools.chain(*(entry.decisions[:_PICTURES_PER_ENTRY] for entry in shown))
        return {
            "people": collections.Counter(entry.who for entry in entries),
            "who": who,
            "entries": shown,
            "pictures": _PICTURES_PER_ENTRY,
            "readable": {d.image for d in pictured if session.has_image(d.image)},
            "taken_back": taken_back,
            "count": len(theirs),
            "page": page,
            "per_page": _ENTRIES_PER_PAGE,
        }


def _offset(asked: Asked, count: int) -> int:
    """Returns the offset that was asked for, or that of the last page if it is past the end."""
    return asked.offset if asked.offset < count else max(0, count - 1) // _PER_PAGE * _PER_PAGE


def _decided(session: ReviewSession, ids: list[str]) -> dict[str, Any]:
    """Returns by id the decision that a person has made on each of these images, if any."""
    with session.lock:
        entries = {id: session.log.entry_of[id] for id in ids if session.is_reviewed(id)}
        return {
            id: {"labels": session.log.standing[id].labels, "who": entry.who, "entry": entry.number}
            for id, entry in entries.items()
        }


def _as_json(item: Item) -> dict[str, Any]:
    shown = {"id": item.id, "path": item.file.example.path, "note": item.note}
    return shown | {"suggested": item.suggested, "given": item.given, "group": item.group}
