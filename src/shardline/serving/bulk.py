"""Bulk prediction into a table, in parts that any worker can take and that survive a kill."""

import collections
import functools
import itertools
import json
import os
import posixpath
import re
import secrets
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from shardline import storage
from shardline import tasks as label_tasks
from shardline.base import machine, progress, spreadsheet
from shardline.imaging import libraries
from shardline.records import keys, outputs
from shardline.records.answers import BulkResult, Prediction
from shardline.records.models import Description
from shardline.registry import models
from shardline.serving.classifier import Classifier
from shardline.serving.inputs import versioned_image_files
from shardline.table import filenames

BAR = "Predict"

_FIRST_PART, _LARGEST_PART, _PARTS_PER_DOUBLING = 64, 4096, 32
"""Parts grow in size, so that a killed short job loses little and a long job has few files."""
_OURS = re.compile(
    r"task-[0-9]+\.json|[0-9a-f]{16}\.jsonl|\.staging-[0-9a-f]{16}|[0-9a-f]{8}/dataflow/.+"
)

_BATCH_ROWS = 4096
_GUESS = pa.struct([("label", pa.string()), ("probability", pa.float64())])
_SCHEMA = pa.schema(
    {
        "source": pa.string(),
        "label": pa.string(),
        "probability": pa.float64(),
        "labels": pa.list_(pa.string()),
        "top": pa.list_(_GUESS),
        "error": pa.string(),
        "needs_review": pa.bool_(),
        "reason": pa.string(),
    }
)


@dataclass(frozen=True)
class Job:
    """A bulk prediction job.

    Its `root` is the folder of parts, which holds each task's list of files and later its
    predictions.
    """

    kind: ClassVar[str] = "predict"

    root: str
    folder: str
    model_root: str
    model: str
    top: int
    places: tuple[str, ...]
    current_folder: str
    tasks: int
    images: int
    most_threads: int = sys.maxsize
    """No limit on threads: one process holds the model, and its runtime releases the GIL."""

    def with_threads(self, threads: int) -> Self:
        """Returns the job unchanged, because a model's runtime chooses its own thread count."""
        return self

    def run(self, task: int) -> None:
        """Writes the predictions for one task's files, unless they exist already."""
        libraries.claim_process()
        name, files = _read_task(self, task)
        if storage.exists(target := storage.join(self.root, name)):
            return
        paths = [
            f if storage.is_remote(f) else os.path.join(self.current_folder, os.path.expanduser(f))
            for f in files
        ]
        answers = _loaded(self.model_root, self.model).for_files(
            paths, self.top, stop_at_outage=True
        )
        with progress.Bar(BAR) as bar:
            lines = [
                answer.replace(source=filenames.printable(file)).model_dump_json()
                for file, answer in zip(files, bar.track(answers), strict=True)
            ]
        storage.write(target, "\n".join(lines).encode())


@functools.lru_cache(maxsize=1)
def _loaded(root: str, id: str) -> Classifier:
    return Classifier.from_model(models.read(root, id))


def forget_model() -> None:
    """Frees the model that this process's tasks shared."""
    _loaded.cache_clear()


def _task_file(folder: str, task: int) -> str:
    return storage.join(folder, f"task-{task}.json")


def _read_task(job: Job, task: int) -> tuple[str, list[str]]:
    name, files = json.loads(storage.read(_task_file(job.root, task)))
    return name, files


def plan_job(model: models.Model, paths: list[str], top: int, folder: str) -> tuple[Job, int]:
    """Splits the files into tasks. Returns the job, and how many images are already done."""
    finished = {file.name for file in storage.files(folder)}
    listed = itertools.chain.from_iterable(map(versioned_image_files, paths))
    images = done = 0
    for task in itertools.count():
        size = min(_LARGEST_PART, _FIRST_PART << min(16, task // _PARTS_PER_DOUBLING))
        if not (part := list(itertools.islice(listed, size))):
            break
        name, files = f"{keys.digest(model.id, top, part)}.jsonl", [file for file, _ in part]
        storage.write(_task_file(folder, task), json.dumps([name, files]).encode())
        images += len(part)
        if name in finished:
            done += len(part)
    places = (folder, model.root, *map(storage.absolute, paths[:100]))
    job = Job(
        folder, secrets.token_hex(4), model.root, model.id, top, places, os.getcwd(), task, images
    )
    return job, done


def answers(job: Job) -> Iterator[Prediction]:
    """Yields the predictions of a finished job, in input order."""
    for task in range(job.tasks):
        name, _ = _read_task(job, task)
        yield from map(
            Prediction.model_validate_json, storage.read(storage.join(job.root, name)).splitlines()
        )


def clear(job: Job) -> None:
    """Deletes the parts, of this attempt and of earlier ones."""
    for file in list(storage.walk_without_links(job.root)):
        if _OURS.fullmatch(file.name):
            storage.delete(storage.join(job.root, file.name))
    storage.delete_if_empty(job.root)


class Table(NamedTuple):
    """The output file of a bulk prediction: Parquet or CSV."""

    path: str
    is_parquet: bool


def write_table(
    table: Table, answers: Iterable[Prediction], model: Description, top: int
) -> BulkResult:
    """Writes the predictions to the table atomically, and returns their counts."""
    counts = collections.Counter[str]()

    def batches() -> Iterator[list[Prediction]]:
        for batch in machine.batched(answers, _BATCH_ROWS):
            counts.update("unreadable" if answer.error else "labelled" for answer in batch)
            counts["needs_review"] += sum(answer.needs_review for answer in batch)
            yield batch

    with storage.staging(posixpath.dirname(table.path)) as scratch:
        if table.is_parquet:
            _write_parquet(scratch / "table", batches(), model)
        else:
            _write_csv(scratch / "table", batches(), model, top)
        outputs.publish(scratch / "table", table.path, "predict")
    return BulkResult(path=table.path, model=model.model, **counts)


def _write_parquet(file: Path, batches: Iterator[list[Prediction]], model: Description) -> None:
    schema = (
        _SCHEMA.append(pa.field("anomaly_score", pa.float64())) if model.inspection else _SCHEMA
    )
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for batch in batches:
            writer.write_table(pa.Table.from_pylist([a.model_dump() for a in batch], schema))


def _write_csv(
    file: Path, batches: Iterator[list[Prediction]], model: Description, top: int
) -> None:
    with open(file, "w", encoding="utf-8", newline="") as text:
        rows = (list(csv_row(answer, model, top).values()) for batch in batches for answer in batch)
        spreadsheet.write(text, list(csv_row(Prediction(source=""), model, top)), rows)


def csv_row(answer: Prediction, model: Description, top: int) -> dict[str, object]:
    """Returns a prediction's cells by column. The columns depend only on the model and `top`."""
    row: dict[str, object] = {"source": answer.source}
    guesses = answer.top or []
    if label_tasks.named(model.task).is_multi_label:
        chances = {guess.label: round(guess.probability, 6) for guess in guesses}
        for name, cell in (("labels", answer.labels), ("probabilities", chances)):
            row[name] = None if answer.error else json.dumps(cell, ensure_ascii=False)
        row["error"] = answer.error
    else:
        row |= {"label": answer.label, "probability": answer.probability, "error": answer.error}
        for rank in range(2, min(top, len(model.classes)) + 1):
            for key in ("label", "probability"):
                row[f"{key}_{rank}"] = getattr(guesses[rank - 1], key) if guesses else None
    row |= {"needs_review": int(answer.needs_review), "reason": answer.reason}
    return row | ({"anomaly_score": answer.anomaly_score} if model.inspection else {})
