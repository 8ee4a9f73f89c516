"""The records of scans and datasets."""

from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator

from shardline.records.base import ONLY_IF_SET, Record, Stored, Time
from shardline.records.reviews import DecisionCounts
from shardline.settings import Data

Split = Literal["train", "validation", "test"]
Outcome = Literal["written", "duplicate", "rejected", "ignored"]
TaskName = Literal["single_label", "multi_label"]

SPLITS: tuple[Split, ...] = get_args(Split)
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)

PREPROCESSING_VERSION = 1
"""Raise this by two when the same file would give other pixels, so that old records are not reused.

A source with a fourth band has the number after it.
"""
FULL_DEPTH = 16

_BACKGROUNDS = {"white": 255, "grey": 128, "black": 0}


def _in_label_order(classes: list[str]) -> list[str]:
    if classes != sorted(set(classes)):
        raise ValueError("expected distinct names, in order")
    return classes


Classes = Annotated[list[str], AfterValidator(_in_label_order)]


class PixelFormat(Record):
    """What is unusual about the files of a source."""

    bit_depth: int | None = None
    """The bits in use in its 16-bit files, if it has any."""
    has_fourth_band: bool = False
    """One that is not declared to be transparency, such as infrared."""
    best_size: Annotated[int | None, ONLY_IF_SET] = None
    """What held-out images chose, if they are large enough for several sizes to be tried."""


class Preprocessing(Record):
    """The settings that decide a stored image's pixels. Datasets and models both record them."""

    image_size: int
    short_side: int
    background: int
    """The grey level shown through transparent pixels."""
    version: int
    bit_depth: Annotated[int | None, ONLY_IF_SET] = None
    """The bits that span black to white in a 16-bit file, where that is not all of them."""

    @classmethod
    def from_settings(cls, settings: Data, files: PixelFormat | None = None) -> Self:
        """As these settings ask for, for such files."""
        files = files or PixelFormat()
        depth = files.bit_depth if settings.bit_depth == "auto" else settings.bit_depth
        size = settings.size(files.best_size)
        return cls(
            image_size=size,
            short_side=round(size * 8 / 7),
            background=_BACKGROUNDS[settings.background],
            version=PREPROCESSING_VERSION + (1 if files.has_fourth_band else 0),
            bit_depth=None if depth == FULL_DEPTH else depth,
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
    layout: str = ""
    task: TaskName = "single_label"
    pixel_format: PixelFormat | None = None
    decisions: DecisionCounts | None = None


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
    pixel_format: PixelFormat | None = None
    """None until its files have been looked at."""
    source: str
    base: str
    """The folder that the index's paths start from."""
    content: str
    """`keys.of_images` for the images that were written."""
    knows_copies: bool = False
    """Whether its index says which images are copies."""
    unpacked: list[str]
    unlabelled: Annotated[str | None, ONLY_IF_SET] = None
    """The id of the dataset that has the images of `data.unlabelled`."""
    counts: Counts
    class_counts: dict[Split, list[int]]
    pixels: dict[Split, int]
    """How many a cache of decoded images would hold."""
    shards: list[Shard]
    id: str
    created: Time
