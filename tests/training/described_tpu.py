"""Traces the product's functions under a real TPUStrategy whose cores are only described.

Usage: python -m tests.training.described_tpu ROOT CORES DINOV2_WEIGHTS
"""

import collections
import dataclasses
import json
import sys

import numpy as np
import tensorflow as tf
from tensorflow.python.client.session import _DeviceAttributes

from shardline import tasks
from shardline.datasets import dataset as datasets
from shardline.nn import networks
from shardline.recipes import recipe as recipes
from shardline.settings import Model, parsing
from shardline.training.distillation import HINTS, Distillation, Student, Teacher
from shardline.training.step import Step
from shardline.training.tensorflow_engine import StrategyDevices, on_replicas
from shardline.training.trainer import Trainer


class Described(tf.distribute.cluster_resolver.SimpleClusterResolver):
    def __init__(self, cores):
        super().__init__(tf.train.ClusterSpec({}))
        self._cores = cores

    def get_tpu_system_metadata(self):
        names = [("CPU", 0), ("TPU_SYSTEM", 0), *(("TPU", core) for core in range(self._cores))]
        devices = [
            _DeviceAttributes(f"/job:localhost/replica:0/task:0/device:{kind}:{number}", kind, 0, 0)
            for kind, number in names
        ]
        return tf.tpu.experimental.TPUSystemMetadata(self._cores, 1, self._cores, None, devices)


def operations(function, iterator):
    graph = function.get_concrete_function(iterator, tf.constant(7)).graph.as_graph_def()
    counts = collections.Counter()
    for node in (*graph.node, *(node for body in graph.library.function for node in body.node_def)):
        counts[node.op] += 1
        if "T" in node.attr and node.attr["T"].type == tf.bfloat16.as_datatype_enum:
            counts[f"{node.op} in bfloat16"] += 1
    if not all(
        spec.shape.is_fully_defined() for spec in tf.nest.flatten(iterator.element_spec, True)
    ):
        counts["dynamic shape"] += 1
    return counts


def transformer(dataset, settings, devices):
    """DINOv2's fine-tuning step."""
    planned = recipes.for_dataset(dataset, settings, devices.hardware, None)
    trainer = Trainer(dataset, settings, planned, "described", devices=devices)
    with devices.strategy.scope():
        whole = trainer.blueprint.build([settings.model.weights], devices.policy).whole
    loop = devices.compile(Step(whole, trainer.objective(100)))
    return {
        "recipe": [planned.model, planned.mode, planned.layer_decay],
        "gradients": len(whole.trainable_variables),
        "train": operations(loop.train_steps, trainer.image_inputs().training(devices, 7)),
    }


def distillation(dataset, settings, devices):
    """The step in which DINOv2 is distilled into the small network."""
    full = recipes.for_dataset(dataset, settings, devices.hardware, None)
    settings = recipes.with_image_size(settings, dataset.preprocessing.image_size)
    small = recipes.for_student(full, settings, devices.hardware, dataset.count("train"))
    trainer, rng = (
        Trainer(dataset, settings, small, "described", devices=devices),
        np.random.default_rng(0),
    )
    resize_mode, classes = full.resize_mode(dataset.preprocessing), len(dataset.classes)
    side, own_side = resize_mode.side, trainer.resize_mode.side
    with devices.strategy.scope():
        big = networks.build(
            settings.model.named(full.model), [settings.model.weights], side, classes, "float32"
        )
        teacher = Teacher.fit(dataset.task, big.halves(side), rng.random((8, 64), np.float32))
        network = networks.build(settings.model.student(), (), own_side, classes, devices.policy)
        features, said = (rng.random((8, n), np.float32) for n in (1280, classes + HINTS))
        student = Student(network, features, said, dataset.task)
    loop = devices.compile(Distillation(student, trainer.objective(100), teacher))
    inputs = trainer.image_inputs(dataset.images("train").values("id"), (), resize_mode)
    return {
        "gradients": len(student.model.trainable_variables),
        "train": operations(loop.train_steps, inputs.training(devices, 7)),
    }


def main(root, cores, dinov2_weights):
    tf.config.set_soft_device_placement(True)
    devices = StrategyDevices.of(tf.distribute.TPUStrategy(Described(cores)), "tpu")
    settings = parsing.build(
        {"model.name": "resnet18", "train.class_weights": "balanced", "train.label_smoothing": 0.1}
    )
    dataset = datasets.load(root)
    planned = recipes.resolve_and_check(settings, devices.hardware, dataset.count("train"))
    trainer = Trainer(dataset, settings, planned, "described", devices=devices)
    with devices.strategy.scope():
        network = trainer.blueprint.build((), devices.policy)
        convnet = networks.build(Model(name="convnet"), (), 16, 3, devices.policy).whole
    objective, inputs = trainer.objective(100), trainer.image_inputs()
    loop, head = (
        devices.compile(Step(network.whole, objective)),
        devices.compile(Step(network.head, objective)),
    )
    rows = tf.data.Dataset.from_tensors((tf.zeros((8, 512)), tf.zeros(8, tf.int32))).repeat()
    several = dataclasses.replace(objective, task=tasks.named("multi_label"))
    multi_hot = tf.data.Dataset.from_tensors(
        (tf.zeros((8, 512)), tf.zeros((8, 3), tf.int32))
    ).repeat()
    return {
        "several labels": operations(
            devices.compile(Step(network.head, several)).train_steps,
            iter(devices.strategy.distribute_datasets_from_function(lambda _: multi_hot)),
        ),
        "frozen statistics": len(loop.statistics),
        "strategy": type(devices.strategy).__name__,
        "transformer": transformer(
            dataset, parsing.build({"model.weights": dinov2_weights}), devices
        ),
        "distillation": distillation(
            dataset, parsing.build({"model.weights": dinov2_weights}), devices
        ),
        "replicas": devices.hardware.replicas,
        "averaging": str(
            devices.compile(Step(convnet, objective))
            .average_statistics.get_concrete_function()
            .graph.as_graph_def()
        ).count('op: "CrossReplicaSum"'),
        "features": on_replicas(network.backbone, devices.strategy)
        .get_concrete_function(tf.TensorSpec((64, 16, 16, 3), tf.uint8))
        .output_shapes.as_list(),
        "gradients": len(network.whole.trainable_variables),
        "train": operations(loop.train_steps, inputs.training(devices, 7)),
        "validation": operations(loop.validation_steps, inputs.validation(devices)),
        "head": operations(
            head.train_steps,
            iter(devices.strategy.distribute_datasets_from_function(lambda _: rows)),
        ),
    }


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], int(sys.argv[2]), sys.argv[3])))
