"""Tells the tables that Shardline writes by their columns, so that answers do not become labels."""

import contextlib
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from shardline import storage
from shardline.errors import NeedsChoice, first_few
from shardline.settings import Data
from shardline.sources.label_files import roles
from shardline.sources.label_files.rows import Cells

PARQUET_ENDINGS = (".parquet", ".pq")
REASON = "a table that Shardline wrote"

# Few of each table's titles, since people delete columns, and add their own.
_TELLING_TITLES = {
    "the answers of `shardline predict`": (
        "source label probability",
        "source labels probabilities",
        "source needsreview",
        "probability needsreview reason",
        "probabilities needsreview reason",
    ),
    "an evaluation's predictions": ("championpredicted", "id label predicted probability correct"),
    "an audit's scores": (
        "likelywrong suggested",
        "likelywrong outlierscore",
        "suggested score likely",
    ),
    "a scan's findings": ("finding path label split detail",),
}
_FOOTER_END_BYTES = 8


class OwnTable(NeedsChoice):
    """A table that Shardline wrote, with the settings that would take it for labels."""


def refuse_unless_chosen(header: list[str], rows: list[Cells], name: str, settings: Data) -> None:
    """Raises OwnTable for one of ours, unless `data.label_column` vouches for it."""
    if settings.label_column or not (kind := _kind(header)):
        return
    places = {roles.plain(title): at for at, title in enumerate(header)}
    # With several labels per image, `label` is only the likeliest.
    has_lists = "labels" in places and any(row[places["labels"]] for _, row in rows)
    choice = {"data.label_column": "labels" if has_lists or "label" not in places else "label"}
    if "source" in places and "path" not in roles.by_title(header, settings):
        choice["data.path_column"] = "source"
    raise OwnTable(
        f"{name} is {REASON}: it holds {kind}. A model that learnt from its own answers would "
        "look better than it is.\nGive the labelled images as the source. Or, if a person has "
        "checked each label in this table:",
        choice,
    )


def passed_over(paths: list[str]) -> str:
    """The sentence about those that lie in a source."""
    return f"Shardline wrote {first_few(paths, 3)}, and takes no labels from its own tables."


def is_own_parquet(path: str, size: int) -> bool:
    """It reads only the file's footer."""
    if not path.lower().endswith(PARQUET_ENDINGS) or size < _FOOTER_END_BYTES:
        return False
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        end = storage.read(path, size - _FOOTER_END_BYTES, _FOOTER_END_BYTES)
        length = int.from_bytes(end[:4], "little") + _FOOTER_END_BYTES
        if end.endswith(b"PAR1") and length <= size:
            footer = storage.read(path, size - length, length)
            with contextlib.suppress(pa.ArrowException, OSError):
                schema = pq.read_schema(pa.BufferReader(footer))
                holds_images = "image" in schema.names or pa.binary() in schema.types
                return not holds_images and bool(_kind(schema.names))
    return False


def _kind(header: Iterable[str]) -> str:
    """What a table with these titles holds, if it is ours."""
    titles = set(map(roles.plain, header))
    # Beside a column of paths, `source` says where a user's image came from.
    if "path" in roles.by_title(sorted(titles - {"id", "name"}), Data()):
        titles.discard("source")
    for kind, sets in _TELLING_TITLES.items():
        if any(titles.issuperset(telling.split()) for telling in sets):
            return kind
    return ""
