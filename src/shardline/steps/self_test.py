"""selftest: train a small model on this machine's accelerator, and compare that with the CPU."""

import numpy as np

from shardline.base import cpu_process, machine, progress
from shardline.base.errors import InputError
from shardline.recipes import hardware
from shardline.records.answers import SelfTest
from shardline.settings import Train
from shardline.settings.schema import Engine
from shardline.training import engines

_PER_REPLICA = 32
_TOLERANCE = 0.1
"""The largest difference in any step's loss. It leaves room for bfloat16; the loss falls by 2."""


def self_test(settings: Train) -> SelfTest:
    """Returns the devices' losses beside those of one CPU with the same engine, and their speed."""
    devices = engines.connect(settings)
    if devices.kind == "cpu" and settings.accelerator != "cpu":
        raise InputError(
            hardware.unused_chip(settings)
            or "This machine has no TPU or GPU. To test on several CPU devices instead, add "
            "--set train.accelerator=cpu --set train.replicas=4"
        )
    from shardline.training import self_test

    batch_size = _PER_REPLICA * devices.replicas
    progress.say(f"Training on {devices.replicas} × {devices.kind.upper()}, and then on one CPU.")
    ours = self_test.measure(devices, batch_size, is_timed=True)
    expected = cpu_process.call(_losses_on_one_cpu, devices.engine, batch_size)
    difference = float(np.abs(np.subtract(ours.losses, expected)).max())
    return SelfTest(
        ok=difference <= _TOLERANCE,
        engine=devices.engine,
        accelerator=devices.kind,
        replicas=devices.replicas,
        hosts=devices.cluster.hosts,
        precision=devices.policy,
        losses=ours.losses,
        cpu_losses=expected,
        largest_difference=difference,
        images_per_second=round(ours.with_input, 1),
        input_bound=round(max(0.0, 1 - ours.with_input / ours.without_input), 2),
        versions=machine.versions(),
    )


def _losses_on_one_cpu(engine: Engine, batch_size: int) -> list[float]:
    devices = engines.connect(Train(accelerator="cpu", replicas=1, engine=engine))
    from shardline.training import self_test

    return self_test.measure(devices, batch_size, is_timed=False).losses
