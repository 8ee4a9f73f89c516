"""Lowers each built-in model's step for a TPU with JAX, and compiles it if libtpu is installed."""

import json

from shardline import tasks
from shardline.recipes import recipe as recipes
from shardline.records.models import Hardware
from shardline.settings import Train, catalog, parsing
from shardline.training import engines, tpu_compiler

cpu = engines.connect(Train(accelerator="cpu", engine="jax"))

from shardline.training import lowering  # noqa: E402 - The engine must import Keras first.

CHIP, SIDE = Hardware(kind="tpu"), 72


def planned(name):
    config = catalog.BUILT_IN[name].config
    if "num_hidden_layers" in (tower := config.get("vision_config", config)):
        tower["num_hidden_layers"] = 2  # A transformer's blocks are all alike.
    settings = parsing.build({"model.name": name, "data.image_size": SIDE})
    return settings, lowering.Planned(settings.model, (), recipes.resolve(settings, CHIP, 1000))


def described(step):
    text = step.stablehlo(8)
    generations = ("v5e", "v6e") if tpu_compiler.is_installed() else ()
    compiled = {name: tpu_compiler.compile_for(name, text).fits for name in generations}
    return {"bfloat16": text.count("xbf16>"), "compiled": compiled}


found = {
    name: described(lowering.training_step(cpu, planned(name)[1], SIDE, 3, tasks.SINGLE_LABEL))
    for name in catalog.BUILT_IN
}
settings, teacher = planned("dinov2_small")
small = recipes.for_student(teacher.recipe, settings, CHIP, 1000)
student = lowering.Planned(settings.model.student(), (), small)
step = lowering.distillation_step(cpu, teacher, student, SIDE, 3, tasks.SINGLE_LABEL)
print(json.dumps(found | {"distillation": described(step)}))
