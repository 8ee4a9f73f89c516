"""predict --watch: label each file that arrives in a folder, once, also across restarts."""

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from shardline import storage
from shardline.base import spreadsheet
from shardline.base.errors import DamagedError, InputError, first_line
from shardline.records import keys
from shardline.records.answers import Prediction
from shardline.registry import champion
from shardline.serving import bulk, video
from shardline.serving.classifier import Classifier
from shardline.table import filenames

_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 10
"""How long a file that cannot be read must stay unchanged before it is reported."""
_FILES_AT_ONCE = 64

_log = logging.getLogger("shardline")


class Journal:
    """Remembers which version of each file has been answered, and appends the answers to a table.

    An entry is written before its rows, and holds the table's size after them. So the next start
    can tell if a kill came in between, and no row is lost or repeated.
    """

    def __init__(self, file: Path, table: Path | None) -> None:
        self._file, self._table = file, table
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        size = table.stat().st_size if table and table.exists() else 0
        if table and size and not file.exists():
            raise InputError(
                f"{table} is not known to be from `shardline predict --watch`, so nothing is added "
                "to it. Name another file, or move this one away."
            )
        entries = [] if table and not size else list(map(json.loads, lines))
        if table and entries and entries[-1]["start"] <= size < entries[-1]["end"]:
            os.truncate(table, entries.pop()["start"])
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o600)
        os.truncate(file, sum(len(line) + 1 for line in lines[: len(entries)]))
        self.done: dict[str, str] = {entry["file"]: entry["version"] for entry in entries}

    def record(self, file: str, version: str, rows: list[dict[str, object]]) -> None:
        """Records that a file has been answered, and appends these rows to any table."""
        data, start = b"", 0
        if self._table:
            with open(self._table, "a+b") as table:
                start = table.tell()
                table.seek(0)
                header = table.readline().decode().strip().split(",") if start else list(rows[0])
            data = spreadsheet.encode(header, (list(map(row.get, header)) for row in rows))
            data = data.partition(b"\n")[2] if start else data
        entry = {"file": file, "version": version, "start": start, "end": start + len(data)}
        with open(self._file, "a") as journal:
            journal.write(json.dumps(entry) + "\n")
        if self._table:
            with open(self._table, "ab") as table:
                table.write(data)
        self.done[file] = version


def journal_for(root: str, folders: list[str], table: str | None) -> Journal:
    """Returns the journal, which lies beside the table or, with none, in the user's own folder."""
    if table is None:
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        key = keys.digest(root, sorted(map(storage.absolute, folders)))
        return Journal(Path(state, "shardline", "watched", f"{key}.jsonl"), None)
    if storage.is_remote(table) or Path(table).is_dir():
        raise InputError(f"--watch appends to its table, so {table} must be a local file.")
    file = Path(storage.absolute(table))
    return Journal(file.with_name(f".{file.name}.watched"), file)


def watch(
    root: str,
    folders: list[str],
    model_id: str | None,
    top: int,
    fps: float,
    table: str | None,
    show: Callable[[Prediction], None],
    stop: threading.Event,
) -> None:
    """Shows a prediction for each new or changed file in the folders, until `stop` is set.

    Unless `model_id` names a model, it follows the champion.
    """
    for folder in folders:
        if not storage.is_folder(storage.absolute(folder)):
            raise InputError(f"--watch follows folders, and {folder} is none.")
    classifier = Classifier.from_model(champion.named_or_champion(root, model_id))
    journal, arrivals = journal_for(root, folders, table), _Arrivals(folders)
    _log.warning("Watching %s with model %s. Ctrl-C stops.", ", ".join(folders), classifier.id)
    complaint = ""
    while not stop.is_set():
        started = time.monotonic()
        try:
            ready = arrivals.settled(journal.done)
        except ConnectionError as error:
            if complaint != (complaint := first_line(error)):
                _log.warning("%s It keeps trying.", complaint)
            ready = []
        seconds = time.monotonic() - started
        for start in range(0, len(ready), _FILES_AT_ONCE):
            classifier = classifier if model_id else _current_champion(root, classifier)
            files = ready[start : start + _FILES_AT_ONCE]
            with contextlib.suppress(ConnectionError):  # Those files are tried again.
                for file, answers in _answers(classifier, files, top, fps):
                    if stop.is_set():
                        return
                    if any(a.error for a in answers) and arrivals.may_still_grow(file):
                        continue
                    model = classifier.runtime.description
                    for answer in answers:
                        show(answer)
                    rows = [bulk.csv_row(answer, model, top) for answer in answers]
                    journal.record(storage.absolute(file), arrivals.version(file), rows)
        stop.wait(max(_POLL_SECONDS, 2 * seconds))


def _current_champion(root: str, classifier: Classifier) -> Classifier:
    """Returns the champion if that has changed and can be loaded, and otherwise `classifier`."""
    with contextlib.suppress(DamagedError, InputError, OSError):
        if champion.current(root).model != classifier.id:
            classifier = Classifier.load(root)
            _log.warning("Model %s is the champion now.", classifier.id)
    return classifier


def _answers(
    classifier: Classifier, files: list[str], top: int, fps: float
) -> Iterator[tuple[str, list[Prediction]]]:
    """Yields each file with its predictions: one for an image, or one for each frame."""
    images = [file for file in files if not video.is_video(file)]
    for file, answer in zip(
        images, classifier.for_files(images, top, stop_at_outage=True), strict=True
    ):
        yield file, [answer]
    for file in filter(video.is_video, files):
        yield file, classifier.predict(file, top, fps)


class _Arrivals:
    """Finds the files in some folders that have stopped changing."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders
        self._seen: dict[str, tuple[str, float]] = {}
        """For each file that is not answered yet, its version and since when it has had that."""

    def settled(self, done: dict[str, str]) -> list[str]:
        """Returns the unanswered files that are as the last call saw them, the oldest first."""
        before, now, settled = self._seen, {}, []
        for folder in self._folders:
            whole = storage.absolute(folder)
            for file in storage.walk(whole) if storage.is_folder(whole) else ():
                if done.get(storage.join(whole, file.name)) == file.version:
                    continue
                path = storage.join(folder, file.name)
                is_wanted = filenames.named_as_image(file.name) or video.is_video(path)
                if is_wanted and not filenames.is_hidden(file.name):
                    now[path] = file.version, time.monotonic()
                    if path in before and before[path][0] == file.version:
                        now[path] = before[path]
                        settled.append((file.modified, path))
        self._seen = now
        return [path for _, path in sorted(settled)]

    def version(self, file: str) -> str:
        """Returns the version that a settled file had when it was listed."""
        return self._seen[file][0]

    def may_still_grow(self, file: str) -> bool:
        """Returns whether a file changed so lately that its writer may only have paused."""
        return time.monotonic() - self._seen[file][1] < _PATIENCE_SECONDS
