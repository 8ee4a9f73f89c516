"""The records of a run: what was asked for, and each step's result."""

from typing import Annotated, Generic, Literal, Self, TypeVar

from pydantic import model_validator

from shardline.base import notebook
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
"""The command that started a run: `run` for the whole pipeline, otherwise a single step."""
Status = Literal["promoted", "kept", "unchanged", "done", "failed", "unfinished", "damaged"]
Change = Literal["added", "removed", "relabelled", "renamed", "moved"]


class RunRequest(Stored):
    """The command and settings that a run was started with, stored as `runs/ID/run.json`."""

    command: Command
    source: str
    force: bool
    given: SettingValues
    """The settings that the user gave."""
    settings: dict[str, SettingValues]
    time: Time
    number: int = 0
    """The run's place in the root's order, since clocks may be wrong. `time` breaks ties."""
    recorded: list[str]
    """The steps that have written a record, so that a deleted record is noticed."""
    lost: list[str] = []
    """The steps whose records were damaged, and have been quarantined."""


class RunCounter(Stored):
    """A cache of the highest `RunRequest.number`."""

    number: int


class StartedBy(Stored):
    """Who started a run from the browser and why, stored as `runs/ID/started-by.json`."""

    who: str
    reason: str


class RunRow(Record):
    """What lists and charts show of a run."""

    id: str
    number: int
    command: Command
    status: Status
    reason: str
    started: Time
    model: str | None
    model_name: str | None
    images: int | None
    changes: dict[Change, int]
    score: float | None
    weakest: dict[str, float]
    """The scores of the weakest classes, the lowest first."""
    reports: list[str]
    """The names of the pages in the run's folder."""


class RunRows(Stored):
    """A cache of the rows of the runs that have ended."""

    rows: list[RunRow]


class StepOutcome(Stored, Generic[Result]):
    """A step's result or error, stored as `runs/ID/STEP.json`."""

    result: Annotated[Result | None, ONLY_IF_SET] = None
    error: Annotated[Failure | None, ONLY_IF_SET] = None
    seconds: Annotated[float | None, ONLY_IF_SET] = None
    crc32c: dict[str, int] = {}
    """The checksums of the reports that the step wrote."""
    time: Time

    @model_validator(mode="after")
    def _has_ended(self) -> Self:
        if self.result is None and self.error is None:
            raise ValueError("expected a result or an error")
        return self


class Fingerprint(Record):
    """The hashes that identify a source's content."""

    images: str
    """The `keys.of_images` hash of the source's images."""
    unlabelled: Annotated[str | None, ONLY_IF_SET] = None
    """The same hash for the images of `data.unlabelled`."""


class QuickScan(Stored):
    """The cached result of a scan, which is valid for as long as the source's files are
    unchanged."""

    settings: str
    """A digest of the settings, the release and the number of review decisions."""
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
    """The hardware that the scan expected the train step to have."""
    registered: str | None = None


class DatasetSummary(Record):
    """A summary of a dataset."""

    id: str
    manifest: RootPath
    index: RootPath
    task: TaskName = "single_label"
    classes: list[str]
    splits: dict[Split, int]
    counts: Counts


class SkippedFile(Record):
    """A source file that was not written to a shard, and why."""

    path: str
    outcome: Outcome
    reason: str


class DataflowJob(Record):
    """A Dataflow job's console URL and resource URI."""

    console: str
    uri: str


class ShardResult(DatasetSummary):
    """The result of the shard step: the dataset, and the work done to make it."""

    layout: str = ""
    decoded: int
    unavailable: int
    changes: dict[Change, int]
    near_duplicates: int
    decisions: Annotated[DecisionCounts | None, ONLY_IF_SET] = None
    unlabelled: Annotated[Counts | None, ONLY_IF_SET] = None
    """The number of files of `data.unlabelled`, by outcome."""
    skipped: list[SkippedFile]
    notes: list[str]
    report: RootPath
    findings: RootPath
    dataflow: list[DataflowJob]


class TrainResult(Training):
    """The result of the train step. On a host other than the chief it has no model id or path."""

    model: str | None
    name: str
    folder: OptionalRootPath = None
    saved_model: OptionalRootPath
    """The SavedModel's path; None until one has been requested."""
    dataset: str
    parent: str | None
    reused: bool


class SourceImages(Record):
    """The file counts of a source that a model was scored on."""

    path: str
    counts: Counts
    left_out: LeftOut
    notes: list[str]


class Measured(Record):
    """A model's test scores, and its size and latency on this machine."""

    model: str
    name: str
    headline: float
    accuracy: float
    size_bytes: int
    latency_ms: float


class EvaluateResult(Metrics):
    """The result of the evaluate step: a model's metrics, and the verdict on it."""

    model: str
    dataset: str
    """The dataset's id; empty if the model was scored directly on a source."""
    source: Annotated[SourceImages | None, ONLY_IF_SET] = None
    seen: int
    """How many of the test images the model was trained or validated on."""
    images_per_second: float
    comparisons: list[ComparisonSummary]
    """The comparisons with the champion on the test images."""
    other_comparisons: list[ComparisonSummary] = []
    """The comparisons with the champion on other sets of images."""
    production: list[ProductionComparison] = []
    """The comparisons on served images, with the champion and possibly an earlier one."""
    teacher_and_student: Annotated[tuple[Measured, Measured] | None, ONLY_IF_SET] = None
    verdict: Verdict
    audit: AuditSummary | None = None
    next_steps: list[NextStep] = []
    report: RootPath
    predictions: RootPath
    model_card: Annotated[OptionalRootPath, ONLY_IF_SET] = None
    findings: Annotated[OptionalRootPath, ONLY_IF_SET] = None
    """When a source was scored, the report of the files that could not be used, and why."""


class PromoteResult(Record):
    """The result of the promote step: whether the new model became the champion, and why."""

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
    """The settings that the user gave, by dotted key."""
    model_name: str | None = None
    started: Time
    ended: Time | None
    dataset: ShardResult | None
    training: TrainResult | None
    evaluation: EvaluateResult | None
    error: Failure | None
    registered: str | None = None
    """The champion's version on Vertex AI, if this run registered it."""
    warnings: list[str] = []
    log: Annotated[str | None, ONLY_IF_SET] = None
    job: Annotated[str | None, ONLY_IF_SET] = None
    console: Annotated[str | None, ONLY_IF_SET] = None

    def _repr_html_(self) -> str:
        scores = self.evaluation.per_class.items() if self.evaluation else ()
        rows = [(name, row.count, row.precision, row.recall) for name, row in scores]
        header = "Class", "Test images", "Precision", "Recall"
        return notebook.table(header, rows, f"{self.status.capitalize()}. {self.reason}")
