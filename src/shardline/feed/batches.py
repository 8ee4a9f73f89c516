"""Batches of `(inputs, labels)` from a stream: for training, for validation, or one plain pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from shardline import machine
from shardline.feed.stream import Stream, as_written, with_draws
from shardline.tasks.task import PADDING


@dataclass(frozen=True)
class Feed:
    """A stream, and how its elements become examples."""

    stream: Stream
    plain: Callable[..., Any] | None
    """From an element to an example; None if it is one already."""
    augmented: Callable[[Any, Any], Any] | None
    """From an element and its random bits to an example; None for no augmentation."""
    example_bytes: int
    parallelism: int = 1

    def _map(
        self, elements: tf.data.Dataset, function: Callable[..., Any] | None
    ) -> tf.data.Dataset:
        if function is None:
            return elements
        return elements.map(as_written(function), self.parallelism, deterministic=True)

    def _shuffled(self, seed: Any, fresh: bool = False) -> tf.data.Dataset:
        elements = self.stream.shuffled(seed)
        return with_draws(elements, seed, fresh) if self.augmented else elements

    def _finish(self, batches: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        options = tf.data.Options()
        # The stream is this host's share already.
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        budget = min(256 << 20, machine.memory_bytes() // 32)
        options.autotune.ram_budget = budget
        ahead = max(2, min(32, budget // (batch_size * self.example_bytes)))
        return batches.prefetch(ahead).with_options(options)

    def in_order(self, batch_size: int) -> tf.data.Dataset:
        """Every example once. The last batch may be short."""
        examples = self._map(self.stream.in_order(), self.plain)
        return self._finish(examples.batch(batch_size), batch_size)

    def padded(self, batch_size: int, batches: int) -> tf.data.Dataset:
        """Every example once, then blanks, in so many full batches, for ever."""
        examples = self._map(self.stream.in_order(), self.plain)
        inputs, targets = examples.element_spec
        blank = tf.data.Dataset.from_tensors(
            (tf.zeros(inputs.shape, inputs.dtype), tf.fill(targets.shape, PADDING))
        )
        filled = examples.concatenate(blank.repeat(batches * batch_size - self.stream.count))
        return self._finish(filled.batch(batch_size, drop_remainder=True).repeat(), batch_size)

    def one_epoch(self, batch_size: int, batches: int, seed: int | None) -> tf.data.Dataset:
        """So many full batches, in a new order and with new crops on each pass."""
        elements = self._shuffled(seed, fresh=True)
        if batches < self.stream.count // batch_size:  # Another host has a batch fewer.
            elements = elements.take(batches * batch_size)
        examples = self._map(elements, self.augmented or self.plain)
        return self._finish(examples.batch(batch_size, drop_remainder=True), batch_size)

    def epochs(self, batch_size: int, batches: int, seed: int, first_batch: int) -> tf.data.Dataset:
        """Endless epochs of so many batches, from `first_batch` on.

        A batch depends only on the seed and its number, so a resumed run sees what an unbroken
        one would have.
        """

        @as_written
        def shuffled(epoch: Any) -> tf.data.Dataset:
            return self._shuffled(seed * 1_000_003 + epoch + 1).take(batches * batch_size)

        epoch, done = divmod(first_batch, batches)
        elements = tf.data.Dataset.counter(epoch).flat_map(shuffled).skip(done * batch_size)
        examples = self._map(elements, self.augmented or self.plain)
        return self._finish(examples.batch(batch_size, drop_remainder=True), batch_size)
