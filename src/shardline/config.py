"""The settings: one validated model. docs/settings.md describes each key."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from shardline import catalog


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _flags(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _listed(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


Count = Annotated[int, BeforeValidator(_not_boolean), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, le=2**30)]
Fraction = Annotated[float, BeforeValidator(_not_boolean), Field(ge=0, le=1)]
Positive = Annotated[float, BeforeValidator(_not_boolean), Field(gt=0)]
Auto = Literal["auto"]
Augment = Literal["none", "crop", "crop_flip"]
Cache = Literal["auto", "pixels", "bytes", "disk", "none"]


def _accelerator(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu|tpu|(v2|v3|v5e)-[1-9]\d*", name):
        raise ValueError("expected auto, cpu, gpu, tpu or a TPU type such as v5e-4")
    return name


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Data(Section):
    image_size: Annotated[Count, Field(ge=8, le=2048)] = 224
    validation: Fraction = 0.1
    test: Fraction = 0.1
    max_rejected: Fraction = 0.05
    min_changed: Count = 1
    allow_shrink: bool = False
    image_folder: str = ""
    path_column: str = ""
    label_column: str = ""
    split_column: str = ""
    group_column: str = ""
    background: Literal["white", "grey", "black"] = "white"

    @model_validator(mode="after")
    def _leave_some_for_training(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("data.validation and data.test must add up to less than 1")
        return self


class Beam(Section):
    runner: str = "auto"
    options: Annotated[list[str], BeforeValidator(_flags)] = []
    min_images: Natural = 5000


class Model(Section):
    name: Annotated[str, AfterValidator(catalog.check_name)] = "resnet18"
    weights: str = "auto"


class Train(Section):
    epochs: Count | Auto = "auto"
    batch_size: Count | Auto = "auto"
    learning_rate: Positive | Auto = "auto"
    seed: Natural = 0
    steps_per_execution: Count | Auto = "auto"
    augment: Augment = "crop_flip"
    cache: Cache = "auto"
    parallelism: Count | Auto = "auto"
    accelerator: Annotated[str, AfterValidator(_accelerator)] = "auto"
    replicas: Count | Auto = "auto"
    tpu: str = "local"
    fine_tune: bool | Auto = "auto"
    head_epochs: Count = 30
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    label_smoothing: Annotated[Fraction, Field(lt=1)] = 0.0
    class_weights: Literal["none", "balanced"] = "none"
    warm_start: bool = False
    patience: Natural = 0
    checkpoint_seconds: Positive = 600


class Gate(Section):
    margin: Fraction = 0.01
    significance: Annotated[Fraction, Field(gt=0)] = 0.05
    min_accuracy: Fraction = 0.0
    min_recall: Fraction = 0.0
    max_recall_drop: Fraction = 1.0
    only_if_better: bool = False
    min_images: Count = 10
    exclude_similar: bool = True


class Retention(Section):
    auto: bool = False
    days: Annotated[float, Field(ge=0)] = 7
    predecessors: Natural = 2


class Vertex(Section):
    enabled: bool = False
    project: str = ""
    region: str = ""
    name: Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]{0,38}[a-z0-9])?$")] = "shardline"
    service_account: str = ""
    network: str = ""
    encryption_key: str = ""
    labels: dict[str, str] = {}
    machine_type: str = ""
    gpu_type: str = "NVIDIA_L4"
    spot: bool = False
    retries: Natural = 2
    timeout_hours: Annotated[Positive, Field(le=168)] = 24
    emails: Annotated[
        list[Annotated[str, Field(pattern=r"^\S+@\S+$")]], BeforeValidator(_listed)
    ] = []
    register_model: bool = True
    endpoint: str = ""
    endpoint_machine: str = "n1-standard-2"


class Images(Section):
    cpu: str = ""
    tpu: str = ""
    gpu: str = ""
    serving: str = ""


class Settings(Section):
    data: Data = Data()
    beam: Beam = Beam()
    model: Model = Model()
    train: Train = Train()
    gate: Gate = Gate()
    retention: Retention = Retention()
    vertex: Vertex = Vertex()
    images: Images = Images()

    def changed(self) -> dict[str, Any]:
        """The keys that differ from their defaults, as nested JSON values."""
        return self.model_dump(mode="json", exclude_defaults=True)
