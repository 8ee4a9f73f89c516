"""What an engine provides: it compiles a step, and spreads it over the devices.

Everything else about training is shared by the engines, and is written in Keras operations.
"""

import abc
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import numpy.typing as npt

from shardline.nn import variables
from shardline.nn.variables import Variable
from shardline.recipes.hardware import Cluster
from shardline.records.models import Hardware, HardwareKind
from shardline.settings.schema import Engine
from shardline.training.step import Step

LOSS_SCALE = "loss_scale/"
"""Starts the names of the variables that an optimiser has only under float16."""

Batches = Any
"""An engine's own endless iterator over batches."""
HostBatches = Callable[[int, int, int], Any]
"""Returns a host's endless `tf.data.Dataset` of batches. It is given the host's number, the number
of hosts, and the size of a batch, which may be only one device's part of a step's images."""


class NotCompilable(Exception):
    """Raised if a step has an operation that a TPU cannot run."""


class Totals(NamedTuple):
    """The summed loss, correct answers and images of one call of the loop."""

    loss: float
    correct: float
    images: float


class Loop(abc.ABC):
    """A compiled step with its optimiser, which runs many steps in one call."""

    step: Step
    optimizer: Any

    def state(self) -> dict[str, Variable]:
        """Returns the model's variables and then the optimiser's, by names that no engine affects.

        `tf.train.Checkpoint(model=...)` is not used, because it silently omits dropout's random
        state.
        """
        named = variables.by_name(self.step.model.variables)
        adam = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        names = adam.slot_names({id(variable): name for name, variable in named.items()})
        return named | {names.get(id(v), LOSS_SCALE + v.name): v for v in self.optimizer.variables}

    @abc.abstractmethod
    def train(self, batches: Batches, count: int) -> Totals:
        """Makes `count` updates, and waits for them."""

    @abc.abstractmethod
    def validate(self, batches: Batches, count: int) -> Totals:
        """Scores `count` batches."""

    @abc.abstractmethod
    def stablehlo(self, images: tuple[int, ...], labels: tuple[int, ...]) -> str:
        """Returns one core's update as StableHLO, for batches of these shapes.

        Raises NotCompilable.
        """

    def synchronise(self) -> None:  # noqa: B027 - Not every engine has anything to do.
        """Gives all replicas the same state, since a checkpoint holds only one."""


@dataclass(frozen=True)
class Devices(abc.ABC):
    """The devices that train, their engine, and this process's place among the hosts."""

    engine: ClassVar[Engine]
    kind: HardwareKind
    replicas: int
    cluster: Cluster

    @property
    def hardware(self) -> Hardware:
        """The kind of device and the number of replicas, as a record."""
        return Hardware(kind=self.kind, replicas=self.replicas)

    @property
    def policy(self) -> str:
        """The Keras dtype policy for this kind of device."""
        return "float32" if self.kind == "cpu" else "mixed_bfloat16"

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which to create the variables that the devices will use."""
        return contextlib.nullcontext()

    def maximum_over_hosts(self, *values: float) -> list[float]:
        """Returns each value's maximum over the hosts, which must all call this at the same point.

        Hosts that decided alone, by their own clock or signals, would fall out of step and hang.
        """
        if self.cluster.hosts == 1:
            return list(values)
        return [float(value) for value in self.gather(values).max(0)]

    def wait_for_all_hosts(self) -> None:
        """Returns once every host has called it."""
        self.maximum_over_hosts(0)

    @abc.abstractmethod
    def gather(self, values: tuple[float, ...]) -> npt.NDArray[Any]:
        """Returns the values of all hosts, as at least one row for each."""

    @abc.abstractmethod
    def compile(self, step: Step) -> Loop:
        """Returns the loop of a step, with a new optimiser."""

    @abc.abstractmethod
    def compile_forward(self, network: Any) -> Callable[[Any], npt.NDArray[np.float32]]:
        """Returns a function from a global batch of pixels to the network's outputs.

        Every host gives it the same batch, and gets all the outputs.
        """

    @abc.abstractmethod
    def distribute(self, of_host: HostBatches, batch_size: int, most_steps: int) -> Batches:
        """Returns global batches of this size, for calls of up to `most_steps` steps."""

    @abc.abstractmethod
    def cycle(self, inputs: npt.NDArray[Any], labels: npt.NDArray[Any]) -> Batches:
        """Returns this host's in-memory arrays, of steps × images × ..., over and over."""

    @abc.abstractmethod
    def without_input_cost(self, batches: Batches) -> Batches:
        """Returns the next of `batches` over and over, at no cost."""

    @abc.abstractmethod
    def profiling(self, folder: str) -> contextlib.AbstractContextManager[object]:
        """Returns a context that writes a profiler trace into a folder."""
