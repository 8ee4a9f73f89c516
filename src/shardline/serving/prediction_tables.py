"""Answers as CSV or Parquet, written a batch at a time."""

import collections
import json
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from shardline import machine, outputs, spreadsheet, storage
from shardline.records.answers import BulkResult, Prediction
from shardline.records.exports import Description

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


class Table(NamedTuple):
    """Where the answers go."""

    path: str
    is_parquet: bool


def write(table: Table, answers: Iterable[Prediction], model: Description, top: int) -> BulkResult:
    """The file appears whole, or not at all."""
    counts = collections.Counter[str]()

    def batches() -> Iterator[list[Prediction]]:
        for batch in machine.batched(answers, _BATCH_ROWS):
            counts.update("unreadable" if answer.error else "labelled" for answer in batch)
            counts["needs_review"] += sum(answer.needs_review for answer in batch)
            yield batch

    with storage.staging(posixpath.dirname(table.path)) as scratch:
        if table.is_parquet:
            _write_parquet(scratch / "table", batches())
        else:
            _write_csv(scratch / "table", batches(), model, min(top, len(model.classes)))
        outputs.publish(scratch / "table", table.path, "predict")
    return BulkResult(path=table.path, model=model.model, **counts)


def _write_parquet(file: Path, batches: Iterator[list[Prediction]]) -> None:
    with pq.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
        for batch in batches:
            writer.write_table(pa.Table.from_pylist([a.model_dump() for a in batch], _SCHEMA))


def _write_csv(
    file: Path, batches: Iterator[list[Prediction]], model: Description, top: int
) -> None:
    further = [f"{key}_{rank}" for rank in range(2, top + 1) for key in ("label", "probability")]
    header = ["label", "probability", "error", *further]
    if is_multi_label := model.task == "multi_label":
        header = ["labels", "probabilities", "error"]

    def row(answer: Prediction) -> list[object]:
        if answer.error:
            return [answer.source, None, None, answer.error]
        cells: list[object] = [answer.label, answer.probability, None]
        if is_multi_label:
            chances = {guess.label: round(guess.probability, 6) for guess in answer.top or ()}
            cells[:2] = (json.dumps(cell, ensure_ascii=False) for cell in (answer.labels, chances))
        else:
            cells += [value for guess in (answer.top or [])[1:] for _, value in guess]
        return [answer.source, *cells, int(answer.needs_review), answer.reason]

    with open(file, "w", encoding="utf-8", newline="") as text:
        rows = (row(answer) for batch in batches for answer in batch)
        spreadsheet.write(text, ["source", *header, "needs_review", "reason"], rows)
