"""The JAX engine: one data-parallel program over all devices, with many steps in each call.

The variables are replicated and each batch is split over the devices. The compiler adds the
communication, so batch norm and dropout see the global batch, however many devices there are.
This module does not import TensorFlow.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import keras
import numpy as np
import numpy.typing as npt
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from typing_extensions import override

from shardline.base import machine
from shardline.base.errors import InputError, first_line
from shardline.nn.variables import Variable
from shardline.recipes import hardware
from shardline.recipes.hardware import Cluster
from shardline.records.models import HardwareKind
from shardline.settings import Train
from shardline.training.engine import Devices, HostBatches, Loop, NotCompilable, Totals
from shardline.training.step import Step

_AXIS = "batch"
_STACK_BYTES = 256 << 20
"""The most memory that a stack of batches takes on each device. Up to three exist at a time."""

Array = Any
Stack = tuple[Array, Array]
"""The inputs and the labels of some consecutive steps, as steps × images × ..."""


class Stacks:
    """Batches that arrive on the devices a stack at a time. The next is sent while one is used.

    All stacks have the same shape, and a call says which of their steps to run. So a short call at
    the end of an epoch compiles nothing new.
    """

    def __init__(self, stacks: Iterator[Stack]) -> None:
        self._stacks, self._sender = stacks, ThreadPoolExecutor(1)
        self._coming = self._sender.submit(next, stacks)
        self.current: Stack = (), ()
        self._used = 0

    def take(self, count: int) -> Iterator[tuple[Stack, int, int]]:
        """Yields the next `count` steps, as stacks with the start and the end of those steps."""
        while count:
            if self._used == len(self.current[0]):
                self.current, self._used = self._coming.result(), 0
                self._coming = self._sender.submit(next, self._stacks)
            start, self._used = self._used, min(self._used + count, len(self.current[0]))
            count -= self._used - start
            yield self.current, start, self._used


@dataclass(frozen=True)
class JaxDevices(Devices):
    """The devices of all hosts, as a mesh with one axis."""

    engine = "jax"
    mesh: Any

    def sharding(self, *axes: str | None) -> Any:
        """Returns the placement that splits an array's axis `_AXIS`; without one, it is copied."""
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def place(self, array: Array, *axes: str | None) -> Array:
        """Puts on the devices an array that every host has whole."""
        whole = np.asarray(array)
        return jax.make_array_from_callback(whole.shape, self.sharding(*axes), whole.__getitem__)

    @override
    def gather(self, values: tuple[float, ...]) -> npt.NDArray[Any]:
        return np.asarray(multihost_utils.process_allgather(np.array(values, np.float32)))

    @override
    def compile(self, step: Step) -> "JaxLoop":
        return JaxLoop(self, step)

    @override
    def compile_forward(self, network: Any) -> Callable[[Any], npt.NDArray[np.float32]]:
        def forward(values: list[Array], pixels: Array) -> Array:
            with _using(network.variables, values):
                return network(pixels.astype("float32"), training=False).astype("float32")

        compiled = jax.jit(forward, out_shardings=self.sharding())
        values = [self.place(variable.value) for variable in network.variables]
        return lambda pixels: np.asarray(compiled(values, self.place(pixels, _AXIS)))

    @override
    def distribute(self, of_host: HostBatches, batch_size: int, most_steps: int) -> Stacks:
        hosts = self.cluster.hosts
        batches = of_host(self.cluster.index, hosts, batch_size // hosts)
        step_bytes = sum(s.shape.num_elements() * s.dtype.size for s in batches.element_spec)
        room = min(_STACK_BYTES * self.replicas // hosts, machine.memory_bytes() // 64)
        steps = -int(self.maximum_over_hosts(-max(1, min(most_steps, room // step_bytes)))[0])
        # Converting with `asarray` copies nothing.
        return self._send(tuple(map(np.asarray, stack)) for stack in batches.batch(steps, True))

    @override
    def cycle(self, inputs: npt.NDArray[Any], labels: npt.NDArray[Any]) -> Stacks:
        return self._send(itertools.repeat((inputs, labels)))

    def _send(self, own: Iterator[tuple[Array, ...]]) -> Stacks:
        send = functools.partial(jax.make_array_from_process_local_data, self.sharding(None, _AXIS))
        return Stacks((send(inputs), send(labels)) for inputs, labels in own)

    @override
    def without_input_cost(self, batches: Stacks) -> Stacks:
        return Stacks(itertools.repeat(next(batches.take(1))[0]))

    @override
    def profiling(self, folder: str) -> contextlib.AbstractContextManager[object]:
        trace: contextlib.AbstractContextManager[object] = jax.profiler.trace(folder)
        return trace


def _using(variables: list[Variable], values: list[Array]) -> Any:
    """Returns a scope in which the variables have these values. It collects all updates."""
    return keras.StatelessScope(list(zip(variables, values, strict=True)), collect_losses=True)


class JaxLoop(Loop):
    """Runs a step as a pure function of the values of all its variables."""

    def __init__(self, devices: JaxDevices, step: Step) -> None:
        self._devices, self.step, self.optimizer = devices, step, step.new_optimizer()
        self._trainable = list(step.model.trainable_variables)
        self.optimizer.build(self._trainable)
        others = *step.model.variables, *self.optimizer.variables, *step.other_variables()
        self.variables = list({id(v): v for v in (*self._trainable, *others)}.values())
        """All variables that the step uses, the trainable ones first."""
        self._values: list[Array] = [None] * len(self.variables)
        self._zeros = devices.place(np.zeros(3, np.float32))
        copied = devices.sharding()
        self.train_steps = jax.jit(self._train_steps, donate_argnums=0, out_shardings=copied)
        self._single_step = jax.jit(self._train_at, donate_argnums=0, out_shardings=copied)
        # Within a loop, XLA computes a convolution's gradients ten times more slowly on a CPU.
        self._avoids_loops = devices.kind == "cpu" and any(
            "Conv" in type(layer).__name__ for layer in step.model._flatten_layers()
        )
        self._validation_steps = jax.jit(self._validate, out_shardings=copied)

    def train_step(
        self, values: list[Array], inputs: Array, labels: Array
    ) -> tuple[list[Array], Array]:
        """Returns the variables' values after one update, and the batch's totals."""
        count = len(self._trainable)

        def loss(trainable: list[Array]) -> tuple[Array, tuple[list[Array], Array]]:
            with _using(self.variables, [*trainable, *values[count:]]) as scope:
                value, totals = self.step.loss(inputs, labels)
            return value, (list(map(scope.get_current_value, self.variables[count:])), totals)

        gradients, (others, totals) = jax.grad(loss, has_aux=True)(values[:count])
        with _using(self.variables, [*values[:count], *others]) as scope:
            self.optimizer.apply(gradients)
        return list(map(scope.get_current_value, self.variables)), totals

    def _train_at(self, values: list[Array], totals: Array, stack: Stack, at: Array) -> Any:
        updated, added = self.train_step(values, stack[0][at], stack[1][at])
        return updated, totals + added

    def _train_steps(
        self, values: list[Array], totals: Array, stack: Stack, start: int, end: int
    ) -> Any:
        def one(at: Array, carried: tuple[list[Array], Array]) -> Any:
            return self._train_at(*carried, stack, at)

        return jax.lax.fori_loop(start, end, one, (values, totals))

    def _validate(
        self, values: list[Array], totals: Array, stack: Stack, start: int, end: int
    ) -> Array:
        def one(at: Array, so_far: Array) -> Array:
            with _using(self.variables, values):
                return so_far + self.step.validate(stack[0][at], stack[1][at])

        return jax.lax.fori_loop(start, end, one, totals)

    def _on_devices(self) -> list[Array]:
        """Returns the variables' values, and first sends any that were assigned from outside."""
        for at, variable in enumerate(self.variables):
            if variable.value is not self._values[at]:
                self._values[at] = variable._value = self._devices.place(np.array(variable.value))
        return self._values

    def _paced(self, results: Any) -> Any:
        """Returns a call's results. With several CPU replicas, it first waits for them.

        Those share one pool of threads. Calls that are queued ahead can take the thread that a
        replica needs to reach an all-reduce, and XLA then aborts the process.
        """
        shares_threads = self._devices.kind == "cpu" and self._devices.replicas > 1
        return jax.block_until_ready(results) if shares_threads else results

    @override
    def train(self, batches: Stacks, count: int) -> Totals:
        values, totals = self._on_devices(), self._zeros
        for stack, start, end in batches.take(count):
            if self._avoids_loops:
                for at in range(start, end):
                    values, totals = self._paced(self._single_step(values, totals, stack, at))
            else:
                values, totals = self._paced(self.train_steps(values, totals, stack, start, end))
        self._values = values
        for variable, value in zip(self.variables, values, strict=True):
            variable._value = value  # `assign` would check and convert each one.
        return Totals(*np.asarray(totals).tolist())

    @override
    def validate(self, batches: Stacks, count: int) -> Totals:
        values, totals = self._on_devices(), self._zeros
        for part in batches.take(count):
            totals = self._paced(self._validation_steps(values, totals, *part))
        return Totals(*np.asarray(totals).tolist())

    @override
    def stablehlo(self, images: tuple[int, ...], labels: tuple[int, ...]) -> str:
        values = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in self.variables]
        batch = jax.ShapeDtypeStruct(images, "uint8"), jax.ShapeDtypeStruct(labels, "int32")
        try:
            traced = jax.jit(self.train_step).trace(values, *batch)
            return str(traced.lower(lowering_platforms=("tpu",)).as_text())
        except (ValueError, TypeError, NotImplementedError) as error:
            raise NotCompilable(first_line(error)[:400]) from error


def connect(settings: Train) -> JaxDevices:
    """Sets up the devices that the settings ask for. Call it before any other JAX operation."""
    wanted = None if settings.replicas == "auto" else settings.replicas
    kind: HardwareKind = "tpu" if hardware.wants_tpu(settings) else "cpu"
    has_gpu = settings.accelerator == "auto" and hardware.gpus() and hardware.jax_has_cuda()
    if kind == "cpu" and (settings.accelerator == "gpu" or has_gpu):
        kind = "gpu"
    try:
        _start(kind, wanted if kind == "cpu" else 1, hardware.is_slice(settings))
        found = sorted(jax.devices(kind), key=lambda device: (device.process_index, device.id))
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"train.accelerator={settings.accelerator}, and JAX cannot use a {kind.upper()} here: "
            f"{first_line(error)}\n{hardware.how_to_install(kind, 'jax')}"
        ) from error
    if kind == "tpu":
        hardware.require_chips(settings, len(found))
    elif wanted and jax.process_count() == 1:
        if len(found) < wanted:
            raise InputError(f"train.replicas={wanted}, and JAX finds {len(found)}.")
        found = found[:wanted]
    # Models are built on the host, which spares the accelerator hundreds of tiny programs.
    jax.config.update("jax_default_device", jax.local_devices(backend="cpu")[0])
    hosts = list(dict.fromkeys(device.process_index for device in found))
    cluster = Cluster(len(hosts), hosts.index(jax.process_index()))
    return JaxDevices(kind, len(found), cluster, Mesh(np.array(found), (_AXIS,)))


@functools.cache
def _start(kind: HardwareKind, cpus: int | None, is_slice: bool) -> None:
    """Configures JAX, and joins the other hosts if there are any."""
    if kind == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if cpus:
        jax.config.update("jax_num_cpu_devices", cpus)
    # That service would take SIGTERM for itself, on which training saves a checkpoint.
    jax.config.update("jax_enable_preemption_service", False)
    if is_slice:  # JAX asks the TPU's metadata server for the other hosts.
        jax.distributed.initialize()
    elif (listed := hardware.cluster()).hosts > 1:
        jax.distributed.initialize(
            listed.chief_address, listed.hosts, listed.index, cluster_detection_method="deactivate"
        )
