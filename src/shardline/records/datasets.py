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
"""The version of the preprocessing code.

Increase it by two whenever the same file would give different pixels, so that old records are not
reused. A source with a fourth band uses this number plus one.
"""
FULL_DEPTH = 16

_BACKGROUNDS = {"white": 255, "grey": 128, "black": 0}


def _in_label_order(classes: list[str]) -> list[str]:
    if classes != sorted(set(classes)):
        raise ValueError("expected distinct names, in order")
    return classes


Classes = Annotated[list[str], AfterValidator(_in_label_order)]


class PixelFormat(Record):
    """The properties of a source's files that affect preprocessing."""

    bit_depth: int | None = None
    """The number of bits in use in the source's 16-bit files, if it has any."""
    has_fourth_band: bool = False
    """Whether the files have a fourth band that is not declared as alpha, such as infrared."""
    has_pages: Annotated[bool | None, ONLY_IF_SET] = None
    """Whether some of the files hold several pages or frames, of which only the first is read."""
    best_size: Annotated[int | None, ONLY_IF_SET] = None
    """The image size chosen on held-out images, if they are large enough to try several sizes."""


class Preprocessing(Record):
    """The settings that decide a stored image's pixels. Datasets and models both record them."""

    image_size: int
    short_side: int
    background: int
    """The grey level shown through transparent pixels."""
    version: int
    bit_depth: Annotated[int | None, ONLY_IF_SET] = None
    """The number of bits that span black to white in a 16-bit file; None if all 16 do."""

    @classmethod
    def from_settings(cls, settings: Data, files: PixelFormat | None = None) -> Self:
        """Resolves the data settings for files with this pixel format."""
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
        """Returns the width and height at which an image is stored. Images are never enlarged."""
        scale = min(1.0, self.short_side / min(width, height))
        return round(width * scale), round(height * scale)


class Reading(Record):
    """How a source's paths are read. A root keeps it, so that their meaning does not change."""

    level: int | None = None
    """Which of the folders that could be classes gives the label, counted from the outermost."""
    wrappers: list[str] = []
    """The folders that only enclose the classes, and so are not counted."""
    keeps_parts: bool = False
    """Whether folders with generic names, such as `batch_1`, are counted."""
    left_out: list[str] = []
    """The folders at that level which are no classes."""
    has_variants: bool = False
    """Whether the level above holds versions of the same pictures, which then form groups."""
    pattern: str = ""
    """The regular expression that gives the label instead."""
    answers: dict[str, str | list[str]] = {}
    """The `data.*` settings by which the user chose. They apply again if the question recurs."""
    group_titles: Annotated[list[str] | None, ONLY_IF_SET] = None
    """The titles that the index's `group` column has in the label files."""


class ListingHeader(Stored):
    """The header of a scan, `scans/ID/scan.json`. Writing it commits the listing beside it."""

    source: str
    base: str
    notes: list[str]
    layout: str = ""
    task: TaskName = "single_label"
    pixel_format: PixelFormat | None = None
    decisions: DecisionCounts | None = None
    reading: Annotated[Reading | None, ONLY_IF_SET] = None


class Shard(Record):
    """One TFRecord file of a dataset."""

    path: str
    """The file's path, relative to the root."""
    split: Split
    records: int
    bytes: int
    crc32c: int


class Counts(Record):
    """The number of a source's files by outcome. The other four counts add up to `found`."""

    found: int
    written: int
    duplicate: int
    rejected: int
    ignored: int


class Manifest(Stored):
    """A dataset's manifest, `datasets/ID/manifest.json`. Writing it commits the dataset."""

    task: TaskName = "single_label"
    classes: Classes
    preprocessing: Preprocessing
    pixel_format: PixelFormat | None = None
    """The format of the source's files; None until they have been inspected."""
    source: str
    reading: Annotated[Reading | None, ONLY_IF_SET] = None
    base: str
    """The folder that the index's paths are relative to."""
    content: str
    """The `keys.of_images` hash of the images that were written."""
    knows_copies: bool = False
    """Whether the index records which images are near-duplicates of each other."""
    unpacked: list[str]
    unlabelled: Annotated[str | None, ONLY_IF_SET] = None
    """The id of the dataset that has the images of `data.unlabelled`."""
    counts: Counts
    class_counts: dict[Split, list[int]]
    pixels: dict[Split, int]
    """The number of pixels that a cache of decoded images would hold, by split."""
    shards: list[Shard]
    lost_images: Annotated[dict[str, int] | None, ONLY_IF_SET] = None
    """By class, the images that have been erased from the dataset because they left the source."""
    id: str
    created: Time


class Replacement(Stored):
    """What is left of a dataset from which images were erased, `datasets/ID/replaced.json`."""

    dataset: str
    """The id of the dataset that has the other images."""
