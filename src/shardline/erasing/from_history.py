"""Erases images from the runs' reports, records and logs, and from the champion log.

Scores and counts stay as they were measured.
"""

import contextlib
import csv
import io
import re
from collections.abc import Callable
from typing import Any

from pydantic import JsonValue

from shardline import storage
from shardline.base import machine
from shardline.base.errors import DamagedError
from shardline.erasing.marked import Marked
from shardline.records import logs, store
from shardline.registry import history, journal
from shardline.registry.journal import StoredRun

_TEXT_FIELDS = re.compile("path|original|strangest|name|reason|message|notes|advice|warnings?")
"""The fields of records that may quote an image's name, or a value from the user's columns."""
_BLOCK = re.compile(r"<figure\b.*?</figure>|<tr\b.*?</tr>", re.DOTALL)
_PICTURE = re.compile(r'"data:image/[^"]*"')
_TEXT_IN_PAGE = re.compile(r"(?s)<(style|script)\b.*?</\1>|(?<=>)[^<]+")


def erase(root: str, marked: Marked) -> None:
    """Rewrites each file of the history that shows or names a marked image."""
    list(machine.in_threads(lambda run: _erase_from_run(run, marked), journal.all_runs(root), 8))
    champions = logs.champions(root)
    for file in map(champions.file, range(1, champions.length() + 1)):
        for copy in (store.backup_of(file), file):
            _redact_record(root, copy, marked)
    _redact_record(root, history.CACHE_FILE, marked)
    if storage.exists(storage.join(root, history.INDEX_FILE)):
        history.write_index(root)


def is_shown_in(run: StoredRun, marked: Marked) -> bool:
    """Returns whether any of a run's reports shows or names a marked image."""
    names = set(storage.children(run.path(""))) & _CLEANERS.keys()
    return any(_cleaned(run, name, marked) is not None for name in names - {"log.txt"})


def _erase_from_run(run: StoredRun, marked: Marked) -> None:
    names = set(storage.children(run.path("")))
    steps = [step for step in journal.RECORDS if f"{step.name}.json" in names]
    for step in steps:
        _redact_record(run.root, run.file(f"{step.name}.json"), marked)
    for name in names & _CLEANERS.keys():
        if (cleaned := _cleaned(run, name, marked)) is not None:
            run.replace_report(name, cleaned)


def _cleaned(run: StoredRun, name: str, marked: Marked) -> bytes | None:
    """Returns a file of a run without the marked images, or None if it has none."""
    text = storage.read(run.path(name)).decode(errors="surrogateescape")
    cleaned = _CLEANERS[name](text, marked)
    return None if cleaned == text else cleaned.encode(errors="surrogateescape")


def _clean_page(page: str, marked: Marked) -> str:
    """Removes the figures and table rows of marked images, and their names from all other text."""

    def unless_marked(match: re.Match[str]) -> str:
        return "" if marked.is_in(_PICTURE.sub("", match[0])) else match[0]

    def redacted(match: re.Match[str]) -> str:
        return match[0] if match[1] else marked.redacted(match[0])

    if not marked.is_in(_PICTURE.sub("", page)):
        return page
    return _TEXT_IN_PAGE.sub(redacted, _BLOCK.sub(unless_marked, page))


def _clean_table(table: str, marked: Marked) -> str:
    if not marked.is_in(table.replace('""', '"')):
        return table
    header, *rows = csv.reader(io.StringIO(table, newline=""))
    kept = (row for row in rows if not marked.is_in("\n".join(row)))
    csv.writer(text := io.StringIO()).writerows([header, *kept])
    return text.getvalue()


_CLEANERS: dict[str, Callable[[str, Marked], str]] = {
    "log.txt": lambda text, marked: marked.redacted(text),
    **dict.fromkeys(("findings.csv", "predictions.csv", "audit.csv"), _clean_table),
    **dict.fromkeys(
        ("data.html", "report.html", "model-card.html", "audit.html", "drift.html"), _clean_page
    ),
}


def _redact_record(root: str, file: str, marked: Marked) -> None:
    with contextlib.suppress(DamagedError):  # A repair sets it aside, and it is erased there.
        values = store.read_json(root, file)
        if (redacted := _redacted(values, "", marked)) != values:
            store.write_json(root, file, redacted)


def _redacted(value: JsonValue, field: str, marked: Marked) -> Any:
    """Returns the value of a record's field without what it says about the marked images."""

    def is_about_marked(item: JsonValue) -> bool:
        return isinstance(item, dict) and marked.is_in(str(item.get("path", "")))

    if isinstance(value, str):
        return marked.redacted(value) if _TEXT_FIELDS.fullmatch(field) else value
    if isinstance(value, list):
        return [_redacted(item, field, marked) for item in value if not is_about_marked(item)]
    if not isinstance(value, dict):
        return value
    if field == "slices":
        return {
            column: {name: score for name, score in scores.items() if not marked.is_in(name)}
            for column, scores in value.items()
            if isinstance(scores, dict)
        }
    return {name: _redacted(item, name, marked) for name, item in value.items()}
