"""Trains in a process of its own, since one process can hold only one size of strategy.

Usage: python -m tests.training.probe ROOT SETTINGS_JSON OUTPUT_JSON
"""

import dataclasses
import hashlib
import json
import os
import sys
from pathlib import Path

from shardline.datasets import dataset as datasets
from shardline.recipes import recipe as recipes
from shardline.settings import parsing
from shardline.training import tensorflow_engine
from shardline.training.checkpoints import Checkpoints
from shardline.training.fit import Fit, Phase
from shardline.training.step import Step
from shardline.training.trainer import Trainer
from tests import helpers


def fit(root, settings, checkpoints):
    checked = parsing.build(helpers.SMALL, settings)
    dataset, devices = datasets.load(str(root)), tensorflow_engine.connect(checked.train)
    if os.environ.get("AS_GPUS"):  # float16 and loss scaling, on whatever devices there are.
        devices = dataclasses.replace(devices, kind="gpu")
    planned = recipes.resolve_and_check(checked, devices.hardware, dataset.count("train"))
    trainer = Trainer(dataset, checked, planned, "probe", devices=devices)
    with devices.strategy.scope():
        model = trainer.blueprint.build((), devices.policy).whole
    inputs = trainer.image_inputs()
    objective = trainer.objective(planned.epochs * inputs.steps_per_epoch)
    loop = devices.compile(Step(model, objective))
    saver = Checkpoints(str(checkpoints), f"checkpoints/{'0' * 16}/model", devices.cluster.is_chief)
    fitted = Fit(
        Phase("Probe", loop, inputs, planned.epochs, saver, lambda _: None), devices, checked.train
    )
    fitted.run()

    batches, read = inputs.training(devices, 1), []
    for _ in range(inputs.steps_per_epoch):
        for part in devices.strategy.experimental_local_results(next(batches)[0]):
            read += [hashlib.md5(image.tobytes()).hexdigest() for image in part.numpy()]
    return {
        "updates": int(loop.optimizer.iterations.numpy()),
        "replicas": devices.hardware.replicas,
        "traces": loop.train_steps.experimental_get_tracing_count(),
        "weights": [float(value) for array in model.get_weights() for value in array.ravel()],
        "history": [epoch.model_dump() for epoch in fitted.position.history],
        "best_epoch": fitted.position.best_epoch,
        "read": read,
        "resumed_from_step": fitted.resumed_from_step,
    }


def run_as_gpus(source, root, settings):
    """A whole run in which TensorFlow lists its CPU as a GPU too, while a scan sees none."""
    import tensorflow as tf

    listed = tf.config.list_physical_devices
    tf.config.list_physical_devices = tf.config.get_visible_devices = lambda _: listed("CPU")
    assert helpers.run(source, root, json.loads(settings))["training"]["accelerator"] == "gpu"


if __name__ == "__main__":
    root, settings, output = sys.argv[1:]
    result = fit(root, json.loads(settings), Path(output).parent / "checkpoints")
    Path(output).write_text(json.dumps(result))
