"""Runs gradient training: sizing the calls of the loop, validating, checkpointing and resuming."""

import contextlib
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from shardline import storage
from shardline.base import progress, signals
from shardline.base.errors import PermanentError, ShardlineError, repair_advice
from shardline.nn import variables
from shardline.nn.variables import Arrays
from shardline.records.datasets import Split
from shardline.records.models import Epoch, Position
from shardline.settings import Train
from shardline.storage import tfrecord
from shardline.training.checkpoints import Checkpoint, Checkpoints, DoesNotFit
from shardline.training.engine import Batches, Devices, Loop, Totals
from shardline.training.streams import Feed, Order

_CALL_SECONDS = 0.5
"""A call should be long enough to hide Python's overhead, and short enough to answer SIGTERM."""
_MOST_STEPS_PER_CALL = 4096

_LANES = 4
"""The number of parts of the training split that each give an equal share of every batch. A host
reads only its own parts, and the global batches are the same on 1, 2 or 4 hosts."""

_TAGS = {"loss", "accuracy", "validation_loss", "validation_accuracy"}


class Pacer:
    """Chooses the number of training steps per call of the loop.

    With `auto`, calls start at one step and grow until they take long enough. The number then stays
    fixed.
    """

    def __init__(self, setting: int | str, steps_per_epoch: int) -> None:
        self.settled = isinstance(setting, int)
        self.most = min(
            steps_per_epoch, setting if isinstance(setting, int) else _MOST_STEPS_PER_CALL
        )
        self.steps = setting if isinstance(setting, int) else 1

    def observe(self, steps: int, seconds: float) -> None:
        """Adjusts `steps` to the duration of a call. The call must not have included tracing."""
        if self.settled or steps < self.steps:
            return
        enough = max(1, min(self.most, round(_CALL_SECONDS * steps / max(seconds, 1e-9))))
        # A short call is mostly overhead and says little, so grow by stages and look again.
        self.settled = enough <= 1.5 * steps
        self.steps = min(enough, 8 * steps)


class Stopped(ShardlineError):
    """Raised when a signal has stopped training, after a checkpoint was saved."""


@dataclass(frozen=True)
class Inputs:
    """What a phase trains and validates on."""

    feed: Callable[[Split, int, int], Feed]
    """Returns the input pipeline, given a split, this host's number and the number of hosts."""
    train_count: int
    validation_count: int
    batch_size: int
    seed: int
    lanes: int = _LANES
    """1 if the parts might hold unequal numbers of usable images."""

    @property
    def steps_per_epoch(self) -> int:
        """The number of full batches in an epoch. Leftover images are skipped in that epoch."""
        return self.train_count // self.batch_size

    @property
    def validation_steps(self) -> int:
        """The number of validation batches. The last one is padded."""
        return math.ceil(self.validation_count / self.batch_size)

    def training(self, devices: Devices, most_steps: int, first_step: int = 0) -> Batches:
        """Returns the endless training batches from a step on, for calls of up to `most_steps`."""

        def of_host(host: int, hosts: int, size: int) -> tf.data.Dataset:
            lanes = math.gcd(self.lanes, self.batch_size)
            lanes = hosts if lanes % hosts else lanes
            own = range(host * lanes // hosts, (host + 1) * lanes // hosts)
            order = Order(self.seed, own, self.batch_size // lanes, self.steps_per_epoch)
            return self.feed("train", host, hosts).epochs(order, size, first_step)

        return devices.distribute(of_host, self.batch_size, most_steps)

    def validation(self, devices: Devices) -> Batches:
        """Returns the validation batches, over and over."""

        def of_host(host: int, hosts: int, size: int) -> tf.data.Dataset:
            count = self.validation_steps * self.batch_size // (hosts * size)
            return self.feed("validation", host, hosts).padded(size, count)

        return devices.distribute(of_host, self.batch_size, self.validation_steps)


@dataclass(frozen=True)
class Phase:
    """One phase of gradient training: its loop, inputs, length and checkpoints."""

    title: str
    loop: Loop
    inputs: Inputs
    epochs: int
    checkpoints: Checkpoints
    after_epoch: Callable[[Sequence[Epoch]], None]
    keeps_last: bool = False
    """True keeps the last epoch's weights. False keeps those with the lowest validation loss."""


class Fit:
    """Runs a phase from its newest checkpoint. The model ends with the kept epoch's weights."""

    def __init__(self, phase: Phase, devices: Devices, settings: Train) -> None:
        self._phase, self._devices, self._settings = phase, devices, settings
        self._loop, self._inputs = phase.loop, phase.inputs
        self._state = self._loop.state()
        self.pacer = Pacer(settings.steps_per_execution, self._inputs.steps_per_epoch)
        self.position, self._best = self._restore()
        self.resumed_from_step = self.position.step
        self.input_bound: float | None = None
        """The share of the step time that an infinitely fast input pipeline would have saved."""

    def _restore(self) -> tuple[Position, Arrays]:
        checkpoint = self._phase.checkpoints.newest()
        step = checkpoint.position.step if checkpoint else 0
        latest, negated_earliest = self._devices.maximum_over_hosts(step, -step)
        if latest != -negated_earliest:
            raise ShardlineError("The hosts see different checkpoints. They need one shared root.")
        if checkpoint is None:
            return Position(), []
        try:
            checkpoint.restore_into(self._state)
        except DoesNotFit as error:
            progress.say(
                f"{self._phase.title}: starting afresh, as the checkpoint does not fit: {error}."
            )
            self._devices.wait_for_all_hosts()
            self._phase.checkpoints.discard()
            return Position(), []
        progress.say(f"{self._phase.title}: resuming from step {step:,}.")
        return checkpoint.position, checkpoint.best

    def _is_over(self) -> bool:
        done, patience = len(self.position.history), self._settings.patience
        return done == self._phase.epochs or 0 < patience <= done - self.position.best_epoch

    def run(self) -> None:
        """Trains for the epochs that are left, if any."""
        if not self._is_over():
            try:
                self._train()
            finally:
                self._phase.checkpoints.wait()
        variables.assign(self._loop.step.model.variables, self._best)

    def _train(self) -> None:
        inputs, loop = self._inputs, self._loop
        per_epoch = inputs.steps_per_epoch
        batches = inputs.training(self._devices, self.pacer.most, self.position.step)
        held_out = inputs.validation(self._devices) if inputs.validation_count else None
        total = (self._phase.epochs * per_epoch - self.position.step) * inputs.batch_size
        saved_at = time.monotonic()
        stop = threading.Event()
        with signals.on_stop(stop.set), progress.Bar(self._phase.title, total) as bar:
            while not self._is_over():
                count = min(self.pacer.steps, per_epoch - self.position.step % per_epoch)
                started = time.monotonic()
                totals = loop.train(batches, count)
                now = time.monotonic()
                seconds, stopping, due = self._devices.maximum_over_hosts(
                    now - started, stop.is_set(), now - saved_at > self._settings.checkpoint_seconds
                )
                self._advance(count, totals, seconds)
                epoch_ends = self.position.step % per_epoch == 0
                saving = epoch_ends or due or stopping
                if saving:
                    loop.synchronise()
                bar.advance(
                    count * inputs.batch_size, self._end_epoch(held_out) if epoch_ends else ""
                )
                if saving:
                    self._phase.checkpoints.save(
                        Checkpoint(
                            self.position,
                            list(self._state),
                            variables.read(self._state.values()),
                            self._best,
                        )
                    )
                    saved_at = time.monotonic()
                if stopping:
                    raise Stopped(
                        f"Training was stopped, with a checkpoint at step {self.position.step:,}."
                    )
        if self.position.timed_steps:
            self._measure_input_bound(batches)

    def _measure_input_bound(self, batches: Batches) -> None:
        """Sets `input_bound` by timing a few steps on one in-memory batch, and undoes the steps."""
        position, loop = self.position, self._loop
        step_seconds = self._devices.maximum_over_hosts(position.seconds / position.timed_steps)[0]
        count = max(1, min(self.pacer.steps, self._inputs.steps_per_epoch, int(0.5 / step_seconds)))
        before = variables.read(self._state.values())
        ready = self._devices.without_input_cost(batches)
        loop.train(ready, 1)
        started = time.monotonic()
        loop.train(ready, count)
        alone = (time.monotonic() - started) / count
        variables.assign(self._state.values(), before)
        self.input_bound = round(max(0.0, 1 - alone / step_seconds), 2)

    def _advance(self, count: int, totals: Totals, seconds: float) -> None:
        before = self.position
        sums = tuple(sum(pair) for pair in zip(before.totals, totals, strict=True))
        self.position = before.replace(step=before.step + count, totals=sums)
        if before.step > self.resumed_from_step:
            self.pacer.observe(count, seconds)
            self.position = self.position.replace(
                seconds=before.seconds + seconds, timed_steps=before.timed_steps + count
            )
        self._require_finite(totals.loss)

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise PermanentError(
                f"The loss became NaN or infinite by step {self.position.step:,}, so training "
                "stopped and no model was saved. Try a lower train.learning_rate."
            )

    def _end_epoch(self, held_out: Batches) -> str:
        """Validates, keeps the weights if they are the best so far, and returns a note."""
        position, loop = self.position, self._loop
        loss, correct, count = position.totals
        number = len(position.history) + 1
        epoch = Epoch(
            epoch=number, step=position.step, loss=loss / count, accuracy=correct / count, time=0
        )
        note, improved = f"epoch {number}/{self._phase.epochs}, loss {epoch.loss:.3f}", True
        if held_out is not None:
            loss, correct, count = loop.validate(held_out, self._inputs.validation_steps)
            self._require_finite(loss)
            epoch = epoch.replace(validation_loss=loss / count, validation_accuracy=correct / count)
            note += f", validation {correct / count:.1%}"
            is_lowest = all(loss / count < (past.validation_loss or 0) for past in position.history)
            improved = is_lowest or self._phase.keeps_last
        if improved:
            self._best = variables.read(loop.step.model.variables)
            self._require_finite(
                sum(float(np.sum(array, dtype=np.float64)) for array in self._best)
            )
        self.position = position.replace(
            history=(*position.history, epoch.replace(time=time.time())),
            best_epoch=number if improved else position.best_epoch,
            totals=(0.0, 0.0, 0.0),
        )
        self._phase.after_epoch(self.position.history)
        return note


def write_tensorboard_events(folder: str, history: Sequence[Epoch]) -> None:
    """Writes the history as TensorBoard events.

    The whole file is rewritten, so a resumed run shows no epoch twice.
    """
    events = [tf.compat.v1.Event(wall_time=history[0].time, file_version="brain.Event:2")]
    for epoch in history:
        events.append(tf.compat.v1.Event(wall_time=epoch.time, step=epoch.step))
        for tag, value in epoch.model_dump(include=_TAGS).items():
            events[-1].summary.value.add(tag=tag, simple_value=value)
    data = b"".join(tfrecord.frame(event.SerializeToString()) for event in events)
    storage.write(storage.join(folder, "events.out.tfevents.shardline"), data)


@contextlib.contextmanager
def explaining_errors(root: str) -> Iterator[None]:
    """Turns the engines' errors about memory and about the shards into Shardline's errors."""
    try:
        yield
    except (tf.errors.ResourceExhaustedError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):  # JAX's.
            raise
        raise PermanentError(
            "Training ran out of memory. Lower train.batch_size or data.image_size."
        ) from error
    except tf.errors.UnknownError as error:  # From the Python that reads s3:// for the feed.
        if cause := re.search(r"\[Errno \d+\] (.*)", error.message):
            raise ShardlineError(f"The shards could not be read: {cause[1]}") from error
        raise
    except (tf.errors.DataLossError, tf.errors.FailedPreconditionError) as error:
        if (
            isinstance(error, tf.errors.FailedPreconditionError)
            and "expected to contain" not in error.message
        ):
            raise
        raise ShardlineError(
            "The shards hold fewer whole records than the manifest promises.\n"
            + repair_advice(root)
        ) from error
