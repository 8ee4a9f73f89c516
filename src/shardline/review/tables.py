"""Exports the decisions and the waiting images as CSV, and applies a table of labels."""

import collections
import posixpath
from typing import NamedTuple, get_args

from shardline import storage
from shardline.base import limits, spreadsheet
from shardline.base.errors import InputError, first_few
from shardline.datasets import decisions
from shardline.imaging import decoding
from shardline.records import roots
from shardline.records.answers import ReviewTable
from shardline.records.reviews import CAPTURED, EXPORTED, KEPT, Names
from shardline.registry import captures
from shardline.review import deciding, exported
from shardline.review.embedder import File
from shardline.review.items import Item, Queue
from shardline.review.session import ReviewSession
from shardline.settings import Data
from shardline.sources import formats
from shardline.sources.roles import LabelRow, LabelTable
from shardline.table import filenames
from shardline.table.examples import Example, content_id

LEAVE_OUT = "(leave out)"
_COLUMNS = ("path", "label", "suggestion", "now", "queue", "who", "time")
_PROBLEMS_SHOWN = 10


def export(session: ReviewSession) -> tuple[bytes, int, int]:
    """Returns the CSV file, and the numbers of decisions and of waiting images in it.

    A waiting image's label is left empty, because a suggestion in that column would be accepted
    without anyone looking at it.
    """

    def cell(names: Names | None) -> str:
        return LEAVE_OUT if names is None else session.task.label_of(names)

    waiting = []
    for item in sorted(session.waiting(), key=lambda item: item.queue):
        path: str | None = item.file.path(session.root)
        if item.queue in ("captured", "sample"):
            path = exported.keep(session.root, item.id)
        if path:
            now = "" if item.given is None else cell(item.given)
            suggestion = item.group if item.is_unfamiliar and item.group else cell(item.suggested)
            waiting.append((filenames.printable(path), "", suggestion, now, item.queue))
    exported.clear(session.root, _labelled_by_people(session))
    decided = []
    for id, decision in decisions.decisions_in_effect(session.log, session.dataset).items():
        entry = session.log.entry_of[id]
        path = storage.join(session.root, decision.file) if decision.file else decision.path
        decided.append((path, cell(decision.labels), "", "", "", entry.who, entry.time))
    return spreadsheet.encode(_COLUMNS, [*decided, *waiting]), len(decided), len(waiting)


def _labelled_by_people(session: ReviewSession) -> set[str]:
    """Returns the ids of the images that a person labelled and the root has a permanent copy of."""
    return {id for id, d in session.log.standing.items() if d.file and session.log.is_by_person(id)}


class _Row(NamedTuple):
    """A labelled row of a table, with the image that it names."""

    row: LabelRow
    item: Item
    labels: Names | None
    is_gone: bool
    """Whether it names a captured image of which the root no longer has a copy."""


def apply(session: ReviewSession, path: str, who: str, encoding: str = "") -> ReviewTable:
    """Logs a table's labels as decisions by `who`. If any row is bad, it logs none.

    A row that an export wrote, and nobody changed, does nothing. A row of an export is also passed
    over, with a note, if another person has decided on its image since.
    """
    table, classes, log = _read(session, path, encoding), session.classes(), session.log
    rows = _resolve_rows(session, table, path)
    holding = decisions.decisions_in_effect(log, session.dataset)
    logged = {
        (decision.image, entry.time, repr(decision.labels))
        for entry in log.entries.values()
        for decision in entry.decisions
    }
    times = {time for _, time, _ in logged}
    wanted: dict[str, _Row] = {}
    passed_over, problems = collections.defaultdict(list), []
    for one in rows:
        id, cells = one.item.id, set(one.row.user_values)
        if any((id, time, repr(one.labels)) in logged for time in cells):
            continue
        if wanted.setdefault(id, one).labels != one.labels:
            problems.append((one.row.number, "An earlier row gives the same image another label."))
    _refuse_if_any(problems, path)

    new = []
    for id, one in wanted.items():
        cells = set(one.row.user_values)
        by = log.entry_of[id] if id in holding and log.is_by_person(id) else None
        is_exported = not (cells.isdisjoint(times) and cells.isdisjoint(get_args(Queue)))
        if by and holding[id].labels == one.labels:
            continue
        if by and by.who != who and is_exported and by.time not in cells:
            why = f"{by.who!r} decided otherwise after the export. Export again to overrule that"
            passed_over[why].append(one.row.path)
        elif one.is_gone and one.labels is not None:
            passed_over["the root no longer has the image"].append(one.row.path)
        else:
            new.append((one.item, one.labels))
    notes = [*table.notes, *_restore_copies(session, rows)]
    if replaced := [log.entry_of[item.id].who for item, _ in new if item.id in holding]:
        notes.append(
            f"{len(replaced):,} labels replace earlier ones by {first_few(sorted(set(replaced)))}."
        )
    saved = deciding.save(session, who, new)
    for id, why in saved.skipped.items():
        passed_over[why].append(wanted[id].row.path)
    notes += [
        f"{len(paths):,} rows were not applied ({first_few(paths, 2)}): {why}."
        for why, paths in passed_over.items()
    ]
    exported.clear(session.root, _labelled_by_people(session))
    return ReviewTable(
        path=path,
        decisions=len(new) - len(saved.skipped),
        waiting=len(table.rows) - len(rows),
        new_classes=sorted(set(session.classes()) - set(classes)),
        notes=notes,
    )


def _read(session: ReviewSession, path: str, encoding: str) -> LabelTable:
    try:
        if (file := storage.stat(path)) and file.size > limits.FILE_BYTES:
            raise OSError(0, limits.too_big(file.size))
        data = storage.read(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    settings = Data(group_column="none", multi_label=session.task.is_multi_label, encoding=encoding)
    return formats.parse(data, path, settings).with_labels()


def _resolve_rows(session: ReviewSession, table: LabelTable, path: str) -> list[_Row]:
    """Finds the image and checks the labels of each row that has any."""
    labelled = [row for row in table.rows if row.labels is not None]
    finder = _Finder(session, posixpath.dirname(path), [row.path for row in labelled])
    classes, rows, problems = session.classes(), [], []
    for row in labelled:
        try:
            is_left_out = [name.casefold() for name in row.labels or ()] == [LEAVE_OUT]
            names = (
                None
                if is_left_out
                else deciding.checked_labels(session.task, row.labels or [], classes)
            )
            file, is_gone = finder.file(row.path, must_decode=not is_left_out)
            rows.append(_Row(row, _as_item(session, file), names, is_gone))
        except InputError as error:
            problems.append((row.number, str(error)))
    _refuse_if_any(problems, path)
    return rows


def _refuse_if_any(problems: list[tuple[int, str]], path: str) -> None:
    if problems:
        shown = "".join(f"\n  row {number}: {text}" for number, text in problems[:_PROBLEMS_SHOWN])
        raise InputError(
            f"Nothing was applied, as {len(problems):,} rows of {path} cannot be:{shown}"
        )


def _as_item(session: ReviewSession, file: File) -> Item:
    """Wraps a file as an item. An image of the server's random sample keeps its served answer."""
    earlier = session.log.standing.get(file.example.id)
    answer = earlier.sampled_answer if earlier else None
    if answer is None and (record := exported.record_of(session.root, file.example.id)):
        answer = record.answer if record.is_sample else None
    if answer is None:
        return Item(file, "unlabelled", [], 0)
    return Item(file, "sample", answer, 0, is_sample=True)


def _restore_copies(session: ReviewSession, rows: list[_Row]) -> list[str]:
    """Restores the root's copies of these images, if missing or damaged. Returns any note."""
    restored = 0
    for _, item, _, is_gone in rows:
        decision = session.log.standing.get(item.id)
        if is_gone or not (decision and decision.file):
            continue
        if decisions.read_copy(session.root, decision.file, item.id) is None:
            storage.write(
                storage.join(session.root, decision.file), deciding.private_copy(session, item)
            )
            restored += 1
    return [f"The root's copies of {restored:,} images were restored."] if restored else []


class _Finder:
    """Finds the image that a row names: one of the root, one of the dataset, or else a file."""

    def __init__(self, session: ReviewSession, folder: str, paths: list[str]) -> None:
        self._session, self._folder, base = session, folder, session.base
        self._left_out = {  # Their files need not be there any more.
            decision.path: File(Example(decision.path, decision.image), "")
            for decision in session.log.standing.values()
            if decision.labels is None
        }
        self._in_dataset: dict[str, File] = {}
        relative = {path.removeprefix(storage.join(base, "")) for path in paths}
        for example in session.index.take(session.index.by_path(relative.__contains__).where(True)):
            if example.id:
                file = File(example, base)
                self._in_dataset[example.path] = file
                self._in_dataset[storage.join(base, example.path)] = file

    def file(self, typed: str, must_decode: bool) -> tuple[File, bool]:
        """Returns the image at a path from the table, and whether its bytes are gone."""
        is_known = typed in self._in_dataset or typed in self._left_out
        path = typed if is_known else typed.replace("\\", "/")
        if file := self._in_dataset.get(path):
            return file, False
        folder, name = posixpath.split(path)
        if folder.endswith((CAPTURED, EXPORTED, KEPT)) and (
            own := captures.OWN_NAME.fullmatch(name)
        ):
            if copy := exported.whole_copy(self._session.root, own[1], name):
                return _file_at(copy, own[1]), False
            if path.startswith(self._session.root) or not storage.exists(
                path
            ):  # Not another root's.
                return _file_at(path, own[1]), True
        for whole in (storage.join(self._folder, path), path):
            if "\0" not in whole and (file := self._check_file(whole, must_decode)):
                return file, False
        if file := self._left_out.get(path):
            return file, True
        raise InputError(f"There is no image at {path}.")

    def _check_file(self, path: str, must_decode: bool) -> File | None:
        """Returns None if there is no such file, and refuses one that could not be trained on."""
        if not (found := storage.stat(path := storage.absolute(path))):
            return None
        try:
            if found.problem or found.size > limits.FILE_BYTES:
                raise decoding.UnreadableImage(found.problem or limits.too_big(found.size))
            data = storage.read(path)
            if must_decode:
                decoding.prepare(data, self._session.preprocessing)
        except decoding.UnreadableImage as error:
            raise InputError(f"{path} is unreadable: {error}.") from None
        except PermissionError as error:
            raise InputError(f"{path} is unreadable: {error.strerror}.") from None
        roots.match_privacy_of_source(self._session.root, path)
        return _file_at(path, content_id(data))


def _file_at(path: str, id: str) -> File:
    return File(Example(path, id, location=path.encode()), "")
