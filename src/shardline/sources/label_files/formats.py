"""Reads a label file of any format."""

import pyarrow as pa
import pyarrow.parquet as pq

from shardline.settings import Data
from shardline.sources import text
from shardline.sources.label_files import columns, delimited, json_files, own_tables, workbooks
from shardline.sources.label_files.rows import LabelTable, NoLabels


def parse(data: bytes, name: str, settings: Data) -> LabelTable:
    """It has at least one row."""
    if name.lower().endswith(workbooks.ENDINGS):
        table, guesses = workbooks.read(data, name, settings), list[str]()
    elif name.lower().endswith(own_tables.PARQUET_ENDINGS):
        records = enumerate(pq.read_table(pa.BufferReader(data)).to_pylist(), 1)
        table, guesses = columns.from_records(records, name, settings), []
    else:
        content, guesses = text.decode(data, name)
        if not content.strip():
            raise NoLabels(f"{name} is empty.")
        is_json = content.lstrip().startswith("{") or name.lower().endswith(("json", "jsonl"))
        table = (json_files if is_json else delimited).read(content, name, settings)
    if not table.rows:
        raise NoLabels(f"{name} lists no images.")
    return table._replace(notes=[*guesses, *table.notes])
