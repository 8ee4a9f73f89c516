"""The results of the commands that are not pipeline steps."""

import importlib
from typing import Annotated, Any, Literal

from pydantic import model_validator

from shardline.base import notebook
from shardline.records.base import ONLY_IF_SET, Record, SettingValues, Time
from shardline.records.datasets import Split, TaskName
from shardline.records.evaluations import Verdict
from shardline.records.logs import ChampionEntry
from shardline.records.models import Mode, Recipe
from shardline.records.runs import RunSummary
from shardline.records.thresholds import NO_ANSWER

Stage = Literal["read", "decode", "augment"]


class Guess(Record):
    """A class and its predicted probability."""

    label: str
    probability: float


class Prediction(Record):
    """The prediction for one file, or the error that prevented it."""

    source: str
    label: str | None = None
    probability: float | None = None
    labels: Annotated[list[str] | None, ONLY_IF_SET] = None
    """For multi-label tasks, the labels that apply, most likely first. `label` is not necessarily
    one of them."""
    top: Annotated[list[Guess] | None, ONLY_IF_SET] = None
    error: Annotated[str | None, ONLY_IF_SET] = None
    needs_review: bool = False
    reason: Annotated[str | None, ONLY_IF_SET] = None
    """Why the prediction needs review."""
    anomaly_score: Annotated[float | None, ONLY_IF_SET] = None
    """For a model with a normal class: the higher, the less likely that the part is good."""

    @model_validator(mode="before")
    @classmethod
    def _unreadable_needs_review(cls, values: Any) -> Any:
        is_unreadable = isinstance(values, dict) and values.get("error") is not None
        return values | {"needs_review": True, "reason": NO_ANSWER} if is_unreadable else values


class Predictions(list[Prediction]):
    """A list of predictions, which a notebook shows as a table."""

    def _rows(self) -> list[dict[str, Any]]:
        """Returns rows that all have the same columns."""
        rows = [prediction.model_dump(exclude={"top"}) for prediction in self]
        for row, prediction in zip(rows, self, strict=True):
            for rank, guess in enumerate((prediction.top or [])[1:], 2):
                row |= {f"label_{rank}": guess.label, f"probability_{rank}": guess.probability}
        usual = dict.fromkeys(("source", "label", "probability", "needs_review", "reason", "error"))
        blank = usual | dict.fromkeys(name for row in rows for name in row)
        return [blank | row for row in rows]

    def to_pandas(self) -> Any:
        """Returns a DataFrame with a row for each image. It needs pandas."""
        return importlib.import_module("pandas").DataFrame(self._rows())

    def _repr_html_(self) -> str:
        rows = self._rows()
        return notebook.table(list(rows[0]) if rows else [], [row.values() for row in rows])


class Explained(Record):
    """The heat map that shows why a file got its label, or the error that prevented it."""

    source: str
    label: str | None
    picture: str | None
    peak: tuple[int, int] | None
    """The x and y of the heat map's peak, in pixels of the upright image."""
    error: Annotated[str | None, ONLY_IF_SET] = None


class BulkResult(Record):
    """The path and row counts of a table of predictions."""

    path: str
    model: str
    labelled: int = 0
    unreadable: int = 0
    needs_review: int = 0


class Overview(Record):
    """A summary of a scanned source. No image has been decoded yet, so some may be rejected."""

    source: str
    layout: str
    task: TaskName
    classes: list[str]
    class_counts: dict[str, int]
    splits: dict[Split, int]
    splits_from: dict[Split, str]
    found: int
    left_out: dict[str, int]
    """The number of files that are not used, by reason."""
    notes: list[str]


class SampleScore(Record):
    """The accuracy of served predictions on the labelled part of the random production sample."""

    right: int
    count: int
    interval: list[float]


class RootStatus(Record):
    """A root's champion and history."""

    champion: str | None
    runs: list[RunSummary]
    champions: list[ChampionEntry]
    pinned: list[str] = []
    last_finished: Time | None
    production: Annotated[SampleScore | None, ONLY_IF_SET] = None
    trouble: Annotated[str | None, ONLY_IF_SET] = None
    """Why the root needs attention, if the last run failed or is waiting for a person."""
    stale: Annotated[bool | None, ONLY_IF_SET] = None


class ChampionChange(Record):
    """What `promote` or `rollback` did."""

    champion: str
    previous: str | None
    registered: str | None


class Pinning(Record):
    """What `pin` or `unpin` did."""

    model: str
    dataset: str | None
    """The dataset that a pin keeps. None if that has been pruned already, or after `unpin`."""
    pinned: list[str]
    """All the models that are pinned now."""


class Damage(Record):
    """A corrupt or missing file, and the datasets, models or runs that it belongs to."""

    path: str
    problem: str
    used_by: list[str] = []


class Repair(Record):
    """The action that was taken to repair one damaged file."""

    path: str
    problem: str
    action: str


class Verification(Record):
    """The result of verifying a root. After a repair, it describes the repaired root."""

    ok: bool
    shards: int
    records: int
    damaged: list[Damage]
    repaired: Annotated[list[Repair] | None, ONLY_IF_SET] = None
    set_aside: Annotated[str | None, ONLY_IF_SET] = None
    """The folder that now holds the damaged files."""


class Pruning(Record):
    """What was deleted, by area of the root."""

    dry_run: bool
    bytes: int
    removed: dict[str, list[str]]
    erased: int = 0
    """The number of images that were erased because they had left the source, or were left out."""
    pinned: list[str] = []
    """The pinned models whose datasets had any of those images."""
    running: list[str]


class Preflight(Record):
    """The result of compiling a training step for a TPU."""

    model: str
    mode: Mode
    parameters: int
    accelerator: str
    image_size: int
    classes: int
    batch_size: int
    per_core_batch: int
    compiles: bool
    fits: bool
    compiler_error: str | None
    memory_bytes: int | None
    core_memory_bytes: int
    flops_per_step: float | None
    suggested_batch_size: int | None
    advice: str | None


class TrialRate(Record):
    """The training throughput that was measured with one combination of settings."""

    cache: str
    parallelism: int
    steps_per_execution: int
    images_per_second: float


class Profile(Record):
    """Where training's time goes, and which settings would save some."""

    dataset: str
    model: str
    mode: Mode
    batch_size: int
    verdict: Literal["input-bound", "compute-bound"]
    input_bound: float
    bottleneck: Stage | None
    stages: dict[Stage, float]
    images_per_second: dict[str, float]
    trials: list[TrialRate]
    recommended: dict[str, str | int]
    speedup: float
    trace: str | None


class RankedModel(Record):
    """One row of the leaderboard. None of its figures comes from the test split."""

    model: str
    name: str
    """The name of the model's backbone or network."""
    mode: str
    dataset: str
    settings: SettingValues
    """The settings that differ among the ranked models."""
    validation_score: float | None
    validation_images: int
    review_share: float | None
    """The share of its held-out predictions that the model would mark as low confidence."""
    size_bytes: int
    latency_ms: float
    champion: bool


class FailedTrial(Record):
    """The settings and error of a trial that produced no model."""

    settings: SettingValues
    error: str


class Leaderboard(Record):
    """A ranking of models, best first."""

    models: list[RankedModel]
    scored_on: Literal["validation", "out_of_fold"]
    notes: list[str] = []
    failed: list[FailedTrial] = []
    settings_file: Annotated[str | None, ONLY_IF_SET] = None
    """The file that holds the winning trial's settings, if trials were run."""


class Check(Record):
    """The result of one check of `doctor`.

    `fix` says how to fix a failure, or how to verify something that was left unchecked.
    """

    name: str
    status: Literal["ok", "failed", "unchecked"]
    detail: str
    fix: str = ""


class Diagnosis(Record):
    """The results of all checks of `doctor`. It is `ok` if none failed, even if some did not
    run."""

    ok: bool
    checks: list[Check]


class ReviewTable(Record):
    """A summary of the table that `review --export` wrote or `review --apply` read."""

    path: str
    decisions: int
    waiting: int
    """The number of rows with no label."""
    new_classes: list[str] = []
    notes: list[str] = []


class Withdrawal(Record):
    """The result of `review --withdraw`."""

    who: str
    withdrawn: int
    """The number of images that had a decision by `who`."""


class SimilarImage(Record):
    """An image and its similarity to the query images."""

    source: str
    score: float
    """The similarity, in standard deviations above that of a typical training image."""


class Lineage(Record):
    """Where a model came from, and what became of it."""

    model: str
    name: str
    created: Time
    run: str
    dataset: str
    source: str | None
    """The dataset's source; None once the dataset has been pruned."""
    parent: str | None
    teacher: str | None
    is_champion: bool
    settings: SettingValues
    """The settings that differ from the defaults, by dotted key."""
    recipe: Recipe
    headline: float | None
    verdict: Verdict | None
    changes: list[ChampionEntry]
    """The log entries in which the model became the champion or was rolled back."""
    images: dict[str, int]
    """The number of images in each split."""
    table: Annotated[str | None, ONLY_IF_SET] = None


class SelfTest(Record):
    """The result of `selftest`: a short training on some devices, beside the same on one CPU."""

    ok: bool
    engine: str
    accelerator: str
    replicas: int
    hosts: int
    precision: str
    losses: list[float]
    cpu_losses: list[float]
    largest_difference: float
    images_per_second: float
    input_bound: float
    """The share of the time that is spent waiting for images, which come from the host's memory."""
    versions: dict[str, str]
