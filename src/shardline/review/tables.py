"""Decisions as CSV: out with the images that wait, and in again."""

import contextlib
import posixpath
from collections.abc import Iterator

from shardline import storage
from shardline.base import spreadsheet
from shardline.base.errors import InputError
from shardline.records import roots
from shardline.records.answers import ReviewTable
from shardline.records.reviews import Names
from shardline.review.desk import Desk, Item, captured_item
from shardline.review.looking import File
from shardline.serving import capture
from shardline.settings import Data
from shardline.sources import formats
from shardline.table import filenames
from shardline.table.examples import Example, content_id

LEAVE_OUT = "(leave out)"
_COLUMNS = ("path", "label", "suggestion", "now", "queue", "who", "time")
_PROBLEMS_SHOWN = 10


def export(desk: Desk) -> tuple[bytes, int, int]:
    """The file, and how many decisions and waiting images it has.

    A waiting image's label is empty: a suggestion that stood there would be accepted unseen.
    """

    def cell(names: Names | None) -> str:
        return LEAVE_OUT if names is None else desk.task.label_of(names)

    waiting = desk.waiting()
    standing = desk.log.holding(desk.dataset)
    rows: list[tuple[str, ...]] = []
    for id, decision in standing.items():
        entry = desk.log.entry_of[id]
        path = storage.join(desk.root, decision.file) if decision.file else decision.path
        rows.append((path, cell(decision.labels), "", "", "", entry.who, entry.time))
    for item in sorted(waiting, key=lambda item: item.queue):
        now = "" if item.given is None else cell(item.given)
        path = filenames.printable(item.file.path(desk.root))
        rows.append((path, "", cell(item.suggested), now, item.queue))
    return spreadsheet.encode(_COLUMNS, rows), len(standing), len(waiting)


def apply(desk: Desk, path: str, who: str, encoding: str = "") -> ReviewTable:
    """All of its labels, or none. A row that an export wrote, and nobody changed, does nothing."""
    try:
        data = storage.read(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    settings = Data(group_column="none", multi_label=desk.task.has_thresholds, encoding=encoding)
    table = formats.parse(data, path, settings).with_labels()
    rows = [row for row in table.rows if row.labels is not None]
    finder, classes = (
        _Finder(desk, posixpath.dirname(path), [row.path for row in rows]),
        desk.classes(),
    )
    exported = {
        (decision.image, entry.time, repr(decision.labels))
        for entry in desk.log.entries.values()
        for decision in entry.decisions
    }
    holding, problems = desk.log.holding(desk.dataset), []
    wanted: dict[str, tuple[Item, Names | None]] = {}
    for row in rows:
        try:
            item, labels = finder.item(row.path), row.labels or []
            is_left_out = [name.casefold() for name in labels] == [LEAVE_OUT]
            names = None if is_left_out else desk.checked(labels, classes)
            if any((item.id, time, repr(names)) in exported for time in row.user_values):
                continue
            if wanted.setdefault(item.id, (item, names))[1] != names:
                raise InputError("An earlier row gives the same image another label.")
        except InputError as error:
            problems.append(f"row {row.number}: {error}")
    if problems:
        shown = "".join(f"\n  {problem}" for problem in problems[:_PROBLEMS_SHOWN])
        raise InputError(
            f"Nothing was applied, as {len(problems):,} rows of {path} cannot be:{shown}"
        )
    new = [
        pair for id, pair in wanted.items() if id not in holding or holding[id].labels != pair[1]
    ]
    if new:
        desk.decide(who, new)
    made = sorted(set(desk.classes()) - set(classes))
    return ReviewTable(
        path=path,
        decisions=len(new),
        waiting=len(table.rows) - len(rows),
        new_classes=made,
        notes=list(table.notes),
    )


class _Finder:
    """The image that a row means: one of the dataset by its path there, or else a file."""

    def __init__(self, desk: Desk, folder: str, paths: list[str]) -> None:
        self._desk, self._folder, base = desk, folder, desk.dataset.manifest.base
        self._files: dict[str, File] = {}
        for decision in desk.log.standing.values():
            if decision.labels is None:  # Its file need not be there any more.
                self._files[decision.path] = File(Example(decision.path, decision.image), "")
        relative = {path.removeprefix(storage.join(base, "")) for path in paths}
        for example in desk.index.take(desk.index.by_path(relative.__contains__).where(True)):
            if example.id:
                file = File(example, base)
                self._files[example.path] = self._files[storage.join(base, example.path)] = file

    def item(self, path: str) -> Item:
        path, root = path.replace("\\", "/") if path not in self._files else path, self._desk.root
        file = self._files.get(path)
        if file is None or not file.base:
            file = next(self._existing(path), file)
        if file is None:
            raise InputError(f"There is no image at {path}.")
        earlier = self._desk.log.standing.get(file.example.id)
        if earlier and earlier.sampled_answer is not None:
            return Item(file, "sample", earlier.sampled_answer, 0, is_sample=True)
        record = capture.find(root, file.example.id)
        return captured_item(record) if record else Item(file, "unlabelled", [], 0)

    def _existing(self, path: str) -> Iterator[File]:
        """Beside the table, or else from the current folder."""
        for whole in (storage.join(self._folder, path), path):
            with contextlib.suppress(
                FileNotFoundError, IsADirectoryError, NotADirectoryError, InputError
            ):
                data = storage.read(whole := storage.absolute(whole))
                if filenames.starts_as_image(data):
                    roots.match_privacy_of_source(self._desk.root, whole)
                    yield File(Example(whole, content_id(data), location=whole.encode()), "")
