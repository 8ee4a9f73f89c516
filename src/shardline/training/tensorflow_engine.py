"""The TensorFlow engine: many steps in one `tf.function`, under any `tf.distribute` strategy.

Keras's `fit` is not used. With `steps_per_execution` above 1 it crashes on two replicas, and it
runs past the end of an epoch that is not a multiple of it.
"""

import contextlib
import functools
import math
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf
from typing_extensions import override

from shardline.base.errors import InputError, first_line
from shardline.recipes import hardware
from shardline.recipes.hardware import Cluster
from shardline.records.models import HardwareKind
from shardline.settings import Train
from shardline.training.engine import Batches, Devices, HostBatches, Loop, NotCompilable, Totals
from shardline.training.step import Step


@dataclass(frozen=True)
class StrategyDevices(Devices):
    """The replicas of a `tf.distribute` strategy."""

    engine = "tensorflow"
    strategy: Any

    @classmethod
    def of(cls, strategy: Any, kind: HardwareKind, cluster: Cluster | None = None) -> Self:
        """Returns the devices of a strategy, by default on one host."""
        return cls(kind, strategy.num_replicas_in_sync, cluster or Cluster(), strategy)

    @property
    @override
    def policy(self) -> str:
        """Older GPUs have no bfloat16 kernels in TensorFlow."""
        return "mixed_float16" if self.kind == "gpu" else super().policy

    @override
    def scope(self) -> contextlib.AbstractContextManager[object]:
        scope: contextlib.AbstractContextManager[object] = self.strategy.scope()
        return scope

    @override
    def gather(self, values: tuple[float, ...]) -> npt.NDArray[Any]:
        return np.asarray(self._gather(tf.constant([values], tf.float64)))

    @functools.cached_property
    def _gather(self) -> Any:
        """A `tf.function` that gathers from all replicas. An eager `gather` always retraces."""
        strategy = self.strategy
        return tf.function(lambda own: strategy.gather(strategy.run(tf.identity, (own,)), axis=0))

    @override
    def compile(self, step: Step) -> "StrategyLoop":
        return StrategyLoop(self, step)

    @override
    def compile_forward(self, network: Any) -> Callable[[Any], npt.NDArray[np.float32]]:
        traced = on_replicas(network, self.strategy)
        return lambda pixels: np.asarray(traced(pixels))

    @override
    def distribute(self, of_host: HostBatches, batch_size: int, most_steps: int) -> Batches:
        def for_host(context: Any) -> tf.data.Dataset:
            each = context.get_per_replica_batch_size(batch_size)
            return of_host(context.input_pipeline_id, context.num_input_pipelines, each)

        return iter(self.strategy.distribute_datasets_from_function(for_host))

    @override
    def cycle(self, inputs: npt.NDArray[Any], labels: npt.NDArray[Any]) -> Batches:
        each = labels.shape[1] * self.cluster.hosts // self.replicas
        parts = tuple(array.reshape(-1, each, *array.shape[2:]) for array in (inputs, labels))
        return self._repeat(lambda: tf.data.Dataset.from_tensor_slices(parts).cache())

    @override
    def without_input_cost(self, batches: Batches) -> Batches:
        own = self.strategy.experimental_local_results
        batch = tuple(own(part)[0].numpy() for part in next(batches))
        return self._repeat(lambda: tf.data.Dataset.from_tensors(batch))

    def _repeat(self, batches: Callable[[], tf.data.Dataset]) -> Batches:
        return iter(self.strategy.distribute_datasets_from_function(lambda _: batches().repeat()))

    @override
    def profiling(self, folder: str) -> contextlib.AbstractContextManager[object]:
        trace: contextlib.AbstractContextManager[object] = tf.profiler.experimental.Profile(folder)
        return trace


def on_replicas(network: Any, strategy: Any) -> Any:
    """Returns a `tf.function` that runs a network on a global batch of pixels, on all replicas."""

    def forward(pixels: Any) -> Any:
        return tf.cast(network(tf.cast(pixels, tf.float32), training=False), tf.float32)

    def extract(pixels: Any) -> Any:
        parts = tf.split(pixels, strategy.num_replicas_in_sync)
        per_replica = strategy.experimental_distribute_values_from_function(
            lambda context: parts[context.replica_id_in_sync_group]
        )
        return strategy.gather(strategy.run(forward, (per_replica,)), axis=0)

    return tf.function(extract)


class StrategyLoop(Loop):
    """Runs a step on each replica, for that replica's part of the batch."""

    def __init__(self, devices: StrategyDevices, step: Step) -> None:
        self._strategy, self._replicas, self.step = devices.strategy, devices.replicas, step
        if devices.replicas > 1:
            _use_per_replica_seeds(step.model)
        with devices.scope():
            adam = step.new_optimizer()
            self.optimizer = LossScaling(adam) if devices.policy == "mixed_float16" else adam
            self.optimizer.build(step.model.trainable_variables)
            # Each replica adds to its own copy, so that no step waits for a transfer to the host.
            self._totals = tf.Variable(
                tf.zeros(3),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )
        # `count` is a tensor, so that a shorter call at the end of an epoch does not retrace.
        self.train_steps = tf.function(self._repeat(self.train_step))
        self.validation_steps = tf.function(self._repeat(self._validation_step))
        self.statistics = [
            variable
            for layer in step.model._flatten_layers()
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
            for variable in layer.non_trainable_weights
        ]
        """The moving statistics of the trainable batch norms, to be averaged over replicas."""
        self.average_statistics = tf.function(self._average_on_replicas)

    @override
    def train(self, batches: Batches, count: int) -> Totals:
        return self._run(self.train_steps, batches, count)

    @override
    def validate(self, batches: Batches, count: int) -> Totals:
        return self._run(self.validation_steps, batches, count)

    @override
    def stablehlo(self, images: tuple[int, ...], labels: tuple[int, ...]) -> str:
        batch = tf.TensorSpec(images, tf.uint8), tf.TensorSpec(labels, tf.int32)
        try:
            step = tf.function(self.train_step, jit_compile=True)
            text = step.experimental_get_compiler_ir(*batch)(stage="stablehlo", platform_name="CPU")
        except (ValueError, tf.errors.OpError) as error:
            raise NotCompilable(first_line(error)[:400]) from error
        # TensorFlow leaves one operation outside StableHLO. Converting to the same type equals it.
        return re.sub(r"\bmhlo\.copy\b", "stablehlo.convert", text)

    @override
    def synchronise(self) -> None:
        if self._replicas > 1 and self.statistics:
            self.average_statistics()

    def _average_on_replicas(self) -> None:  # TPUStrategy cannot trace a lambda.
        self._strategy.run(self._average_statistics)

    def _average_statistics(self) -> None:
        own = [tf.identity(variable.value) for variable in self.statistics]
        means = tf.distribute.get_replica_context().all_reduce("MEAN", own)
        for variable, mean in zip(self.statistics, means, strict=True):
            variable.assign(mean)

    def _repeat(self, step: Any) -> Any:
        def steps(iterator: Any, count: Any) -> None:
            for _ in tf.range(count):
                self._strategy.run(step, next(iterator))

        return steps

    def train_step(self, inputs: Any, labels: Any) -> None:
        """Runs one replica's part of one update. The optimiser sums the replicas' gradients."""
        with tf.GradientTape() as tape:
            loss, totals = self.step.loss(inputs, labels, self._replicas)
            scaled = self.optimizer.scale_loss(loss)
        trainable = self.step.model.trainable_variables
        gradients = [
            tf.zeros(variable.shape, variable.dtype) if gradient is None else gradient
            for gradient, variable in zip(tape.gradient(scaled, trainable), trainable, strict=True)
        ]
        self.optimizer.apply(list(map(tf.convert_to_tensor, gradients)), trainable)
        self._totals.assign_add(totals)

    def _validation_step(self, inputs: Any, labels: Any) -> None:
        self._totals.assign_add(self.step.validate(inputs, labels))

    def _run(self, steps: Any, batches: Batches, count: int) -> Totals:
        steps(batches, tf.constant(count))
        totals = Totals(*map(float, self._totals.numpy()))
        self._totals.assign(tf.zeros(3))
        return totals


class _ReplicaSeeds(keras.random.SeedGenerator):  # type: ignore[misc]
    """A seed generator that gives each replica different seeds.

    Its state stays the same on all replicas, so that one checkpoint serves any number of them.
    """

    def next(self, ordered: bool = True) -> Any:
        seed = super().next(ordered)
        context = tf.distribute.get_replica_context()
        replica = tf.cast(context.replica_id_in_sync_group if context else 0, seed.dtype)
        return seed + replica * tf.constant([1_000_003, 0], seed.dtype)


def _use_per_replica_seeds(model: Any) -> None:
    """Gives each replica its own dropout masks. Keras would mirror the seeds to all of them."""
    for layer in model._flatten_layers():
        for generator in layer._seed_generators:
            generator.__class__ = _ReplicaSeeds


class LossScaling(keras.optimizers.LossScaleOptimizer):  # type: ignore[misc]
    """Skips a step on all replicas if the gradients overflow on any.

    Keras looks only at the first replica's, and then adds the others' infinities to the weights.
    """

    @override
    def apply(self, grads: list[Any], trainable_variables: list[Any] | None = None) -> None:
        overflowed = 1 - tf.cast(self.check_finite(grads), tf.float32)
        anywhere = tf.distribute.get_replica_context().all_reduce("SUM", overflowed) > 0
        first = tf.convert_to_tensor(grads[0])
        first = tf.where(anywhere, tf.constant(math.nan, first.dtype), first)
        super().apply([first, *grads[1:]], trainable_variables)


def connect(settings: Train) -> StrategyDevices:
    """Sets up the devices and the strategy that the settings ask for.

    Call this before any other TensorFlow operation, and once per process.
    """
    if hardware.wants_tpu(settings):
        return StrategyDevices.of(_tpu(settings), "tpu")
    gpus = [] if settings.accelerator == "cpu" else tf.config.list_physical_devices("GPU")
    wanted = None if settings.replicas == "auto" else settings.replicas
    if (gpus or settings.accelerator == "gpu") and len(gpus) < (wanted or 1):
        raise InputError(
            f"{wanted or 1} GPU(s) asked for, and TensorFlow finds {len(gpus)}. "
            + hardware.how_to_install("gpu", "tensorflow")
        )
    if tf.config.get_visible_devices("GPU") != gpus[:wanted]:
        tf.config.set_visible_devices(gpus[:wanted], "GPU")
    kind: HardwareKind = "gpu" if gpus else "cpu"
    count = len(gpus[:wanted]) or wanted or 1

    cluster = hardware.cluster()
    if cluster.hosts > 1:
        if kind == "cpu" and count > 1:
            raise InputError("Under TF_CONFIG each CPU host is one replica; unset train.replicas.")
        return StrategyDevices.of(tf.distribute.MultiWorkerMirroredStrategy(), kind, cluster)
    if count == 1:
        return StrategyDevices.of(tf.distribute.get_strategy(), kind, cluster)
    if kind == "cpu":
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * count,
        )
    names = [f"{kind.upper()}:{number}" for number in range(count)]
    return StrategyDevices.of(tf.distribute.MirroredStrategy(names), kind, cluster)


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
    hardware.require_chips(settings, strategy.num_replicas_in_sync)
    return strategy


def _require_listening(address: str, absent: str) -> None:
    """Raises InputError if nothing listens at the address. TensorFlow would retry for minutes."""
    host, _, port = address.split(",")[0].rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=20).close()
    except (OSError, ValueError) as error:
        raise InputError(f"{absent}: nothing answers at {address} ({error}).") from error
