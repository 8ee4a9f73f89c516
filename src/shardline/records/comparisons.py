"""The records of a leaderboard."""

from typing import Annotated, Literal

from shardline.records.base import ONLY_IF_SET, Record, SettingValues


class Entry(Record):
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
    size_bytes: int
    latency_ms: float
    champion: bool


class FailedTrial(Record):
    """Settings that gave no model."""

    settings: SettingValues
    error: str


class Leaderboard(Record):
    """The best first."""

    models: list[Entry]
    scored_on: Literal["validation", "out_of_fold"]
    notes: list[str] = []
    failed: list[FailedTrial] = []
    settings_file: Annotated[str | None, ONLY_IF_SET] = None
    """The winner's, after trials."""
