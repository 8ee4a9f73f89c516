"""The records of model metrics, promotion verdicts, data audits and drift checks."""

from typing import Annotated, Literal

from shardline.records.base import ONLY_IF_SET, Record, RootPath
from shardline.records.thresholds import Rate, ReviewScore

Evidence = Literal["test", "accepted", "held_out", "seen"]
"""The set of images that two models are compared on. `evaluation/comparison.py` defines each."""

DRIFT_FALSE_ALARMS = 0.01


class ClassScore(Record):
    """The metrics of one class."""

    precision: float
    recall: float
    f1: float
    count: int
    worth: float = 0.0
    """The effective sample size: the number of independent images that would be as informative."""
    interval: list[float] = [0.0, 1.0]
    """The 95% confidence interval of `score`."""
    average_precision: Annotated[float | None, ONLY_IF_SET] = None
    threshold: Annotated[float | None, ONLY_IF_SET] = None
    with_held_out: Annotated["ClassScore | None", ONLY_IF_SET] = None
    """If test images are few, the metrics on them plus the images that training held out."""

    @property
    def score(self) -> float:
        """The metric that the gate uses: average precision if there is one, otherwise recall."""
        return self.recall if self.average_precision is None else self.average_precision

    @property
    def best_estimate(self) -> "ClassScore":
        """The metrics that include held-out images if there are any, otherwise these."""
        return self.with_held_out or self


class ConfidenceBin(Record):
    """One bin of a reliability diagram: the accuracy of predictions of similar confidence."""

    confidence: float
    accuracy: float
    count: int


class Confusion(Record):
    """A confusion matrix. Rows are true classes, and columns are predicted classes."""

    labels: list[str]
    rows: list[list[int]]


class Score(Record):
    """A model's score on a set of images, with 95% confidence intervals."""

    count: int
    groups: Annotated[int | None, ONLY_IF_SET] = None
    """The number of groups, if images are grouped. Intervals and tests then count groups."""
    accuracy: float
    """The share of images that are predicted correctly; for multi-label tasks, in every label."""
    accuracy_interval: list[float]
    mean_average_precision: Annotated[float | None, ONLY_IF_SET] = None
    mean_average_precision_interval: Annotated[list[float] | None, ONLY_IF_SET] = None

    @property
    def score(self) -> float:
        """The metric that the gate uses: mean average precision if there is one, else accuracy."""
        return self.accuracy if self.mean_average_precision is None else self.mean_average_precision

    @property
    def interval(self) -> list[float]:
        """The 95% confidence interval of `score`."""
        return self.mean_average_precision_interval or self.accuracy_interval

    @property
    def units(self) -> int:
        """The number of independent units: groups if there are any, otherwise images."""
        return self.groups or self.count


class InspectionScore(Record):
    """The further results of a model with a normal class."""

    normal: str
    knows_defects: bool
    target: float
    """The share of false rejects that the threshold aims at."""
    auroc: float | None
    """How well the anomaly score ranks defects above good parts. None without both."""
    escapes_by_class: dict[str, Rate]
    uses_held_out: bool
    """Whether the defects are those that training held out, since the test images have none."""


class Metrics(Score):
    """The metrics of one model on one test set. All are finite, whatever the model predicted."""

    mean_recall: Annotated[float | None, ONLY_IF_SET] = None
    """For single-label tasks, the mean recall over the classes that have test images and those in
    `scored_on_held_out`."""
    mean_recall_interval: Annotated[list[float] | None, ONLY_IF_SET] = None
    scored_on_held_out: list[str] = []
    """Classes with no test image. The headline scores them on images that training held out."""
    guessing: float | None = None
    """The chance level: the `score` of a model that does not look at the images."""
    top_k: int
    top_k_accuracy: float
    macro_f1: float
    log_loss: float
    calibration_error: float
    reliability: list[ConfidenceBin]
    per_class: dict[str, ClassScore]
    confusion: Confusion
    slices: dict[str, dict[str, Score]] = {}
    """The score of each slice, by column of the label file and then by that column's value."""
    review: ReviewScore | None = None
    inspection: Annotated[InspectionScore | None, ONLY_IF_SET] = None
    escapes: Annotated[Rate | None, ONLY_IF_SET] = None
    """For a model with a normal class, the defects that pass as good with no review."""
    false_rejects: Annotated[Rate | None, ONLY_IF_SET] = None
    """For such a model, the good parts that get another label or need review."""

    @property
    def names_classes(self) -> bool:
        """False for a model that has seen only good parts, and calls every defect `anomaly`."""
        return not self.inspection or self.inspection.knows_defects

    @property
    def headline(self) -> float:
        """The score in which every class counts the same."""
        return self.score if self.mean_recall is None else self.mean_recall

    @property
    def headline_interval(self) -> list[float]:
        """The 95% confidence interval of `headline`."""
        return self.mean_recall_interval or self.interval


class LeftOut(Record):
    """The number of test images that were left out to keep a score fair, by reason."""

    other_classes: int = 0
    seen: int = 0
    similar: int = 0


class PartComparison(Record):
    """The champion's and the challenger's score on one class or slice.

    `p_value` is that of the test for a drop in the score.
    """

    count: int
    score: float
    challenger_score: float
    p_value: float


class ComparisonSummary(Record):
    """A comparison of a challenger with the champion `model`, on the same images."""

    model: str
    evidence: Evidence = "test"
    is_inspection: Annotated[bool | None, ONLY_IF_SET] = None
    """Whether it only counts if an image passes or is held up, whatever its kind of defect."""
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
    """A recommended action, with the evidence for it and the command to run."""

    advice: str
    command: str


class ScoreKey(Record):
    """Identifies one of the scores that the gate tracks."""

    evidence: Evidence
    with_new_classes: bool
    """Whether the challenger had new classes. Those runs have a tolerance of their own."""
    part: Literal["overall", "class", "class_mean", "slice", "inspection"]
    name: str = ""
    """The class, or the slice's value."""
    column: str = ""
    """The slice's column."""


class CumulativeRegression(Record):
    """How far a champion is below the best level that earlier champions have shown in one score."""

    score: ScoreKey
    share: float
    """The size of the regression. It is negative for a lead that may still be sampling error."""
    images: int
    """The number of images that the score was last measured on."""


class Overturned(Record):
    """Counts the confident predictions of an earlier model that a challenger changes."""

    count: int
    """The number of served images that were compared."""
    overturned: int
    test_count: int
    test_overturned: int
    is_excessive: bool
    """Whether so many more change on served images than on test images that a person must look."""


class ProductionComparison(Record):
    """A comparison of a challenger with the earlier `model`, on served images."""

    model: str
    overall: Overturned
    per_class: dict[str, Overturned]
    """The counts by the earlier model's predicted class, for classes with any overturned."""
    feedback: Overturned
    """Counts the labels that both models clearly contradict, in new feedback and on test images."""


class Decision(Record):
    """Whether a model passes the gate, and why in one sentence."""

    promote: bool
    reason: str
    best: str | None = None
    """An earlier champion that did better than this model on the test images."""
    cumulative_regressions: list[CumulativeRegression] = []
    """The regressions that are carried forward, and count against the next challenger."""
    before_feedback: Annotated[str | None, ONLY_IF_SET] = None
    """For a model trained on feedback, the last champion that was not, or that a person chose."""
    not_compared: list[str] = []
    """The champion's classes with too few images that neither model had seen."""
    warning: Annotated[str | None, ONLY_IF_SET] = None
    needs_person: bool = False
    """Whether the model is held back for a person's decision, rather than for being worse."""


class Verdict(Decision):
    """A decision, with the champion and the champion log entry that it was made against."""

    champion: str | None
    champion_entry: int
    lost_images: dict[str, int] = {}
    """The value of `ChampionEntry.lost_images` to record if the model is promoted."""


class CurvePoint(Record):
    """One point of a learning curve: the held-out score of a linear probe fitted to `images`."""

    images: int
    score: float
    margin: float
    """Two standard errors of the change from the previous point."""


class AuditSummary(Record):
    """The counts of a data audit's findings, and the learning curve."""

    images: int
    likely_wrong: int
    outlier_count: int
    copy_count: int
    test_copy_count: int = 0
    """The number of near-duplicates that are test images. The rest are validation images."""
    learning_curve: list[CurvePoint]
    """The score by training set size. It is only computed for a frozen backbone, because any other
    backbone has already been trained on all the images."""


class Suspect(Record):
    """An image that may be mislabelled, because the other images suggest another label."""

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
    """How far the image's distance exceeds the typical one, in robust standard deviations."""
    split: str


class Copy(Record):
    """A held-out image that is a crop, a mirror image or a copy of one in another split."""

    path: str
    split: str
    original: str
    original_split: str


class AuditResult(AuditSummary):
    """The findings of a data audit.

    Each list has the most likely finding first, and is cut off at 10,000. `table` has every image.
    """

    model: str
    dataset: str
    suspects: list[Suspect]
    outliers: list[Outlier]
    copies: list[Copy]
    report: RootPath
    table: RootPath


class DriftTest(Record):
    """The result of one statistical test for drift."""

    name: Literal["strangers", "features", "classes"]
    finding: str
    p_value: float
    alarm: bool


class ClassShare(Record):
    """The share of predictions that one class gets, in the reference images and in the new ones."""

    before: float
    now: float


class DriftResult(Record):
    """The result of a drift check. `drifted` is true if any test raised an alarm."""

    drifted: bool
    reason: str
    false_alarm_rate: float
    model: str
    found: int
    count: int
    """The number of images that were compared. If many were found, they are a random sample."""
    unreadable: int
    tests: list[DriftTest]
    classes: dict[str, ClassShare]
    strangest: list[str]
    report: RootPath
