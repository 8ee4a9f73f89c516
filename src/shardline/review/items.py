"""The images that wait in the review queues."""

from dataclasses import dataclass, replace
from typing import Literal

from shardline.records.reviews import Captured, Names
from shardline.records.thresholds import UNFAMILIAR, UNLIKE_GOOD, UNSURE
from shardline.review.embedder import File
from shardline.table.examples import IN_ROOT, Example

Queue = Literal["captured", "sample", "suspects", "copies", "unlabelled"]


@dataclass(frozen=True, slots=True)
class Item:
    """An image that waits for review. The lower its `rank`, the earlier it is shown."""

    file: File
    queue: Queue
    suggested: Names
    rank: float
    note: str = ""
    given: Names | None = None
    """The image's current labels, if it is in the dataset."""
    is_sample: bool = False
    group: str = ""
    """For an image with no suggestion, the name of the group of images that are like it."""
    is_unfamiliar: bool = False
    """Whether the model found it unlike its training images, or unlike the good parts."""
    needs_review: bool = False

    @property
    def id(self) -> str:
        """The image's id."""
        return self.file.example.id


def answered_item(file: File, queue: Queue, answer: Names, confidence: float, reason: str) -> Item:
    """Returns the item for an image that a model has answered. The least sure come first."""
    note = note_on(confidence) + ("" if reason in ("", UNSURE) else f", {reason}")
    is_unfamiliar = reason in (UNFAMILIAR, UNLIKE_GOOD)
    return Item(
        file,
        queue,
        answer,
        confidence,
        note,
        is_unfamiliar=is_unfamiliar,
        needs_review=bool(reason),
    )


def captured_item(record: Captured) -> Item:
    """Returns the queue item for an image that a server captured.

    The random sample is ranked by image id, which is a hash. So however few of its first images are
    reviewed, they are an unbiased sample.
    """
    example = Example(
        record.name or record.request, record.image, location=IN_ROOT + record.file.encode()
    )
    item = answered_item(
        File(example, ""), "captured", record.answer, record.confidence, record.reason
    )
    item = replace(item, note=f"{item.note}; {record.time[:16].replace('T', ' ')} UTC")
    if record.is_sample:
        return replace(item, queue="sample", rank=int(record.image[:8], 16), is_sample=True)
    return item


def note_on(confidence: float) -> str:
    """Formats the confidence of a suggestion."""
    return f"{confidence:.0%} sure"
