"""The records of captured images, and of what people have decided about images."""

import base64

from shardline.records.base import Record, Stored, Time

CAPTURED, KEPT = "review/captured", "review/images"
"""The oldest captured images make room for new ones. One that gets a label is copied, for good."""
EXPORTED = "review/exported"
"""Copies of the captured images that an exported table lists, which no server evicts."""
RECENT = "review/recent"
ANSWER_KEY_FILE = "review/answer-ids.key"
"""The secret with which servers sign the ids of their answers."""

Names = list[str]
"""An image's classes, in order."""


class Captured(Stored):
    """`review/captured/IMAGE.json`, which commits the image beside it."""

    request: str
    """The `id` that the reply carried."""
    image: str
    file: str
    """Relative to the root."""
    name: str
    """What the client called it, if anything."""
    time: Time
    model: str
    answer: Names
    confidence: float
    reason: str
    """Why it needs review; empty if it does not."""
    is_sample: bool
    """Whether the lot fell on it, whatever its answer."""


class RecentImage(Stored):
    """`review/recent/NUMBER.json`: one image of the sample that the gate compares models on."""

    image: str
    """The id of the file that was sent."""
    name: str
    pixels: str
    """The shrunk JPEG or PNG, in base64."""

    @property
    def file_bytes(self) -> bytes:
        """The shrunk JPEG or PNG."""
        return base64.b64decode(self.pixels)


class ImageDecision(Record):
    """It holds for as long as the source says of the image what it said then."""

    image: str
    path: str
    """Where the person saw it."""
    labels: Names | None
    """None leaves it out."""
    source: Names | None
    """None if the source did not have it."""
    file: str = ""
    """The root's copy of one that the source did not have."""
    size: int = 0
    """Of that."""
    sampled_answer: Names | None = None
    """What the server said, if the image is of its random sample."""


class DecisionCounts(Record):
    """What a scan made of the decisions."""

    added: int = 0
    relabelled: int = 0
    confirmed: int = 0
    left_out: int = 0
    overruled: int = 0
    """By a later change in the source."""
