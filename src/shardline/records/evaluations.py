"""The records of a model's score and the verdict on it, of an audit, and of drift."""

from typing import Annotated, Literal

from shardline.records.base import ONLY_IF_SET, Record, RootPath
from shardline.records.thresholds import ReviewScore

Evidence = Literal["test", "accepted", "held_out", "seen"]
"""What two models are compared on. `evaluation/comparison.py` says which images each stands for."""

DRIFT_FALSE_ALARMS = 0.01


class ClassScore(Record):
    """How one class fared."""

    precision: float
    recall: float
    f1: float
    count: int
    worth: float = 0.0
    """How many independent images would say as much."""
    interval: list[float] = [0.0, 1.0]
    """Of `score`, at 95%."""
    average_precision: Annotated[float | None, ONLY_IF_SET] = None
    threshold: Annotated[float | None, ONLY_IF_SET] = None
    with_held_out: Annotated["ClassScore | None", ONLY_IF_SET] = None
    """With few test images: on those and the images that training held out."""

    @property
    def score(self) -> float:
        """The figure that the gate goes by."""
        return self.recall if self.average_precision is None else self.average_precision

    @property
    def best_estimate(self) -> "ClassScore":
        """On as many images as it takes."""
        return self.with_held_out or self


class ConfidenceBin(Record):
    """How often answers of about the same confidence were right."""

    confidence: float
    accuracy: float
    count: int


class Confusion(Record):
    """Rows are true classes, and columns predictions."""

    labels: list[str]
    rows: list[list[int]]


class Score(Record):
    """How a model did on some images, with 95% intervals."""

    count: int
    groups: Annotated[int | None, ONLY_IF_SET] = None
    """If the images come in groups, the intervals and tests count those."""
    accuracy: float
    """With several labels per image, the share of images whose labels are all right."""
    accuracy_interval: list[float]
    mean_average_precision: Annotated[float | None, ONLY_IF_SET] = None
    mean_average_precision_interval: Annotated[list[float] | None, ONLY_IF_SET] = None

    @property
    def score(self) -> float:
        """The figure that the gate goes by."""
        return self.accuracy if self.mean_average_precision is None else self.mean_average_precision

    @property
    def interval(self) -> list[float]:
        """Of `score`."""
        return self.mean_average_precision_interval or self.accuracy_interval

    @property
    def units(self) -> int:
        """The groups, or else the images."""
        return self.groups or self.count


class Metrics(Score):
    """The figures of one model on one test set. All are finite, whatever the model answered."""

    mean_recall: Annotated[float | None, ONLY_IF_SET] = None
    """With one label per image: over the classes with test images, and `scored_on_held_out`."""
    mean_recall_interval: Annotated[list[float] | None, ONLY_IF_SET] = None
    scored_on_held_out: list[str] = []
    """Classes with no test image. The headline scores them on images that training held out."""
    guessing: float | None = None
    """The `score` of a model that does not look at the images."""
    top_k: int
    top_k_accuracy: float
    macro_f1: float
    log_loss: float
    calibration_error: float
    reliability: list[ConfidenceBin]
    per_class: dict[str, ClassScore]
    confusion: Confusion
    slices: dict[str, dict[str, Score]] = {}
    """By column of the label file, and then by its value."""
    review: ReviewScore | None = None

    @property
    def headline(self) -> float:
        """The score in which every class counts the same."""
        return self.score if self.mean_recall is None else self.mean_recall

    @property
    def headline_interval(self) -> list[float]:
        """Of `headline`."""
        return self.mean_recall_interval or self.interval


class LeftOut(Record):
    """The test images on which models could not be judged fairly, by reason."""

    other_classes: int = 0
    seen: int = 0
    similar: int = 0


class PartComparison(Record):
    """Each model's score on one class or slice. The p-value is that of a fall."""

    count: int
    score: float
    challenger_score: float
    p_value: float


class ComparisonSummary(Record):
    """A challenger against the rival `model`, on the same images."""

    model: str
    evidence: Evidence = "test"
    count: int
    left_out: LeftOut
    new_classes: list[str]
    removed_classes: list[str]
    score: float
    challenger_score: float
    difference: float
    difference_interval: list[float]
    gained: int
    lost: int
    p_value: float
    per_class: dict[str, PartComparison]
    slices: dict[str, dict[str, PartComparison]] = {}


class NextStep(Record):
    """Something worth doing, the evidence for it, and the command."""

    advice: str
    command: str


class ScoreKey(Record):
    """Names one of the scores that the gate watches."""

    evidence: Evidence
    with_new_classes: bool
    """Whether the challenger had new classes. Those runs have a tolerance of their own."""
    part: Literal["overall", "class", "class_mean", "slice"]
    name: str = ""
    """The class, or the slice's value."""
    column: str = ""
    """The slice's column."""


class CumulativeRegression(Record):
    """How far a champion is below the best level that earlier champions have shown in one score."""

    score: ScoreKey
    share: float
    """Negative for a lead that may yet be sampling error."""
    images: int
    """That it was last measured on."""


class Overturned(Record):
    """How many clear answers of an earlier model a challenger changes."""

    count: int
    """The served images that were compared."""
    overturned: int
    test_count: int
    test_overturned: int
    is_excessive: bool
    """Whether it overturns so many more in production that a person must look."""


class ProductionComparison(Record):
    """A challenger against the earlier `model`, on served images."""

    model: str
    overall: Overturned
    per_class: dict[str, Overturned]
    """By the earlier model's answer, for the classes in which any was overturned."""
    feedback: Overturned
    """Counts the labels that both models clearly contradict: new feedback, and on test images."""


class Decision(Record):
    """Whether a model passes the gate, and why in one sentence."""

    promote: bool
    reason: str
    best: str | None = None
    """An earlier champion that did better than this model on the test images."""
    cumulative_regressions: list[CumulativeRegression] = []
    """For the next challenger to be held to."""
    before_feedback: Annotated[str | None, ONLY_IF_SET] = None
    """If it learnt from feedback: the last champion that did not, or that a person chose."""
    not_compared: list[str] = []
    """The champion's classes that had too few images that were new to both models."""
    warning: Annotated[str | None, ONLY_IF_SET] = None
    needs_person: bool = False
    """Whether it stays out for want of a decision, and not for being worse than the champion."""


class Verdict(Decision):
    """A decision, with the champion and the entry of its log that it was made against."""

    champion: str | None
    champion_entry: int
    lost_images: dict[str, int] = {}
    """`ChampionEntry.lost_images`, should the model be promoted."""


class CurvePoint(Record):
    """How a linear probe that learnt from so many images did on others."""

    images: int
    score: float
    margin: float
    """Two standard errors of the change from the point before."""


class AuditSummary(Record):
    """In counts."""

    images: int
    likely_wrong: int
    outlier_count: int
    copy_count: int
    test_copy_count: int = 0
    """The copies that are test images. The others are validation images."""
    learning_curve: list[CurvePoint]
    """Only for a frozen backbone. Other features have learnt from all the images already."""


class Suspect(Record):
    """An image for which the other images suggest another label."""

    path: str
    label: str
    suggested: str
    score: float
    """From 0 to 1; the higher, the likelier that the label is wrong."""
    likely: bool
    split: str


class Outlier(Record):
    """An image unlike the others."""

    path: str
    label: str
    score: float
    """Robust standard deviations beyond the usual distance."""
    split: str


class Copy(Record):
    """A held-out image that is a crop, a mirror image or a copy of one in another split."""

    path: str
    split: str
    original: str
    original_split: str


class AuditResult(AuditSummary):
    """Each list has the likeliest first, and is cut off at 10,000. The table has every image."""

    model: str
    dataset: str
    suspects: list[Suspect]
    outliers: list[Outlier]
    copies: list[Copy]
    report: RootPath
    table: RootPath


class DriftTest(Record):
    """One way in which the images could differ."""

    name: Literal["strangers", "features", "classes"]
    finding: str
    p_value: float
    alarm: bool


class ClassShare(Record):
    """How often a class is predicted."""

    before: float
    now: float


class DriftResult(Record):
    """`drifted` if any test raised an alarm."""

    drifted: bool
    reason: str
    false_alarm_rate: float
    model: str
    found: int
    count: int
    """The images that were compared: a random draw, if many were found."""
    unreadable: int
    tests: list[DriftTest]
    classes: dict[str, ClassShare]
    strangest: list[str]
    report: RootPath
