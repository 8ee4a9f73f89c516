"""The results of the commands that are no pipeline step."""

from typing import Annotated, Any, Literal

from pydantic import model_validator

from shardline.records.base import ONLY_IF_SET, Record, SettingValues, Time
from shardline.records.datasets import Split, TaskName
from shardline.records.evaluations import Verdict
from shardline.records.logs import ChampionEntry
from shardline.records.models import Mode, Recipe
from shardline.records.runs import RunSummary
from shardline.records.thresholds import NO_ANSWER

Stage = Literal["read", "decode", "augment"]


class Guess(Record):
    """A class, and how likely a model finds it."""

    label: str
    probability: float


class Prediction(Record):
    """The answer for one file, or why there is none."""

    source: str
    label: str | None = None
    probability: float | None = None
    labels: Annotated[list[str] | None, ONLY_IF_SET] = None
    """With several labels per image: those that apply, likeliest first. `label` may not."""
    top: Annotated[list[Guess] | None, ONLY_IF_SET] = None
    error: Annotated[str | None, ONLY_IF_SET] = None
    needs_review: bool = False
    reason: Annotated[str | None, ONLY_IF_SET] = None
    """Why it does."""

    @model_validator(mode="before")
    @classmethod
    def _unreadable_needs_review(cls, values: Any) -> Any:
        is_unreadable = isinstance(values, dict) and values.get("error") is not None
        return values | {"needs_review": True, "reason": NO_ANSWER} if is_unreadable else values


class Explained(Record):
    """The picture that shows why a file got its label, or why there is none."""

    source: str
    label: str | None
    picture: str | None
    peak: tuple[int, int] | None
    """x and y, in the pixels of the upright file."""
    error: Annotated[str | None, ONLY_IF_SET] = None


class BulkResult(Record):
    """A table of predictions, in counts."""

    path: str
    model: str
    labelled: int = 0
    unreadable: int = 0
    needs_review: int = 0


class Overview(Record):
    """What a scan made of a source. No image has been decoded, so some may still be rejected."""

    source: str
    layout: str
    task: TaskName
    classes: list[str]
    class_counts: dict[str, int]
    splits: dict[Split, int]
    splits_from: dict[Split, str]
    found: int
    left_out: dict[str, int]
    """The other files, by reason."""
    notes: list[str]


class SampleScore(Record):
    """How the served answers did on the random sample, as far as that has been labelled."""

    right: int
    count: int
    interval: list[float]


class RootStatus(Record):
    """A root's champion and history."""

    champion: str | None
    runs: list[RunSummary]
    champions: list[ChampionEntry]
    last_finished: Time | None
    production: Annotated[SampleScore | None, ONLY_IF_SET] = None
    trouble: Annotated[str | None, ONLY_IF_SET] = None
    """Why a person should look, if the last run failed or waits for one."""
    stale: Annotated[bool | None, ONLY_IF_SET] = None


class ChampionChange(Record):
    """What `promote` or `rollback` did."""

    champion: str
    previous: str | None
    registered: str | None


class Damage(Record):
    """A file that is not as it was written, and the datasets, models or runs that it is part of."""

    path: str
    problem: str
    used_by: list[str] = []


class Repair(Record):
    """What was done about some damage."""

    path: str
    problem: str
    action: str


class Verification(Record):
    """The state of a root; after a repair, the state that it was left in."""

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
    running: list[str]


class Preflight(Record):
    """What the TPU compiler made of a training step."""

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
    """The speed of training with these settings."""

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
    """One model. No figure here comes from the test split."""

    model: str
    name: str
    """Of its backbone or network."""
    mode: str
    dataset: str
    settings: SettingValues
    """Those that differ among the models."""
    validation_score: float | None
    validation_images: int
    review_share: float | None
    """Of its held-out answers, those that it would mark as unsure."""
    size_bytes: int
    latency_ms: float
    champion: bool


class FailedTrial(Record):
    """Settings that gave no model."""

    settings: SettingValues
    error: str


class Leaderboard(Record):
    """The best first."""

    models: list[RankedModel]
    scored_on: Literal["validation", "out_of_fold"]
    notes: list[str] = []
    failed: list[FailedTrial] = []
    settings_file: Annotated[str | None, ONLY_IF_SET] = None
    """The winner's, after trials."""


class Check(Record):
    """`fix` is for a failure; for what is unchecked, it says how to find out."""

    name: str
    status: Literal["ok", "failed", "unchecked"]
    detail: str
    fix: str = ""


class Diagnosis(Record):
    """It is `ok` if nothing failed, though some things may be unchecked."""

    ok: bool
    checks: list[Check]


class ReviewTable(Record):
    """What `review --export` wrote, or `review --apply` took in."""

    path: str
    decisions: int
    waiting: int
    """The rows with no label."""
    new_classes: list[str] = []
    notes: list[str] = []


class Withdrawal(Record):
    """What `review --withdraw` took back."""

    who: str
    withdrawn: int
    """The number of images that had a decision by `who`."""


class SimilarImage(Record):
    """An image, and how like the examples it is."""

    source: str
    score: float
    """In standard deviations above an ordinary training image's."""


class Lineage(Record):
    """Where a model came from, and what became of it."""

    model: str
    name: str
    created: Time
    run: str
    dataset: str
    source: str | None
    """None once the dataset has been pruned."""
    parent: str | None
    teacher: str | None
    is_champion: bool
    settings: SettingValues
    """Those that differ from the defaults, by dotted key."""
    recipe: Recipe
    headline: float | None
    verdict: Verdict | None
    changes: list[ChampionEntry]
    """Each time that it became the champion, or was rolled back."""
    images: dict[str, int]
    """By split."""
    table: Annotated[str | None, ONLY_IF_SET] = None
