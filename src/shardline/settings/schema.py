"""The settings: one validated model. docs/settings.md describes each key."""

import enum
import re
import shlex
from typing import Annotated, ClassVar, Literal, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    model_validator,
)

from shardline.settings import catalog


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _split_flags(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _split_words(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _as_one_name(value: object) -> object:
    """Turns a list of backbones, or `a,b`, into the one name that stands for them all."""
    names = _split_at_commas(value)
    return catalog.JOINED_BY.join(map(str, names)) if isinstance(names, list) else value


def _split_at_commas(value: object) -> object:
    """Splits text at commas only, so that the items may contain spaces."""
    if not isinstance(value, str):
        return value
    return [part.strip() for part in value.split(",") if part.strip()]


def _check_encoding(name: str) -> str:
    try:
        "".encode(name or "utf-8")
    except LookupError:
        raise ValueError("expected an encoding, such as cp1251 or shift_jis") from None
    return name


def _check_pattern(text: str) -> str:
    try:
        groups = re.compile(text).groupindex.keys()
    except re.error as error:
        raise ValueError(f"expected a regular expression, but: {error}") from None
    if text and not {"label"} <= groups <= {"label", "split", "group"}:
        raise ValueError(
            "expected the group (?P<label>...), and no other names but split and group"
        )
    return text


Count = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=0, le=2**30)]
Fraction = Annotated[float, BeforeValidator(_reject_boolean), Field(ge=0, le=1)]
Positive = Annotated[float, BeforeValidator(_reject_boolean), Field(gt=0)]
Recall = Annotated[Fraction, Field(gt=0, lt=1)]
Auto = Literal["auto"]
Name = Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]{0,38}[a-z0-9])?$")]
Texts = Annotated[list[str], BeforeValidator(_split_at_commas)]
Augment = Literal["none", "crop", "crop_flip"]
View = Literal["centre", "whole"]
Cache = Literal["auto", "pixels", "bytes", "disk", "none"]
Engine = Literal["tensorflow", "jax"]


def _check_accelerator(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu|tpu|(v2|v3|v5e|v6e)-[1-9]\d*", name):
        raise ValueError("expected auto, cpu, gpu, tpu or a TPU type such as v5e-4")
    return name


def _check_volume(text: str) -> str:
    if text and not re.fullmatch(r"[a-z0-9][a-z0-9.-]*:(/[^/:]+)+/?", text):
        raise ValueError("expected CLAIM:/mount/path, such as photos:/mnt/photos")
    return text.rstrip("/")


def is_secret(webhook: str) -> bool:
    """Returns whether a `notify.webhook` value must be kept secret.

    Anything but an absolute path may be a URL, even if a mistyped one.
    """
    return bool(webhook) and not webhook.startswith(("/", "gs://", "s3://"))


def _check_server_address(address: str) -> str:
    is_address = re.fullmatch(r"databricks|arn:\S+|file:.+|[\w+-]+://.+", address)
    if address and (not is_address or re.match(r"[^/]*//[^/]*@", address)):
        raise ValueError(
            "expected a tracking address, such as http://localhost:5000. A password goes into "
            "MLFLOW_TRACKING_PASSWORD, since settings are stored"
        )
    return address


class Affects(enum.StrEnum):
    """The earliest work that a setting decides. Each setting declares one; `keys` acts on it."""

    SHARDS = "shards"
    FEATURES = "features"
    MODEL = "model"
    VERDICT = "verdict"
    DEPLOYMENT = "deployment"
    NOTHING = "nothing"


SHARDS, FEATURES, MODEL, VERDICT, DEPLOYMENT, NOTHING = Affects


class Section(BaseModel):
    """A group of settings, such as `train`."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )


class Data(Section):
    """How a source is read and split, and what is stored of each image."""

    image_size: Annotated[Annotated[Count, Field(ge=8, le=2048)] | Auto, SHARDS] = "auto"
    validation: Annotated[Fraction, SHARDS] = 0.1
    test: Annotated[Fraction, SHARDS] = 0.1
    max_rejected: Annotated[Fraction, NOTHING] = 0.05
    min_changed: Annotated[Count, NOTHING] = 1
    allow_shrink: Annotated[bool, NOTHING] = False
    accept_change: Annotated[str, NOTHING] = ""
    image_folder: Annotated[str, SHARDS] = ""
    unlabelled: Annotated[str, SHARDS] = ""
    encoding: Annotated[str, AfterValidator(_check_encoding), SHARDS] = ""
    path_column: Annotated[str, SHARDS] = ""
    label_column: Annotated[str, SHARDS] = ""
    split_column: Annotated[str, SHARDS] = ""
    group_column: Annotated[str, SHARDS] = ""
    pattern: Annotated[str, AfterValidator(_check_pattern), SHARDS] = ""
    exclude: Annotated[Texts, SHARDS] = []
    ignore_labels: Annotated[Texts, SHARDS] = []
    rename_labels: Annotated[
        dict[str, Annotated[str, Field(min_length=1)]],
        BeforeValidator(lambda value: value or {}),
        SHARDS,
    ] = {}
    descriptions: Annotated[
        dict[str, Annotated[str, Field(min_length=1)]],
        BeforeValidator(lambda value: value or {}),
        MODEL,
    ] = {}
    multi_label: Annotated[bool | Auto, SHARDS] = "auto"
    ignore_splits: Annotated[bool, SHARDS] = False
    bit_depth: Annotated[Annotated[Count, Field(ge=8, le=16)] | Auto, SHARDS] = "auto"
    slices: Annotated[Texts, VERDICT] = []
    background: Annotated[Literal["white", "grey", "black"], SHARDS] = "white"
    decode_memory_mb: Annotated[Count | Auto, SHARDS] = "auto"

    def size(self, chosen: int | None = None) -> int:
        """Returns the image size. `auto` gives `chosen` if set, and otherwise the usual size."""
        return (chosen or catalog.USUAL_SIZE) if self.image_size == "auto" else self.image_size

    @model_validator(mode="after")
    def _leave_some_for_training(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("data.validation and data.test must add up to less than 1")
        return self


class Beam(Section):
    """Where the shard job runs."""

    runner: Annotated[str, NOTHING] = "auto"
    options: Annotated[list[str], BeforeValidator(_split_flags), NOTHING] = []
    min_images: Annotated[Natural, NOTHING] = 20_000


class Model(Section):
    """The network, and the weights that it starts from."""

    name: Annotated[
        str, BeforeValidator(_as_one_name), AfterValidator(catalog.check_name), FEATURES
    ] = "auto"
    weights: Annotated[str, FEATURES] = "auto"
    view: Annotated[View | Auto, FEATURES] = "auto"
    size: Annotated[Literal["full", "small"], MODEL] = "full"
    small_weights: Annotated[str, MODEL] = "auto"

    def student(self) -> Self:
        """Returns the settings of the student network that `size=small` distils into."""
        return self.model_copy(update={"name": catalog.STUDENT, "weights": self.small_weights})

    def named(self, name: str) -> Self:
        """Returns a copy with this `name`, such as the one that `auto` resolved to."""
        return self.model_copy(update={"name": name})

    def parts(self) -> list[Self]:
        """Returns the same settings for each backbone of a name that joins several."""
        return list(map(self.named, self.name.split(catalog.JOINED_BY)))

    @model_validator(mode="after")
    def _joins_only_published_weights(self) -> Self:
        if catalog.JOINED_BY in self.name and self.weights != "auto":
            raise ValueError("model.weights is for one backbone, and model.name lists several")
        return self


class Train(Section):
    """How, and on what, the model is trained."""

    epochs: Annotated[Count | Auto, MODEL] = "auto"
    batch_size: Annotated[Count | Auto, MODEL] = "auto"
    learning_rate: Annotated[Positive | Auto, MODEL] = "auto"
    seed: Annotated[Natural, MODEL] = 0
    steps_per_execution: Annotated[Count | Auto, NOTHING] = "auto"
    augment: Annotated[Augment | Auto, MODEL] = "auto"
    cache: Annotated[Cache, NOTHING] = "auto"
    parallelism: Annotated[Count | Auto, NOTHING] = "auto"
    accelerator: Annotated[str, AfterValidator(_check_accelerator), MODEL] = "auto"
    replicas: Annotated[Count | Auto, MODEL] = "auto"
    tpu: Annotated[str, MODEL] = "local"
    engine: Annotated[Engine | Auto, NOTHING] = "auto"
    fine_tune: Annotated[bool | Auto, MODEL] = "auto"
    weight_decay: Annotated[float, Field(ge=0), MODEL] = 0.01
    label_smoothing: Annotated[Fraction, Field(lt=1), MODEL] = 0.0
    class_weights: Annotated[Literal["auto", "none", "balanced"], MODEL] = "auto"
    warm_start: Annotated[bool, MODEL] = False
    patience: Annotated[Natural, MODEL] = 0
    checkpoint_seconds: Annotated[Positive, NOTHING] = 600


class Gate(Section):
    """What a model must meet to be promoted."""

    margin: Annotated[Fraction, VERDICT] = 0.01
    significance: Annotated[Fraction, Field(gt=0), VERDICT] = 0.05
    beat_guessing: Annotated[bool, VERDICT] = True
    min_accuracy: Annotated[Fraction, VERDICT] = 0.0
    min_recall: Annotated[Fraction, VERDICT] = 0.0
    max_recall_drop: Annotated[Fraction, VERDICT] = 1.0
    only_if_better: Annotated[bool, VERDICT] = False
    min_images: Annotated[Count, VERDICT] = 10
    exclude_similar: Annotated[bool, VERDICT] = True
    slices: Annotated[bool | Auto, VERDICT] = "auto"


class Review(Section):
    """Which of a model's answers are marked for a person to check."""

    precision: Annotated[Fraction, Field(lt=1), MODEL] = 0.95
    recall: Annotated[
        dict[str, Recall] | Recall, BeforeValidator(lambda value: value or {}), MODEL
    ] = {}
    normal: Annotated[str, MODEL] = ""
    false_rejects: Annotated[float, Field(gt=0, le=0.5), MODEL] = 0.05

    NO_CLASS: ClassVar[str] = "none"
    """The value of `normal` which says that no class is the normal one."""


class Notify(Section):
    """Where to send a notification of a run's outcome."""

    webhook: Annotated[str, NOTHING, Field(exclude_if=is_secret, repr=False)] = ""
    """A URL, which is never stored anywhere; or the absolute path of a file that holds one."""


class Tracking(Section):
    """The experiment tracker that runs are also logged to."""

    mlflow: Annotated[str, AfterValidator(_check_server_address), NOTHING] = ""


class Retention(Section):
    """What pruning keeps."""

    auto: Annotated[bool, NOTHING] = True
    days: Annotated[float, Field(ge=0), NOTHING] = 7
    predecessors: Annotated[Natural, NOTHING] = 2


class Vertex(Section):
    """Vertex AI: the pipeline's jobs, the Model Registry and the endpoint."""

    enabled: Annotated[bool, DEPLOYMENT] = False
    project: Annotated[str, DEPLOYMENT] = ""
    region: Annotated[str, DEPLOYMENT] = ""
    name: Annotated[Name, DEPLOYMENT] = "shardline"
    service_account: Annotated[str, NOTHING] = ""
    network: Annotated[str, NOTHING] = ""
    subnetwork: Annotated[str, NOTHING] = ""
    encryption_key: Annotated[str, NOTHING] = ""
    labels: Annotated[dict[str, str], NOTHING] = {}
    machine_type: Annotated[str, NOTHING] = ""
    gpu_type: Annotated[str, NOTHING] = "NVIDIA_L4"
    spot: Annotated[bool, NOTHING] = False
    retries: Annotated[Natural, NOTHING] = 2
    timeout_hours: Annotated[Positive, Field(le=168), NOTHING] = 24
    emails: Annotated[
        list[Annotated[str, Field(pattern=r"^\S+@\S+$")]], BeforeValidator(_split_words), NOTHING
    ] = []
    register_model: Annotated[bool, DEPLOYMENT] = True
    endpoint: Annotated[str, DEPLOYMENT] = ""
    endpoint_machine: Annotated[str, DEPLOYMENT] = "n1-standard-2"
    endpoint_max_replicas: Annotated[Count, DEPLOYMENT] = 4
    endpoint_service_account: Annotated[str, DEPLOYMENT] = ""


class Kubeflow(Section):
    """Kubeflow Pipelines on the user's own cluster."""

    host: Annotated[str, NOTHING] = ""
    namespace: Annotated[str, NOTHING] = ""
    name: Annotated[Name, NOTHING] = "shardline"
    volume: Annotated[str, AfterValidator(_check_volume), NOTHING] = ""
    secret: Annotated[str, NOTHING] = ""
    pull_secret: Annotated[str, NOTHING] = ""
    service_account: Annotated[str, NOTHING] = ""
    node_selector: Annotated[dict[str, str], NOTHING] = {}
    train_node_selector: Annotated[dict[str, str], NOTHING] = {}
    gpu_resource: Annotated[str, NOTHING] = "nvidia.com/gpu"
    retries: Annotated[Natural, NOTHING] = 2


class Size(Section):
    """The machine resources that one step requests."""

    cpu: Positive | Auto = "auto"
    memory_gb: Positive | Auto = "auto"
    disk_gb: Count | Auto = "auto"


class Resources(Section):
    """The machine resources of each step, on Vertex AI and on a cluster."""

    scan: Annotated[Size, NOTHING] = Field(default_factory=Size)
    shard: Annotated[Size, NOTHING] = Field(default_factory=Size)
    train: Annotated[Size, NOTHING] = Field(default_factory=Size)
    evaluate: Annotated[Size, NOTHING] = Field(default_factory=Size)
    promote: Annotated[Size, NOTHING] = Field(default_factory=Size)

    def for_step(self, step: str) -> Size:
        """Returns a step's resources. Any other task, such as an exit handler, gets `auto`."""
        size: Size = getattr(self, step, Size())
        return size


class Images(Section):
    """The container images of the steps, and of the served model."""

    cpu: Annotated[str, NOTHING] = ""
    tpu: Annotated[str, NOTHING] = ""
    gpu: Annotated[str, NOTHING] = ""
    jax: Annotated[str, NOTHING] = ""
    dataflow: Annotated[str, NOTHING] = ""
    serving: Annotated[str, NOTHING] = ""


class Settings(Section):
    """All settings. A key is a section and a name, such as `train.epochs`."""

    data: Data = Field(default_factory=Data)
    beam: Beam = Field(default_factory=Beam)
    model: Model = Field(default_factory=Model)
    train: Train = Field(default_factory=Train)
    gate: Gate = Field(default_factory=Gate)
    review: Review = Field(default_factory=Review)
    notify: Notify = Field(default_factory=Notify)
    tracking: Tracking = Field(default_factory=Tracking)
    retention: Retention = Field(default_factory=Retention)
    vertex: Vertex = Field(default_factory=Vertex)
    kubeflow: Kubeflow = Field(default_factory=Kubeflow)
    resources: Resources = Field(default_factory=Resources)
    images: Images = Field(default_factory=Images)

    def changed(self) -> dict[str, JsonValue]:
        """Returns the settings that differ from their defaults, as nested JSON values."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def by_key(self) -> dict[str, JsonValue]:
        """Returns every setting's value, by dotted key."""
        sections = self.model_dump(mode="json").items()
        return {
            f"{section}.{k}": value for section, values in sections for k, value in values.items()
        }


FIELDS = {
    f"{section}.{name}": field
    for section, declared in Settings.model_fields.items()
    for name, field in cast(type[Section], declared.annotation).model_fields.items()
}
"""Each setting's declaration, by its key."""


def affects(key: str) -> Affects | None:
    """Returns the `Affects` value that a setting's field declares, if any."""
    return next((one for one in FIELDS[key].metadata if isinstance(one, Affects)), None)
