"""Chooses the `tf.distribute` strategy and the precision that goes with it."""

import functools
import socket
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from shardline.base.errors import InputError
from shardline.recipes import hardware
from shardline.recipes.hardware import Cluster
from shardline.records.models import Hardware, HardwareKind
from shardline.settings import Train

POLICIES = {"cpu": "float32", "gpu": "mixed_float16", "tpu": "mixed_bfloat16"}


@dataclass(frozen=True)
class Devices:
    """The `tf.distribute` strategy, the kind of device, and this process's place in the cluster."""

    strategy: Any
    kind: HardwareKind
    cluster: Cluster

    @property
    def hardware(self) -> Hardware:
        """The kind of device and the number of replicas, as a record."""
        return Hardware(kind=self.kind, replicas=self.strategy.num_replicas_in_sync)

    @property
    def policy(self) -> str:
        """The Keras dtype policy for this kind of device."""
        return POLICIES[self.kind]

    def maximum_over_hosts(self, *values: float) -> list[float]:
        """Returns each value's maximum over the hosts, which must all call this at the same point.

        Hosts that decided alone, by their own clock or signals, would fall out of step and hang.
        """
        if self.cluster.hosts == 1:
            return list(values)
        return [
            float(value) for value in np.max(self._gather(tf.constant([values], tf.float64)), 0)
        ]

    def wait_for_all_hosts(self) -> None:
        """Returns once every host has called it."""
        self.maximum_over_hosts(0)

    @functools.cached_property
    def _gather(self) -> Any:
        """A `tf.function` that gathers from all replicas. An eager `gather` always retraces."""
        strategy = self.strategy
        return tf.function(lambda own: strategy.gather(strategy.run(tf.identity, (own,)), axis=0))


def connect(settings: Train) -> Devices:
    """Sets up the devices and the strategy that the settings ask for.

    Call this before any other TensorFlow operation, and once per process.
    """
    if hardware.wants_tpu(settings):
        return Devices(_tpu(settings), "tpu", Cluster())
    gpus = [] if settings.accelerator == "cpu" else tf.config.list_physical_devices("GPU")
    wanted = None if settings.replicas == "auto" else settings.replicas
    if (gpus or settings.accelerator == "gpu") and len(gpus) < (wanted or 1):
        raise InputError(
            f"{wanted or 1} GPU(s) asked for, and TensorFlow finds {len(gpus)}. Check the driver "
            "and `pip install 'tensorflow[and-cuda]'`, or set train.accelerator=cpu."
        )
    if tf.config.get_visible_devices("GPU") != gpus[:wanted]:
        tf.config.set_visible_devices(gpus[:wanted], "GPU")
    kind: HardwareKind = "gpu" if gpus else "cpu"
    count = len(gpus[:wanted]) or wanted or 1

    cluster = hardware.cluster()
    if cluster.hosts > 1:
        if kind == "cpu" and count > 1:
            raise InputError("Under TF_CONFIG each CPU host is one replica; unset train.replicas.")
        return Devices(tf.distribute.MultiWorkerMirroredStrategy(), kind, cluster)
    if count == 1:
        return Devices(tf.distribute.get_strategy(), kind, cluster)
    if kind == "cpu":
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * count,
        )
    names = [f"{kind.upper()}:{number}" for number in range(count)]
    return Devices(tf.distribute.MirroredStrategy(names), kind, cluster)


def _tpu(settings: Train) -> Any:
    absent = f"train.accelerator={settings.accelerator}, train.tpu={settings.tpu}: no TPU found"
    # tensorflow-tpu lists a TPU_SYSTEM device even where there is no chip.
    if settings.tpu == "local" and not tf.config.list_physical_devices("TPU"):
        raise InputError(f"{absent} on this machine. Training does not fall back to the CPU.")
    if settings.tpu.startswith("grpc://"):
        _require_listening(settings.tpu.removeprefix("grpc://"), absent)
    try:
        # Without a name, the resolver would ask a metadata server for one.
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=settings.tpu)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except (ValueError, RuntimeError, OSError, tf.errors.OpError) as error:
        raise InputError(f"{absent}: {str(error).strip().splitlines()[0]}") from error
    strategy = tf.distribute.TPUStrategy(resolver)
    asked = hardware.requested(settings).replicas
    if "-" in settings.accelerator and strategy.num_replicas_in_sync != asked:
        raise InputError(
            f"train.accelerator={settings.accelerator} has {asked} cores, and this TPU has "
            f"{strategy.num_replicas_in_sync}."
        )
    return strategy


def _require_listening(address: str, absent: str) -> None:
    """Raises InputError if nothing listens at the address. TensorFlow would retry for minutes."""
    host, _, port = address.split(",")[0].rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=20).close()
    except (OSError, ValueError) as error:
        raise InputError(f"{absent}: nothing answers at {address} ({error}).") from error
