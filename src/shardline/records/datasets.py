"""The records of scans and datasets."""

from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator

from shardline.records.base import Record, Stored, Time
from shardline.settings import Data

Split = Literal["train", "validation", "test"]
Outcome = Literal["written", "duplicate", "rejected", "ignored"]
TaskName = Literal["single_label"]

SPLITS: tuple[Split, ...] = get_args(Split)
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)

PREPROCESSING_VERSION = 1
"""Raise this when the same file would give other pixels, so that old records are not reused."""

_BACKGROUNDS = {"white": 255, "grey": 128, "black": 0}


def _in_label_order(classes: list[str]) -> list[str]:
    if classes != sorted(set(classes)):
        raise ValueError("expected distinct names, in order")
    return classes


Classes = Annotated[list[str], AfterValidator(_in_label_order)]


class Preprocessing(Record):
    """The settings that decide a stored image's pixels. Datasets and models both record them."""

    image_size: int
    short_side: int
    background: int
    """The grey level shown through transparent pixels."""
    version: int

    @classmethod
    def of(cls, settings: Data) -> Self:
        """As these settings ask for."""
        return cls(
            image_size=settings.image_size,
            short_side=round(settings.image_size * 8 / 7),
            background=_BACKGROUNDS[settings.background],
            version=PREPROCESSING_VERSION,
        )

    def stored_size(self, width: int, height: int) -> tuple[int, int]:
        """The width and height at which an image is kept; never larger than it was."""
        scale = min(1.0, self.short_side / min(width, height))
        return round(width * scale), round(height * scale)


class ListingHeader(Stored):
    """`scans/ID/scan.json`, which commits the listing beside it."""

    source: str
    base: str
    notes: list[str]


class Shard(Record):
    """One TFRecord file of a dataset."""

    path: str
    """Relative to the root."""
    split: Split
    records: int
    bytes: int
    crc32c: int


class Counts(Record):
    """What became of a source's files. The last four add up to the first."""

    found: int
    written: int
    duplicate: int
    rejected: int
    ignored: int


class Manifest(Stored):
    """`datasets/ID/manifest.json`, which commits a dataset."""

    task: TaskName = "single_label"
    classes: Classes
    preprocessing: Preprocessing
    source: str
    base: str
    """The folder that the index's paths start from."""
    content: str
    """`keys.of_images` for the images that were written."""
    unpacked: list[str]
    counts: Counts
    class_counts: dict[Split, list[int]]
    pixels: dict[Split, int]
    """How many a cache of decoded images would hold."""
    shards: list[Shard]
    id: str
    created: Time
