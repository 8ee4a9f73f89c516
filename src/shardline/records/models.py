"""The records of training, of trained models, and of a model that leaves its root."""

from typing import Annotated, Literal, Self

from shardline.records.base import (
    ONLY_IF_SET,
    Record,
    RootPath,
    SettingValues,
    Stored,
    Time,
    stored_as,
)
from shardline.records.datasets import Classes, Preprocessing, TaskName
from shardline.records.features import POOLED_ONLY, FeatureLayout
from shardline.records.thresholds import RecallTarget, Review
from shardline.settings import Augment, View
from shardline.settings.catalog import Backbone

HardwareKind = Literal["cpu", "gpu", "tpu"]
Mode = Literal["frozen", "fine_tune", "scratch", "taught"]
LINEAR_HEADS = ("linear", "blocks")
"""The linear head on the pooled embedding, and the one that also reads the earlier blocks'."""
PhaseName = Literal["head", "model"]

Format = Literal["litert", "onnx", "saved_model"]


class Hardware(Record):
    """What a model is trained on."""

    kind: HardwareKind = "cpu"
    replicas: int = 1


class ResizeMode(Record):
    """How a stored image becomes the square that a model sees."""

    view: View
    """The centre, at the image's own scale; or the whole picture, squeezed."""
    side: int
    is_sharp: Annotated[bool | None, ONLY_IF_SET] = None
    """Whether it is squeezed with a cubic filter, which blurs less than a linear one."""


class Choice(Record):
    """What `model.name=auto` chose and why, and the circumstances that it holds for."""

    model: str
    reason: str
    resize_mode: Annotated[ResizeMode, stored_as("framing")]
    image_size: int
    on_accelerator: bool


class Recipe(Record):
    """Everything besides the images that decides what training produces, with `auto` resolved."""

    model: str
    weights: str
    """Names the pretrained weights; empty if there are none."""
    code: str
    """A hash of the user's own model code; empty for ours."""
    mode: Mode
    """`frozen` solves a head on a backbone's features, and `fine_tune` then trains everything.
    A `taught` network learns another model's answers."""
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    label_smoothing: float
    class_weights: Literal["none", "balanced", "auto"]
    """`auto` stays only where the classes are uneven. The weights then follow from their sizes."""
    patience: int
    augment: Augment
    seed: int
    warm_start: bool
    version: int
    view: View = "centre"
    side: int = 0
    """Of the model's input, where that is not the dataset's `image_size`."""
    head: Literal["trained", "solved", "chosen"] = "trained"
    """Trained with the rest of a network; a solved linear one; or the best of several kinds."""
    layer_decay: float = 1.0
    """When fine-tuning, each block's learning rate as a share of that of the block above it."""
    views: Annotated[int | None, ONLY_IF_SET] = None
    """A `taught` network also learns from so many changed copies of its images."""

    def resize_mode(self, preprocessing: Preprocessing) -> ResizeMode:
        """For images that were stored with this preprocessing."""
        is_sharp = self.head == "chosen" and self.view == "whole"
        side = self.side or preprocessing.image_size
        return ResizeMode(view=self.view, side=side, is_sharp=is_sharp or None)


class Epoch(Record):
    """The figures of one finished epoch."""

    epoch: int
    step: int
    loss: float
    accuracy: float
    validation_loss: Annotated[float | None, ONLY_IF_SET] = None
    validation_accuracy: Annotated[float | None, ONLY_IF_SET] = None
    time: float


class Position(Record):
    """How far a phase of training has come."""

    step: int = 0
    history: tuple[Epoch, ...] = ()
    best_epoch: int = 0
    totals: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The loss, right answers and images of the epoch under way."""
    seconds: float = 0.0
    timed_steps: int = 0
    """The steps that `seconds` covers: all but each attempt's first call, which traces."""


class CheckpointHeader(Stored):
    """Commits the arrays beside it: so many variables, and then the best epoch's weights."""

    position: Position
    variables: int
    crc32c: int
    names: list[str] | None = None
    """Of the variables."""


class TriedHead(Record):
    """How one kind of head did on the held-out images."""

    name: str
    loss: float
    accuracy: float
    is_used: bool


class SolvedHead(Record):
    """A head that was fitted to convergence, and how it did on images held out from that."""

    inverse_penalty: float
    """Scikit-learn's `C`, on standardised features."""
    temperature: float
    iterations: int
    converged: bool
    held_out: int
    held_out_accuracy: float | None
    tried: Annotated[list[TriedHead] | None, ONLY_IF_SET] = None
    """If there was a choice. The model averages those that it uses; the figures above the last
    two are then the linear one's."""


class FineTuning(Record):
    """Whether fine-tuning beat the frozen backbone on the validation images."""

    kept: bool
    accuracy: float
    frozen_accuracy: float


class Estimate(Record):
    """The task's score on so many images that the model was not fitted to."""

    score: float
    count: int


class DistillationSummary(Record):
    """What a small model was taught by."""

    teacher: str
    unlabelled: int = 0
    """The images without labels that it learnt from."""
    look_alikes: int = 0
    """Those that were left out, as they look like test or validation images."""


class Training(Record):
    """What there is to say about how a model was trained."""

    steps: int = 0
    """Of the loop. A solved head has its own `iterations`."""
    resumed_from_step: int = 0
    epochs: int = 0
    best_epoch: int = 0
    batch_size: int
    mode: Mode
    accelerator: HardwareKind
    replicas: int
    steps_per_execution: int = 1
    images_per_second: float = 0.0
    input_bound: float | None = None
    validation_accuracy: float | None
    tensorboard: RootPath
    embedded: int = 0
    """The images that were sent through a frozen backbone."""
    backbone_runtime: str | None = None
    in_eight_bits: Annotated[bool | None, ONLY_IF_SET] = None
    """Whether the head learnt from the backbone in 8 bits, which were close enough on these."""
    choice: Choice | None = None
    solved_head: SolvedHead | None = None
    fine_tuning: FineTuning | None = None
    validation: Estimate | None = None
    """On the validation split."""
    out_of_fold: Estimate | None = None
    """Of a solved head, on all the images that it held out in turn."""
    distillation: Annotated[DistillationSummary | None, ONLY_IF_SET, stored_as("lesson")] = None


class ModelCard(Stored):
    """`models/ID/model.json`, which commits a model."""

    key: str
    """`keys.of_training`."""
    run: str
    dataset: str
    task: TaskName = "single_label"
    classes: Classes
    thresholds: Annotated[list[float] | None, ONLY_IF_SET] = None
    """With several labels per image: for each class, the probability from which it applies."""
    review: Review
    preprocessing: Preprocessing
    only_eight_bits: Annotated[bool | None, ONLY_IF_SET] = None
    """Whether it is known to have met no 16-bit file, and so not how bright one should be."""
    recipe: Recipe
    backbones: list[Backbone]
    parent: str | None
    backbone: str
    """The key of the training that last changed the backbone; empty if none has."""
    features: str | None = None
    """The key of its features. None if it is run as a SavedModel that gives none."""
    layout: FeatureLayout = POOLED_ONLY
    trained_on_features: list[str] = []
    """The keys of the stored features that training read, and will want again."""
    settings: dict[str, SettingValues]
    versions: dict[str, str]
    history: dict[PhaseName, list[Epoch]]
    training: Training
    crc32c: dict[str, int]
    """Of the files in its folder."""
    backbone_crc32c: dict[str, int] = {}
    """Of its backbone's files, which other models may share. Their paths start from the root."""
    created: Time

    @property
    def resize_mode(self) -> ResizeMode:
        """What the model sees of an image."""
        return self.recipe.resize_mode(self.preprocessing)

    @property
    def teacher(self) -> str | None:
        """The id of the model that taught it, if any did."""
        return self.training.distillation.teacher if self.training.distillation else None


class WeightsHeader(Stored):
    """`weights/KEY.json`, which commits the published weights in the folder of that name."""

    model: str
    origin: str
    crc32c: dict[str, int] = {}


class Description(Stored):
    """All that answering takes beside the network. It travels with every export."""

    model: str
    task: TaskName
    classes: list[str]
    thresholds: list[float] | None
    preprocessing: Preprocessing
    resize_mode: Annotated[ResizeMode, stored_as("framing")]
    least_confidence: float | None
    """Below it an answer needs review. With None, every answer does."""
    most_distance: float | None
    """Beyond it an answer needs review."""
    recall_targets: Annotated[list[RecallTarget] | None, ONLY_IF_SET, stored_as("watches")] = None
    decode_memory_mb: int | None = None
    only_eight_bits: Annotated[bool | None, ONLY_IF_SET] = None
    layout: FeatureLayout = POOLED_ONLY
    suits_eight_bits: Annotated[bool | None, ONLY_IF_SET] = None
    """Whether its backbone in 8 bits may give the answers that are not close calls."""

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
            resize_mode=card.resize_mode,
            least_confidence=review.least_confidence,
            most_distance=review.most_distance,
            recall_targets=review.recall_targets,
            decode_memory_mb=memory if isinstance(memory, int) else None,
            only_eight_bits=card.only_eight_bits,
            layout=card.layout,
            suits_eight_bits=card.training.in_eight_bits,
        )


class ExportResult(Record):
    """An export, and how it fared under its own runtime."""

    path: str
    format: Format
    model: str
    bits: int
    """Of its weights."""
    is_integer: bool = False
    """Whether its backbone also computes in 8-bit integers."""
    bytes: int
    agreement: float
    """The share of the test images that it labels as the stored model does."""
    count: int
