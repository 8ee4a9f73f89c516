"""The records of captured images, and of what people have decided about images."""

import base64
from typing import Annotated

from shardline.records.base import ONLY_IF_SET, Record, Stored, Time

CAPTURED, KEPT = "review/captured", "review/images"
"""The folders of captured and of labelled images. The oldest captured images are evicted to make
room for new ones. An image that gets a label is copied to `KEPT` permanently."""
EXPORTED = "review/exported"
"""Copies of the captured images that an exported table lists, which no server evicts."""
RECENT = "review/recent"
CLAIMS = "cache/reviewers"
ANSWER_KEY_FILE = "review/answer-ids.key"
"""The secret with which servers sign the ids of their answers."""

Names = list[str]
"""An image's class names, in order."""


class Captured(Stored):
    """A served image's record, `review/captured/IMAGE.json`. Writing it commits the image."""

    request: str
    """The `id` in the server's response."""
    image: str
    file: str
    """The image's path, relative to the root."""
    name: str
    """The client's name for the image, if it gave one."""
    time: Time
    model: str
    answer: Names
    confidence: float
    reason: str
    """Why the prediction needs review; empty if it does not."""
    is_sample: bool
    """Whether the image is in the random sample, which is drawn regardless of the prediction."""


class RecentImage(Stored):
    """One served image in the sample that the gate compares models on.

    It is stored as `review/recent/NUMBER.json`.
    """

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
    """A review decision on one image. It applies until the source's labels for the image change."""

    image: str
    path: str
    """The image's path when it was reviewed."""
    labels: Names | None
    """The labels that were decided on. None excludes the image."""
    source: Names | None
    """The source's labels at the time; None if the source did not have the image."""
    file: str = ""
    """The path of the root's copy, for an image that the source did not have."""
    size: int = 0
    """The size of `file`, in bytes."""
    sampled_answer: Names | None = None
    """The server's prediction, if the image is in the server's random sample."""
    is_test: Annotated[bool | None, ONLY_IF_SET] = None
    """Whether the image is in a `Project`'s random sample, and so in the test split."""


class Project(Record):
    """The unlabelled images that a root was started from, by `shardline review PATH`."""

    folders: list[str]
    classes: Names
    """The names that `--classes` gave, which need not have labels yet."""
    descriptions: dict[str, str]
    test_share: float
    """The share of the images that are set aside, by a hash of their ids, for the test split."""


class Claim(Record):
    """The waiting images that one reviewer has on the screen."""

    who: str
    images: list[str]


class ClaimList(Stored):
    """The claims of one application's reviewers, in the folder `CLAIMS`."""

    claims: list[Claim]


class DecisionCounts(Record):
    """The number of review decisions by their effect on a scan."""

    added: int = 0
    relabelled: int = 0
    confirmed: int = 0
    left_out: int = 0
    overruled: int = 0
    """The decisions that no longer apply because the source has changed since."""
