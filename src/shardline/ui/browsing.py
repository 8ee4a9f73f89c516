"""Selects and orders the images of the screen "Images", from the filters in its address."""

import json
from typing import Any

import numpy as np
import pyarrow.compute as pc
import pydantic

from shardline.base.errors import InputError
from shardline.evaluation import confusions
from shardline.records.datasets import SPLITS
from shardline.registry import journal
from shardline.review import search
from shardline.review.session import ReviewSession
from shardline.table import columnar
from shardline.table.columnar import Coded, Mask, Rows
from shardline.ui import runs
from shardline.ui.workspace import Snapshot

_MOST_SLICE_VALUES = 300


class Filters(pydantic.BaseModel):
    """What to show. An empty filter lets every image through."""

    label: str = ""
    split: str = ""
    slice: str = ""
    """A column and a value, as a JSON list."""
    name: str = ""
    words: str = ""
    run: str = ""
    """With this, only the test images of a run in which `true` was taken for `predicted`."""
    true: str = ""
    predicted: str = ""
    decision: int = 0
    """With this, only the images of an entry of the decision log."""


def choices(session: ReviewSession) -> dict[str, Any]:
    """Returns the options of the filters."""
    values = {c: session.labelled.coded(c).counts() for c in session.labelled.user_columns}
    slices = {
        column: {json.dumps([column, value]): value for value in sorted(counts)}
        for column, counts in values.items()
        if 1 < len(counts) <= _MOST_SLICE_VALUES
    }
    return {"classes": session.classes(), "splits": SPLITS, "slices": slices}


def select(now: Snapshot, filters: Filters, like: list[str]) -> tuple[Rows, str]:
    """Returns the rows of the session's labelled images to show, and a note on any left out."""
    session, images, note = now.session, now.session.labelled, ""
    is_shown = np.ones(len(images), bool)
    if filters.label:
        labels = _labels_after_review(session)
        having = (v for v in labels.values if v and filters.label in session.task.names(v))
        is_shown &= labels.where(*having)
    if filters.split:
        is_shown &= images.where("split", filters.split)
    if filters.slice:
        column, value = pydantic.TypeAdapter(tuple[str, str]).validate_json(filters.slice)
        is_shown &= column in images.user_columns and images.where(column, value)
    if name := filters.name.strip():
        is_shown &= np.asarray(pc.match_substring(images.columns["path"], name, ignore_case=True))
    if filters.run:
        is_in_cell, note = _in_cell(session, filters)
        is_shown &= is_in_cell
    rows = np.flatnonzero(is_shown)
    if like:
        scores, work = search.by_likeness(session, like)[rows], session.complete_known
    elif words := filters.words.strip():
        scores, work = now.words.scores(words)[rows], now.words.fill
    else:
        return rows, note
    if missing := int(np.isnan(scores).sum()):
        state = "are still being looked at" if now.in_background(work) else "cannot be searched"
        note = f"{missing:,} images {state}. {note}"
    return rows[np.argsort(-scores, stable=True)[: len(rows) - missing]], note


def _labels_after_review(session: ReviewSession) -> Coded:
    """Returns the labels that the next run will use; empty for an image that is left out."""
    decided, images = session.reviewed(), session.labelled
    rows = columnar.positions(images.digests("id"), columnar.parse_ids(list(decided)))
    labels = ["" if d.labels is None else session.task.label_of(d.labels) for d in decided.values()]
    texts = [label for label, row in zip(labels, rows, strict=True) if row >= 0]
    return images.only("label").with_text("label", rows[rows >= 0], texts).coded("label")


def _in_cell(session: ReviewSession, filters: Filters) -> tuple[Mask, str]:
    """Marks the images of one cell of a run's confusion matrix, and counts those that are gone."""
    run = journal.find(session.root, filters.run) if journal.is_valid_id(filters.run) else None
    if not (result := run and run.result(journal.EVALUATE)):
        raise InputError(f"There is no evaluation in a run {filters.run!r}.")
    named, cell = set(result.confusion.labels), (filters.true, filters.predicted)

    def is_in_cell(*answer: str) -> bool:
        if not named:
            return cell in confusions.pairs(session.task, *answer)
        rest = result.confusion.labels[-1]  # It stands for the classes that have no row.
        return cell == tuple(name if name in named else rest for name in answer)

    ids = [id for id, *answer in runs.predictions(session.root, result) if is_in_cell(*answer)]
    rows = columnar.positions(session.labelled.digests("id"), columnar.parse_ids(ids))
    gone = int((rows < 0).sum())
    note = f"{gone:,} more are not in today's dataset." if gone else ""
    return np.isin(np.arange(len(session.labelled)), rows), note
