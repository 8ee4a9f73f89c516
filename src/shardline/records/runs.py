"""The records of a run: what was asked for, and each step's result."""

from typing import Annotated, Generic, Literal, Self, TypeVar

from pydantic import model_validator

from shardline.records.base import (
    ONLY_IF_SET,
    Failure,
    OptionalRootPath,
    Record,
    RootPath,
    SettingValues,
    Stored,
    Time,
)
from shardline.records.datasets import Counts, Outcome, Split, TaskName
from shardline.records.evaluations import (
    AuditSummary,
    ComparisonSummary,
    LeftOut,
    Metrics,
    NextStep,
    ProductionComparison,
    Verdict,
)
from shardline.records.models import Hardware, Training
from shardline.records.reviews import DecisionCounts

Result = TypeVar("Result", bound=Record)

StepName = Literal["scan", "shard", "train", "evaluate", "promote"]
Command = Literal["run", "shard", "train", "evaluate", "promote", "audit", "drift"]
"""`run` for the whole pipeline, otherwise the one step that was asked for."""
Status = Literal["promoted", "kept", "unchanged", "done", "failed", "unfinished", "damaged"]
Change = Literal["added", "removed", "relabelled", "renamed", "moved"]


class RunRequest(Stored):
    """`runs/ID/run.json`."""

    command: Command
    source: str
    force: bool
    given: SettingValues
    """The settings that the user gave."""
    settings: dict[str, SettingValues]
    time: Time
    number: int = 0
    """Orders the runs of a root, since a clock may be wrong. Runs with the same go by `time`."""
    recorded: list[str]
    """The steps that have left a record, so that a deleted one is missed."""
    lost: list[str] = []
    """The steps whose records were damaged, and have been set aside."""


class RunCounter(Stored):
    """A cache of the highest `RunRequest.number`."""

    number: int


class StepOutcome(Stored, Generic[Result]):
    """`runs/ID/STEP.json`: a result or an error."""

    result: Annotated[Result | None, ONLY_IF_SET] = None
    error: Annotated[Failure | None, ONLY_IF_SET] = None
    seconds: Annotated[float | None, ONLY_IF_SET] = None
    crc32c: dict[str, int] = {}
    """Of the reports that the step wrote."""
    time: Time

    @model_validator(mode="after")
    def _has_ended(self) -> Self:
        if self.result is None and self.error is None:
            raise ValueError("expected a result or an error")
        return self


class Fingerprint(Record):
    """Of a source."""

    images: str
    """`keys.of_images`."""
    unlabelled: Annotated[str | None, ONLY_IF_SET] = None
    """The same, of `data.unlabelled`."""


class QuickScan(Stored):
    """What a scan made of a source, which holds for as long as its files stay as they are."""

    settings: str
    """A digest of them, the release and the number of decisions."""
    state: str
    fingerprint: Fingerprint
    found: int
    printed: list[str]


class ScanResult(Record):
    """What a scan found. A scan for `shard` alone compares nothing, and counts as changed."""

    found: int
    changed: bool
    reason: str = ""
    listing: str | None = None
    fingerprint: Fingerprint | None = None
    baseline: str | None = None
    """The run that the source and the settings were compared with."""
    hardware: Hardware | None = None
    """What the scan took the train step to have."""
    registered: str | None = None


class DatasetSummary(Record):
    """A dataset in brief."""

    id: str
    manifest: RootPath
    index: RootPath
    task: TaskName = "single_label"
    classes: list[str]
    splits: dict[Split, int]
    counts: Counts


class SkippedFile(Record):
    """A file that was not written."""

    path: str
    outcome: Outcome
    reason: str


class DataflowJob(Record):
    """The addresses of a job, for people and for programs."""

    console: str
    uri: str


class ShardResult(DatasetSummary):
    """The dataset, and what making it took."""

    layout: str = ""
    decoded: int
    unavailable: int
    changes: dict[Change, int]
    near_duplicates: int
    decisions: Annotated[DecisionCounts | None, ONLY_IF_SET] = None
    unlabelled: Annotated[Counts | None, ONLY_IF_SET] = None
    """What became of the files of `data.unlabelled`."""
    skipped: list[SkippedFile]
    notes: list[str]
    report: RootPath
    findings: RootPath
    dataflow: list[DataflowJob]


class TrainResult(Training):
    """The trained model. On a host other than the chief it has no id and no path."""

    model: str | None
    name: str
    folder: OptionalRootPath = None
    saved_model: OptionalRootPath
    """None until something has asked for it."""
    dataset: str
    parent: str | None
    reused: bool


class SourceImages(Record):
    """What became of the files of a source that a model was scored on."""

    path: str
    counts: Counts
    left_out: LeftOut
    notes: list[str]


class Measured(Record):
    """What a model gets on the test images, and what it costs on this machine."""

    model: str
    name: str
    headline: float
    accuracy: float
    size_bytes: int
    latency_ms: float


class EvaluateResult(Metrics):
    """A model's score, and the verdict on it."""

    model: str
    dataset: str
    """Empty for a source that was scored alone."""
    source: Annotated[SourceImages | None, ONLY_IF_SET] = None
    seen: int
    """How many of the test images the model was trained or validated on."""
    images_per_second: float
    comparisons: list[ComparisonSummary]
    """With the champion, on the test images."""
    other_comparisons: list[ComparisonSummary] = []
    """With the champion, on other evidence."""
    production: list[ProductionComparison] = []
    """With the champion, and perhaps an earlier one, on served images."""
    teacher_and_student: Annotated[tuple[Measured, Measured] | None, ONLY_IF_SET] = None
    verdict: Verdict
    audit: AuditSummary | None = None
    next_steps: list[NextStep] = []
    report: RootPath
    predictions: RootPath
    findings: Annotated[OptionalRootPath, ONLY_IF_SET] = None
    """For a source: the files that could not be used, and why."""


class PromoteResult(Record):
    """How a run that trained ended."""

    status: Literal["promoted", "kept"]
    reason: str
    model: str
    registered: str | None
    champion: str | None
    warnings: list[str] = []


class RunSummary(Record):
    """A run as `status` and `run` show it. An unchanged run has the results of its baseline."""

    id: str
    command: Command
    source: str
    status: Status
    reason: str
    settings: SettingValues = {}
    """Those that the user gave, by dotted key."""
    model_name: str | None = None
    started: Time
    ended: Time | None
    dataset: ShardResult | None
    training: TrainResult | None
    evaluation: EvaluateResult | None
    error: Failure | None
    registered: str | None = None
    """The champion's version on Vertex AI, if this run saw to it."""
    warnings: list[str] = []
    log: Annotated[str | None, ONLY_IF_SET] = None
    job: Annotated[str | None, ONLY_IF_SET] = None
    console: Annotated[str | None, ONLY_IF_SET] = None
