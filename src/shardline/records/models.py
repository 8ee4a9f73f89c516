"""The records of training, of trained models, and of exported models."""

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
from shardline.records.thresholds import Inspection, RecallTarget, Review
from shardline.settings import Augment, View
from shardline.settings.catalog import Backbone
from shardline.settings.schema import Engine

HardwareKind = Literal["cpu", "gpu", "tpu"]
Mode = Literal["frozen", "fine_tune", "scratch", "taught"]
LINEAR_HEADS = ("linear", "blocks")
"""The names of the linear heads: on the pooled embedding, and on the earlier blocks' as well."""
PhaseName = Literal["head", "model"]

Format = Literal["litert", "onnx", "saved_model"]


class Hardware(Record):
    """The kind and number of devices that a model is trained on."""

    kind: HardwareKind = "cpu"
    replicas: int = 1


class ResizeMode(Record):
    """How a stored image becomes the square that a model sees."""

    view: View
    """`centre` crops the centre at the stored scale; `whole` squeezes the whole image."""
    side: int
    is_sharp: Annotated[bool | None, ONLY_IF_SET] = None
    """Whether the image is squeezed with a cubic filter, which blurs less than a linear one."""


class TriedBackbone(Record):
    """How one candidate of a `BackboneTrial` did on the held-out images."""

    name: str
    loss: float
    accuracy: float
    is_clearly_worse: bool
    """Whether the best candidate beat it by more than sampling error explains."""


class BackboneTrial(Record):
    """The outcome of comparing backbones on a sample of the dataset."""

    best: str
    reason: str
    tried: list[TriedBackbone] = []
    available: int = 0
    """The size of the first sample that the dataset offered."""
    is_incomplete: bool = False
    """Whether a backbone could not be downloaded."""


class Choice(Record):
    """The model that `model.name=auto` chose, why, and the conditions under which it is reused."""

    model: str
    reason: str
    resize_mode: Annotated[ResizeMode, stored_as("framing")]
    image_size: int
    on_accelerator: bool
    trial: Annotated[BackboneTrial | None, ONLY_IF_SET] = None
    """The latest trial. An existing root keeps its model whatever that finds."""


class NormalClass(Record):
    """The class that means "nothing is wrong"."""

    name: str
    is_alone: bool
    """Whether it is the only class that there are images to learn from."""


class Recipe(Record):
    """Everything besides the images that decides what training produces, with `auto` resolved."""

    model: str
    weights: str
    """The identity of the pretrained weights; empty if there are none."""
    code: str
    """A hash of the user's own model code; empty for a built-in model."""
    mode: Mode
    """How the model is trained. `frozen` solves a head on a backbone's features, and `fine_tune`
    then trains everything. `scratch` starts from random weights. `taught` distils another model."""
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    label_smoothing: float
    class_weights: Literal["none", "balanced", "auto"]
    """How classes are weighted. `auto` remains only if the classes are imbalanced, and the weights
    then follow from the class sizes."""
    patience: int
    augment: Augment
    seed: int
    warm_start: bool
    version: int
    view: View = "centre"
    side: int = 0
    """The side of the model's input, or 0 if it is the dataset's `image_size`."""
    head: Literal["trained", "solved", "chosen"] = "trained"
    """The kind of head: trained with the network, a solved linear one, or the best of several."""
    layer_decay: float = 1.0
    """When fine-tuning, each block's learning rate as a share of that of the block above it."""
    views: Annotated[int | None, ONLY_IF_SET] = None
    """The number of augmented views that a distilled network learns from, besides its images."""
    descriptions: Annotated[dict[str, str] | None, ONLY_IF_SET] = None
    """`data.descriptions`, if the model has a text tower to read them."""
    normal_class: Annotated[NormalClass | None, ONLY_IF_SET] = None

    @property
    def has_all_patches(self) -> bool:
        """Whether the features include every patch, provided that the backbone has patches."""
        return self.normal_class is not None and self.mode in ("frozen", "fine_tune")

    def resize_mode(self, preprocessing: Preprocessing) -> ResizeMode:
        """Returns the resize mode for images that were stored with this preprocessing."""
        is_sharp = self.head == "chosen" and self.view == "whole"
        side = self.side or preprocessing.image_size
        return ResizeMode(view=self.view, side=side, is_sharp=is_sharp or None)


class Epoch(Record):
    """The metrics of one finished epoch."""

    epoch: int
    step: int
    loss: float
    accuracy: float
    validation_loss: Annotated[float | None, ONLY_IF_SET] = None
    validation_accuracy: Annotated[float | None, ONLY_IF_SET] = None
    time: float


class Position(Record):
    """The progress of one phase of training."""

    step: int = 0
    history: tuple[Epoch, ...] = ()
    best_epoch: int = 0
    totals: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The summed loss, correct predictions and images of the current epoch."""
    seconds: float = 0.0
    timed_steps: int = 0
    """The steps that `seconds` covers: all but each attempt's first call, which traces."""


class CheckpointHeader(Stored):
    """A checkpoint's header. Writing it commits the arrays beside it.

    The first `variables` arrays are the training variables. The best epoch's weights follow.
    """

    position: Position
    variables: int
    crc32c: int
    names: list[str] | None = None
    """The names of the variables."""


class TriedHead(Record):
    """How one kind of head did on the held-out images."""

    name: str
    loss: float
    accuracy: float
    is_used: bool


class SolvedHead(Record):
    """A head that was fitted to convergence, and its score on held-out images."""

    inverse_penalty: float
    """Scikit-learn's `C`, on standardised features."""
    temperature: float
    iterations: int
    converged: bool
    held_out: int
    held_out_accuracy: float | None
    tried: Annotated[list[TriedHead] | None, ONLY_IF_SET] = None
    """The candidate heads, if there were several. The model averages those that it uses, and the
    fields from `inverse_penalty` to `converged` then describe the linear head."""
    names_share: Annotated[float | None, ONLY_IF_SET] = None
    """The share of the class names in the logits, if they were tried as a prior."""


class FineTuning(Record):
    """Whether fine-tuning beat the frozen backbone on the validation images."""

    kept: bool
    accuracy: float
    frozen_accuracy: float


class Estimate(Record):
    """The task's score on `count` images that the model was not fitted to."""

    score: float
    count: int


class DistillationSummary(Record):
    """The teacher and the unlabelled images that a small model was distilled from."""

    teacher: str
    unlabelled: int = 0
    """The number of unlabelled images that the student learnt from."""
    look_alikes: int = 0
    """The number of unlabelled images left out for resembling test or validation images."""


EightBitRuntime = Literal["LiteRT", "ONNX Runtime"]
"""What runs a backbone in 8 bits. The two round differently, so their features are kept apart."""


class EightBitError(Record):
    """About the most that a backbone in 8 bits changes one model's answer."""

    logit: float = 0.5
    distance: float = 0.06
    """The change in the out-of-distribution distance, relative to it."""
    from_good_parts: Annotated[float | None, ONLY_IF_SET] = None
    """The same for the distance from the good parts, if it was measured."""


class Training(Record):
    """A summary of how a model was trained."""

    steps: int = 0
    """The number of steps of the training loop. A solved head has its own `iterations`."""
    resumed_from_step: int = 0
    epochs: int = 0
    best_epoch: int = 0
    batch_size: int
    mode: Mode
    accelerator: HardwareKind
    replicas: int
    engine: Annotated[Engine | None, ONLY_IF_SET] = None
    """None where no engine was needed, or none was recorded."""
    steps_per_execution: int = 1
    images_per_second: float = 0.0
    input_bound: float | None = None
    validation_accuracy: float | None
    tensorboard: RootPath
    embedded: int = 0
    """The number of images that were run through a frozen backbone."""
    backbone_runtime: str | None = None
    in_eight_bits: Annotated[bool | None, ONLY_IF_SET] = None
    """Whether the head was fitted to 8-bit backbone features, which proved close enough here."""
    eight_bit_error: Annotated[EightBitError | None, ONLY_IF_SET] = None
    choice: Choice | None = None
    solved_head: SolvedHead | None = None
    fine_tuning: FineTuning | None = None
    validation: Estimate | None = None
    """The score on the validation split."""
    out_of_fold: Estimate | None = None
    """A solved head's cross-validation score, over all held-out folds."""
    distillation: Annotated[DistillationSummary | None, ONLY_IF_SET, stored_as("lesson")] = None

    @property
    def eight_bit_runtime(self) -> EightBitRuntime | None:
        """The runtime of the 8-bit features that the head was fitted to, if it was."""
        if not self.in_eight_bits:
            return None
        return "ONNX Runtime" if self.backbone_runtime == "ONNX Runtime" else "LiteRT"


class ModelCard(Stored):
    """A model's card, `models/ID/model.json`. Writing it commits the model."""

    key: str
    """The `keys.of_training` key of the training that produced the model."""
    run: str
    dataset: str
    task: TaskName = "single_label"
    classes: Classes
    thresholds: Annotated[list[float] | None, ONLY_IF_SET] = None
    """For multi-label tasks, each class's probability threshold."""
    review: Review
    preprocessing: Preprocessing
    only_eight_bits: Annotated[bool | None, ONLY_IF_SET] = None
    """Whether the dataset is known to have no 16-bit file, so that the model has no bit depth to
    scale one by."""
    recipe: Recipe
    backbones: list[Backbone]
    parent: str | None
    backbone: str
    """The key of the training that last changed the backbone; empty if none has."""
    features: str | None = None
    """The key of the model's features. None if it runs as a SavedModel that outputs none."""
    layout: FeatureLayout = POOLED_ONLY
    trained_on_features: list[str] = []
    """The keys of the stored features that training read, and that retraining will need."""
    settings: dict[str, SettingValues]
    versions: dict[str, str]
    history: dict[PhaseName, list[Epoch]]
    training: Training
    crc32c: dict[str, int]
    """The checksums of the files in the model's folder."""
    backbone_crc32c: dict[str, int] = {}
    """The checksums of the backbone's files, by root-relative path. Models may share them."""
    new_crc32c: Annotated[dict[str, int] | None, ONLY_IF_SET] = None
    """While erasing replaces some of the model's files, the checksums that those may have too."""
    saw_forgotten: Annotated[bool | None, ONLY_IF_SET] = None
    """Whether it was trained on an image that `forget` has erased. No model starts from it."""
    created: Time

    @property
    def resize_mode(self) -> ResizeMode:
        """How an image is resized for this model."""
        return self.recipe.resize_mode(self.preprocessing)

    @property
    def teacher(self) -> str | None:
        """The id of the model that this one was distilled from, if any."""
        return self.training.distillation.teacher if self.training.distillation else None


class WeightsHeader(Stored):
    """The header of downloaded weights, `weights/KEY.json`. Writing it commits the folder `KEY`."""

    model: str
    origin: str
    revision: Annotated[str | None, ONLY_IF_SET] = None
    """The commit on the hub."""
    crc32c: dict[str, int] = {}


class Description(Stored):
    """Everything that inference needs besides the network. Every export includes it."""

    model: str
    task: TaskName
    classes: list[str]
    thresholds: list[float] | None
    preprocessing: Preprocessing
    resize_mode: Annotated[ResizeMode, stored_as("framing")]
    least_confidence: float | None
    """The confidence below which a prediction needs review. With None, every prediction does."""
    most_distance: float | None
    """The distance from the training images beyond which a prediction needs review."""
    recall_targets: Annotated[list[RecallTarget] | None, ONLY_IF_SET, stored_as("watches")] = None
    inspection: Annotated[Inspection | None, ONLY_IF_SET] = None
    decode_memory_mb: int | None = None
    only_eight_bits: Annotated[bool | None, ONLY_IF_SET] = None
    layout: FeatureLayout = POOLED_ONLY
    suits_eight_bits: Annotated[bool | None, ONLY_IF_SET] = None
    """Whether the 8-bit backbone may be used for predictions that are not close calls."""
    eight_bit_runtime: Annotated[EightBitRuntime | None, ONLY_IF_SET] = None
    """The runtime for that. None means LiteRT."""
    eight_bit_error: Annotated[EightBitError | None, ONLY_IF_SET] = None
    close_calls: Annotated[float | None, ONLY_IF_SET] = None
    """The share of answers that are expected to be computed again in float32."""

    @classmethod
    def from_card(cls, id: str, card: ModelCard) -> Self:
        """Returns the description of a stored model."""
        review, memory = card.review, card.settings["data"].get("decode_memory_mb")
        error = card.training.eight_bit_error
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
            inspection=review.inspection,
            decode_memory_mb=memory if isinstance(memory, int) else None,
            only_eight_bits=card.only_eight_bits,
            layout=card.layout,
            suits_eight_bits=card.training.in_eight_bits,
            eight_bit_runtime=card.training.eight_bit_runtime,
            eight_bit_error=error,
            close_calls=review.close_calls(error.logit) if error else None,
        )


class ExportResult(Record):
    """An exported model, and the result of checking it under its own runtime."""

    path: str
    format: Format
    model: str
    bits: int
    """The number of bits per weight."""
    is_integer: bool = False
    """Whether its backbone also computes in 8-bit integers."""
    bytes: int
    agreement: float
    """The share of the test images that it labels as the stored model does."""
    count: int
