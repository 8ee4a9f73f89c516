"""Reads CSV files whose rows are small grey images, with pixels in one cell or one per column."""

import functools
import io
import itertools
import json
import math
import re

from shardline import storage
from shardline.base.errors import InputError
from shardline.settings import Data
from shardline.sources import containers, formats
from shardline.sources.archives import Contents, Member
from shardline.sources.found import Found, Source
from shardline.table import filenames

_SNIFFED_BYTES, _SNIFFED_FILES = 1 << 16, 20
_FEWEST_PIXELS = 256
_RUN_OF_NUMBERS = re.compile(rb"[ ,](?:\d{1,3}[ ,]){%d}" % (_FEWEST_PIXELS - 2))
_PIXEL_TITLE = re.compile(r"(pixel|px|p)?[ _]?\d+(x\d+)?", re.IGNORECASE)


def read(source: Source) -> Found | None:
    """Reads CSV files of pixel values. Returns None if the source has none, or has image files."""
    first = source.files.first
    if any(filenames.named_as_image(file.name) for file in first):
        return None
    tables = [f.name for f in first if f.name.lower().endswith(".csv") and not f.problem]
    names = [n for n in tables[:_SNIFFED_FILES] if _holds_pixels(storage.join(source.base, n))]
    if not names:
        return None
    contents = functools.partial(_contents, source.settings)
    suffixes = tuple(name.lower() for name in names)
    return containers.read_described(source, suffixes, contents, "pixel values in a table")


def _holds_pixels(path: str) -> bool:
    """Returns whether the start of a CSV file looks like pixel values.

    A table with a column for each of many classes differs: it names files, or has only 0 and 1.
    """
    start = storage.read(path, 0, _SNIFFED_BYTES)
    names_files = re.search(filenames.IMAGE_EXTENSION[:-1].encode() + rb"\b", start.lower())
    is_bright = re.search(rb"[ ,]\d{2,3}[ ,]\d{2,3}[ ,]", start)
    return bool(is_bright and not names_files and _RUN_OF_NUMBERS.search(start))


def _contents(settings: Data, path: str, file: storage.FileInfo) -> Contents:
    content, _ = formats.as_text(storage.read(path), path, settings)
    rows = formats.cells(content, ",", file.name)
    _, header = first = next(rows)
    if all(map(str.isdigit, header)):  # A label and then the pixels, with no header.
        header = ["label", *map(str, range(len(header) - 1))]
        rows = itertools.chain([first], rows)
    titles = [title for title in header if _PIXEL_TITLE.fullmatch(title)]
    for number, row in rows:
        cells = dict(zip(header, row, strict=False))
        if len(titles) >= _FEWEST_PIXELS:
            values = [cells.pop(title, "") for title in titles]
        else:
            values = cells.pop(max(cells, key=lambda title: len(cells[title]))).split()
        yield Member(str(number), cells=json.dumps(cells)), _png(values, f"{path}, row {number}")


def _png(values: list[str], where: str) -> bytes:
    from PIL import Image

    side = math.isqrt(len(values))
    if side**2 != len(values) or not all(v.isdigit() and int(v) < 256 for v in values):
        raise InputError(
            f"{where}: its {len(values):,} pixel values are no grey square, of 0 to 255. Save each "
            "image as a PNG file."
        )
    Image.frombytes("L", (side, side), bytes(map(int, values))).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
