"""The records of the thresholds that mark predictions for review, and of how they perform."""

import math
from typing import Annotated, Literal

from shardline.records.base import ONLY_IF_SET, Record, stored_as

Reason = Literal[
    "low confidence",
    "unlike the training images",
    "unlike the good parts",
    "may be a class that must not be missed",
]
UNSURE: Reason = "low confidence"
UNFAMILIAR: Reason = "unlike the training images"
UNLIKE_GOOD: Reason = "unlike the good parts"
MAY_MISS: Reason = "may be a class that must not be missed"
NO_ANSWER = "unreadable"
"""The reason for review of an image that got an `error` in place of an answer."""


class Coverage(Record):
    """The number of predictions with at least this confidence, and how many of them were right."""

    confidence: float
    answered: int
    right: int


class RecallTarget(Record):
    """A recall target for classes that must not be missed.

    A prediction that lacks these classes is marked for review if they are likely enough.
    """

    classes: list[str]
    recall: float
    """The target recall."""
    least_probability: float
    """The threshold on the sum of the classes' probabilities."""
    least_score: Annotated[float | None, ONLY_IF_SET] = None
    """The threshold on the anomaly score, which takes that one's place for all defects together."""
    held_out: int
    """The number of held-out images of these classes that the threshold was fitted on."""
    held_out_needed: int
    """The fewest held-out images that could show that the target is met."""


class RecallTargetScore(RecallTarget):
    """A recall target, and how it performed on labelled images."""

    images: int
    """The number of images of the target's classes."""
    found: int
    """How many of `images` were predicted as one of the classes, or marked for review."""
    others: int
    false_alarms: int
    p_value: float
    """The probability of finding this few or fewer, if the target is met."""


class Balanced(Record):
    """The held-out coverage, reweighted so that the most common label has half of the weight.

    Where most images have one label, always predicting it would meet a plain precision target.
    """

    commonest: str
    held_out: list[Coverage]
    worth_each: float


class Escapes(Record):
    """Counts the images of other labels that got the most common one and no mark for review."""

    commonest: str
    others: int
    passed: int


class Inspection(Record):
    """How a model with a normal class scores a part, and which parts it passes."""

    normal: str
    knows_defects: bool
    """Whether it was trained on defects. If not, its other class is `anomaly`."""
    centre: float
    """The median log distance of held-out good parts from the other good parts."""
    scale: float
    """The robust standard deviation of that log distance."""
    head_weight: float
    """The weight in the anomaly score of the head's log loss for the normal class."""
    false_rejects: float
    """The target share of good parts whose anomaly score is above the threshold."""
    threshold: float
    needs_confidence: bool = False
    """Whether a part must also reach the confidence threshold in order to pass."""


class Rate(Record):
    """A count of images among a total, with the 95% interval of its share."""

    count: int
    total: int
    interval: list[float]


class Review(Record):
    """The thresholds by which a model marks predictions as `needs_review`."""

    precision: float
    """The target precision of the predictions that are not marked."""
    least_confidence: float | None
    """The confidence threshold. None if the target is out of reach, so everything is marked."""
    most_distance: float | None
    """The threshold on the distance from the training images. None if they were too few."""
    held_out: list[Coverage]
    """The held-out coverage curve, from the most confident predictions to all of them. It is enough
    to derive the threshold for any other target."""
    worth_each: float = 1.0
    """The effective sample size of each held-out image, which is below 1 if groups correlate."""
    balanced: Annotated[Balanced | None, ONLY_IF_SET] = None
    """The reweighted coverage, if over half of the images have one label. The threshold must meet
    the target on it too."""
    recall_targets: Annotated[list[RecallTarget] | None, ONLY_IF_SET, stored_as("watches")] = None
    inspection: Annotated[Inspection | None, ONLY_IF_SET] = None

    def close_calls(self, logit_error: float) -> float:
        """Estimates the share of held-out answers that such an error in each logit could change.

        Those are near a tie, or near the confidence threshold.
        """

        def log_odds(confidence: float) -> float:
            return math.log((confidence + 1e-9) / (1 - confidence + 1e-9))

        margin, close, counted = 2 * logit_error, 0, 0
        threshold = log_odds(self.least_confidence or 0)
        for point in self.held_out:
            odds = log_odds(point.confidence)
            if odds < margin or abs(odds - threshold) < margin:
                close += point.answered - counted
            counted = point.answered
        return close / max(1, counted)


class ReviewScore(Record):
    """How the `Review` thresholds performed on labelled images."""

    target: float
    least_confidence: float | None
    held_out: int
    """The number of images that the threshold was fitted on. With 0, no prediction is marked as low
    confidence."""
    held_out_needed: int = 0
    """The fewest held-out images that could show that the target is met."""
    answered: int
    """The number of predictions that were not marked for review."""
    precision: float | None
    """The share of the unmarked predictions that were right."""
    marked: dict[Reason, int]
    escapes: Annotated[Escapes | None, ONLY_IF_SET] = None
    recall_targets: Annotated[list[RecallTargetScore] | None, ONLY_IF_SET, stored_as("watches")] = (
        None
    )
