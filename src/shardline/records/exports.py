"""The records of a model that leaves its root."""

from typing import Literal, Self

from shardline.records.base import Record, Stored
from shardline.records.datasets import Preprocessing, TaskName
from shardline.records.models import Framing, ModelCard
from shardline.records.review import UNFAMILIAR, UNSURE

Format = Literal["litert", "onnx", "saved_model"]


class Description(Stored):
    """All that answering takes beside the network. It travels with every export."""

    model: str
    task: TaskName
    classes: list[str]
    thresholds: list[float] | None
    preprocessing: Preprocessing
    framing: Framing
    least_confidence: float | None
    """Below it an answer needs review. With None, every answer does."""
    most_distance: float | None
    """Beyond it an answer needs review."""
    decode_memory_mb: int | None = None

    @classmethod
    def from_card(cls, id: str, card: ModelCard) -> Self:
        """For a stored model."""
        review, memory = card.review, card.settings["data"].get("decode_memory_mb")
        return cls(
            model=id,
            task=card.task,
            classes=card.classes,
            thresholds=card.thresholds,
            preprocessing=card.preprocessing,
            framing=card.framing,
            least_confidence=review.least_confidence,
            most_distance=review.most_distance,
            decode_memory_mb=memory if isinstance(memory, int) else None,
        )

    def reason_for_review(self, confidence: float, distance: float) -> str:
        """Empty if there is none."""
        if self.most_distance is not None and distance > self.most_distance:
            return UNFAMILIAR
        return UNSURE if self.least_confidence is None or confidence < self.least_confidence else ""


class ExportResult(Record):
    """An export, and how it fared under its own runtime."""

    path: str
    format: Format
    model: str
    bits: int
    bytes: int
    agreement: float
    """The share of the test images that it labels as the stored model does."""
    count: int
