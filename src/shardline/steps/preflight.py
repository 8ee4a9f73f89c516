"""preflight: check, without a TPU, that the training step compiles for one and fits on it."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from shardline import tasks
from shardline.base import progress
from shardline.base.errors import InputError
from shardline.datasets import dataset as datasets
from shardline.recipes import backbones, hardware, weights
from shardline.recipes import recipe as recipes
from shardline.records.answers import Preflight
from shardline.records.models import Hardware, Recipe
from shardline.settings import Model, Settings, Train
from shardline.training import engines, tpu_compiler
from shardline.training.tpu_compiler import Compiled

if TYPE_CHECKING:
    from shardline.training.lowering import Lowerable

_DEFAULT_TPU = "v5e-4"
_DEFAULT_CLASSES = 1000


def preflight(root: str, settings: Settings, classes: int | None = None) -> Preflight:
    """Compiles the training step for a TPU, and returns whether it fits in memory.

    Sizes that the settings leave open come from the root's newest dataset, if there is one. For a
    distilled model it checks the teacher's step first, and if that fits, returns the result for the
    distillation step.
    """
    train = settings.train
    if train.accelerator in ("cpu", "gpu"):
        raise InputError(
            f"preflight is for TPUs; set train.accelerator to one, such as {_DEFAULT_TPU}."
        )
    tpu = train.accelerator if "-" in train.accelerator else _DEFAULT_TPU
    chips = hardware.requested(train.model_copy(update={"accelerator": tpu}))
    dataset, images = datasets.previous(root), sys.maxsize
    size = settings.data.size(dataset.preprocessing.image_size if dataset else None)
    if dataset and train.batch_size == "auto":
        images = dataset.count("train")
    classes = classes or (len(dataset.classes) if dataset else _DEFAULT_CLASSES)
    settings = recipes.with_image_size(settings, size)
    is_sharded = dataset and dataset.preprocessing.image_size == size
    choice = (
        recipes.choose_model(dataset, settings, chips, afresh=False)
        if dataset and is_sharded
        else None
    )
    planned = recipes.resolve_and_check(settings, chips, images, choice, root=root)
    model = settings.model.named(planned.model)
    paths = [_preset_path(root, part) for part in model.parts()]
    tpu_compiler.require()

    progress.begin("compile")
    engine = hardware.requested_engine(train.model_copy(update={"accelerator": tpu}))
    cpu = engines.connect(Train(accelerator="cpu", engine=engine))
    from shardline.nn import networks
    from shardline.training import lowering

    task = dataset.task if dataset else tasks.with_several_labels(settings.data.multi_label is True)
    with networks.local_copies(paths) as local:
        full = lowering.Planned(model, local, planned)
        step = lowering.training_step(cpu, full, size, classes, task)
        result = _check_step(step, planned, tpu, chips, size, classes)
        if not (result.fits and recipes.is_distilled(settings, planned)):
            return result
        distillation = recipes.for_student(planned, settings, chips, images)
        small = lowering.Planned(settings.model.student(), (), distillation)
        step = lowering.distillation_step(cpu, full, small, size, classes, task)
        return _check_step(step, distillation, tpu, chips, size, classes)


def _check_step(
    step: "Lowerable", planned: Recipe, tpu: str, chips: Hardware, size: int, classes: int
) -> Preflight:
    from shardline.training.engine import NotCompilable

    generation, per_core = tpu.partition("-")[0], planned.batch_size // chips.replicas

    def compile(batch: int) -> Compiled:
        progress.say(f"Compiling {planned.model} for {generation} at {batch:,} images per core.")
        try:
            return tpu_compiler.compile_for(generation, step.stablehlo(batch))
        except NotCompilable as error:
            return Compiled(error=str(error))

    compiled, capacity = compile(per_core), tpu_compiler.CORE_MEMORY[generation]
    smaller = (
        None
        if compiled.fits or compiled.error
        else _find_batch_that_fits(per_core, compiled, capacity, compile)
    )
    return Preflight(
        model=planned.model,
        mode=planned.mode,
        parameters=step.parameters,
        accelerator=tpu,
        image_size=size,
        classes=classes,
        batch_size=planned.batch_size,
        per_core_batch=per_core,
        compiles=not compiled.error,
        fits=compiled.fits,
        compiler_error=compiled.error or None,
        memory_bytes=compiled.memory,
        core_memory_bytes=capacity,
        flops_per_step=compiled.flops and compiled.flops * chips.replicas,
        suggested_batch_size=smaller and smaller * chips.replicas,
        advice=advice(per_core, chips.replicas) if compiled.fits else None,
    )


def _preset_path(root: str, model: Model) -> str | None:
    """Returns the path of a backbone's stored weights, or None if none is needed.

    The weights do not affect compilation, but the layers are described beside them.
    """
    (backbone,) = backbones.of_name(model.name)
    if not backbone.has_config_file:
        return None
    path = weights.cached_path(root, model) if weights.origin(model) else None
    if path is None and not backbone.config:
        raise InputError(
            f"preflight downloads nothing, and {root} has no copy of {model.name}. "
            "Train with it once, or point model.weights at a local copy."
        )
    return path


def _find_batch_that_fits(
    batch: int, compiled: Compiled, capacity: int, compile: Callable[[int], Compiled]
) -> int | None:
    """Returns a smaller per-core batch size, a power of two, that compiles and fits; or None."""
    while not compiled.fits:
        estimate = min(batch - 1, batch * capacity // (compiled.memory or 2 * capacity))
        if batch == 1 or compiled.error:
            return None
        batch = 1 << (max(1, estimate).bit_length() - 1)
        compiled = compile(batch)
    return batch


def advice(per_core: int, cores: int) -> str | None:
    """Returns advice on how well a per-core batch size suits the TPU, or None if it is ideal."""
    if per_core % 8:
        padded = -(-per_core // 8) * 8
        return (
            f"{per_core} images per core are padded to at least {padded}, which wastes the chip. "
            f"Use a multiple of 8, such as train.batch_size={padded * cores}; 128 is ideal."
        )
    if per_core % 128:
        return f"{per_core} images per core works; 128 (train.batch_size={128 * cores}) is ideal."
    return None
