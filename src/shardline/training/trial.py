"""Takes real training steps on made-up images, and reports how that went.

`shardline doctor --try-tpu` runs this: python -m shardline.training.trial ACCELERATOR RESULT
"""

import json
import math
import sys
from typing import Any

from shardline import storage, tasks
from shardline.base import machine
from shardline.base.errors import ShardlineError
from shardline.recipes import hardware
from shardline.records.base import Failure
from shardline.settings import Model, Train

_STEPS, _PER_REPLICA, _SIDE = 20, 16, 32


def _steps(settings: Train) -> str:
    hardware.prepare_environment(settings)
    import tensorflow as tf

    from shardline.training import networks, strategies
    from shardline.training.loop import Loop, Objective

    devices = strategies.connect(settings)
    with devices.strategy.scope():
        model = networks.build(Model(name="convnet"), None, _SIDE, 2, devices.policy).whole
    batch = _PER_REPLICA * devices.hardware.replicas
    loop = Loop(devices, model, Objective(tasks.SINGLE_LABEL, batch, 2 * _STEPS, 0.002))

    def dark_and_light(_: Any) -> tf.data.Dataset:
        labels = tf.range(_PER_REPLICA) % 2
        noise = tf.random.uniform((_PER_REPLICA, _SIDE, _SIDE, 3), 0, 150, tf.int32, seed=1)
        pixels = tf.cast(noise + 100 * labels[:, None, None, None], tf.uint8)
        return tf.data.Dataset.from_tensors((pixels, labels)).repeat()

    batches = iter(devices.strategy.distribute_datasets_from_function(dark_and_light))
    totals = [loop.run(loop.train_steps, batches, _STEPS) for _ in range(2)]
    if devices.hardware.replicas > 1:
        loop.average_statistics()
    first, last = (total.loss / total.images for total in totals)
    did = (
        f"{2 * _STEPS} steps on {devices.hardware.replicas} × {devices.kind.upper()} took the loss "
        f"from {first:.3f} to {last:.3f}."
    )
    if not (math.isfinite(last) and last < first):
        raise ShardlineError(f"It did not learn: {did}")
    return did


def main(accelerator: str, result: str) -> None:
    """The result is written beforehand too, since a mismatched libtpu kills the process."""

    def report(**outcome: str) -> None:
        storage.write(result, json.dumps({"versions": machine.versions(), **outcome}).encode())

    report(error="The process died while it started TensorFlow or took its steps.")
    try:
        report(did=_steps(Train(accelerator=accelerator)))
    except Exception as error:
        report(error=Failure.from_error(error).message)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
