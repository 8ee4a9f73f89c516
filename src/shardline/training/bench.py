"""Measures the throughput of the user's input pipeline and training step, apart and together."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from shardline.records.datasets import Shard
from shardline.training import feed as feeds
from shardline.training import fit as fitting
from shardline.training.fit import Pacer
from shardline.training.step import Step
from shardline.training.streams import Feed, Order
from shardline.training.trainer import Trainer

_SAMPLE = 2048
"""The images to cache: few, so that filling is quick. A cache's size does not affect its speed."""


class Trial(NamedTuple):
    """A combination of the settings that affect speed but not the result."""

    cache: str
    parallelism: int
    steps_per_execution: int


class ThroughputBench:
    """Benchmarks a trainer's input pipeline and step. All rates are in images per second."""

    def __init__(self, trainer: Trainer, seconds: float) -> None:
        self._trainer, self._seconds = trainer, seconds
        self._batch, recipe, devices = trainer.recipe.batch_size, trainer.recipe, trainer.devices
        self._augment = "none" if recipe.mode == "frozen" else recipe.augment
        with trainer.pretrained_weights() as weights, devices.scope():
            network = trainer.blueprint.build(weights, devices.policy)
        if recipe.mode == "frozen":  # Images then pass through the backbone only forwards.
            network.backbone.trainable = False
        self._loop = devices.compile(Step(network.whole, trainer.objective(10**6)))
        self.steps_per_epoch = trainer.dataset.count("train") // self._batch

    def _shards(self, cache: str) -> list[Shard]:
        shards = self._trainer.dataset.shards("train")
        share = max(_SAMPLE, 2 * self._batch) / sum(shard.records for shard in shards)
        if cache == "none" or share >= 1:
            return shards
        return [
            s.replace(records=1 + int(share * s.records), bytes=int(share * s.bytes))
            for s in shards
        ]

    def _feed(self, cache: str, parallelism: int, augment: str) -> Feed:
        options = feeds.Options(cache, augment, parallelism, resize_mode=self._trainer.resize_mode)
        feed = feeds.image_feed(self._trainer.dataset, self._shards(cache), options)
        if cache != "none":  # The first epoch fills it; the later ones are what counts.
            feed.stream.in_order().reduce(0, lambda count, _: count + 1)
        return feed

    def _rate(self, work: Callable[[], int]) -> float:
        """Returns the images per second of `work`, which returns how many images it processed.

        The first call is a warm-up, and is not timed.
        """
        work()
        started, count = time.monotonic(), 0
        while (elapsed := time.monotonic() - started) < self._seconds:
            count += work()
        return count / elapsed

    def _drain(self, batches: tf.data.Dataset) -> float:
        iterator = iter(batches)
        return self._rate(lambda: int(tf.nest.flatten(next(iterator))[-1].shape[0]))

    def reading(self) -> float:
        """Returns the rate of reading raw records."""
        return self._drain(self._feed("none", 0, "none").stream.records().repeat().batch(256))

    def feeding(self, cache: str, parallelism: int, augment: bool = True) -> float:
        """Returns the rate of the input pipeline alone, with no model."""
        feed = self._feed(cache, parallelism, self._augment if augment else "none")
        return self._drain(
            feed.epochs(
                Order(0, range(1), self._batch, feed.stream.count // self._batch), self._batch
            )
        )

    def _batches(self, trial: Trial) -> Any:
        feed = self._feed(trial.cache, trial.parallelism, self._augment)
        inputs = fitting.Inputs(lambda *_: feed, feed.stream.count, 0, self._batch, 0, lanes=1)
        return inputs.training(self._trainer.devices, trial.steps_per_execution)

    def _call(self, batches: Any, steps: int) -> int:
        self._loop.train(batches, steps)
        return steps * self._batch

    def automatic_steps(self, trial: Trial) -> int:
        """Returns the value that `steps_per_execution=auto` settles on."""
        pacer = Pacer("auto", self.steps_per_epoch)
        batches = self._batches(trial._replace(steps_per_execution=pacer.most))
        self._call(batches, 1)
        while not pacer.settled:
            started = time.monotonic()
            self._call(batches, pacer.steps)
            pacer.observe(pacer.steps, time.monotonic() - started)
        return pacer.steps

    def stepping(self, trial: Trial) -> float:
        """Returns the rate of the training step alone, on one batch that is already in memory."""
        ready = self._trainer.devices.without_input_cost(
            self._batches(trial._replace(cache="none"))
        )
        return self._rate(lambda: self._call(ready, trial.steps_per_execution))

    def training(self, trial: Trial) -> float:
        """Returns the rate of the input pipeline and the training step together."""
        batches = self._batches(trial)
        return self._rate(lambda: self._call(batches, trial.steps_per_execution))

    def trace(self, trial: Trial, folder: str) -> None:
        """Writes a profiler trace of a few calls."""
        batches = self._batches(trial)
        self._call(batches, 1)
        with self._trainer.devices.profiling(folder):
            for _ in range(3):
                self._call(batches, min(trial.steps_per_execution, 20))
