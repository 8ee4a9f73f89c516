"""Trains one model on one dataset: the head first where there is a backbone, then the rest."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from shardline import keys, storage
from shardline.datasets.dataset import Dataset
from shardline.errors import ShardlineError, repair_advice
from shardline.feed import features as feature_feed
from shardline.feed import images
from shardline.feed.batches import Feed
from shardline.models import backbones, network
from shardline.models.network import Network
from shardline.records.datasets import Split
from shardline.records.models import Epoch, PhaseName, Recipe, Training
from shardline.registry.models import Model
from shardline.settings import Settings
from shardline.training import features, tensorboard, variables, warm_start
from shardline.training.checkpoints import Checkpoints
from shardline.training.features import Features
from shardline.training.fit import Fit, Inputs, Phase
from shardline.training.loop import Loop, Objective
from shardline.training.strategies import Devices


@dataclass(frozen=True)
class Trained:
    """A float32 network outside any strategy, and what there is to say about it."""

    network: Network
    training: Training
    history: dict[PhaseName, list[Epoch]]


@dataclass(frozen=True)
class Trainer:
    """One training: what it learns from, how, and on what."""

    dataset: Dataset
    settings: Settings
    recipe: Recipe
    devices: Devices
    key: str
    """Names this training, so that a later attempt finds its checkpoints."""
    parent: Model | None = None
    """The model to begin from."""

    @property
    def backbone_version(self) -> str:
        """Names the training that last changed the backbone that this one begins with."""
        return self.parent.card.backbone if self.parent else ""

    def features_key(self, policy: str) -> str:
        """Of the backbone that it begins with, computed under this dtype policy."""
        return keys.of_features(
            self.recipe, self.backbone_version, self.dataset.preprocessing, policy
        )

    @contextlib.contextmanager
    def pretrained_weights(self) -> Iterator[Path | None]:
        """A local copy, or None for a model that has none."""
        root, model = self.dataset.root, self.settings.model
        if self.devices.cluster.is_chief:
            backbones.fetch(root, model)
        self.devices.wait_for_all_hosts()  # The others use the chief's copy.
        path = backbones.fetch(root, model)
        with storage.local_copy(path) if path else contextlib.nullcontext() as local:
            yield local

    def build(self, weights: Path | None, policy: str, classes: int = 0) -> Network:
        """The seeded network, for the dataset's classes unless given another number."""
        size, classes = self.dataset.preprocessing.image_size, classes or len(self.dataset.classes)
        # tf.data cannot take a tensor for a seed while the global seed is 0.
        keras.utils.set_random_seed(self.recipe.seed + 1)
        return network.build(self.settings.model, weights, size, classes, policy)

    def train(self) -> Trained:
        """Runs every phase, each from its newest checkpoint."""
        recipe, devices = self.recipe, self.devices
        with self.pretrained_weights() as weights, explaining_errors(self.dataset.root):
            with devices.strategy.scope():
                built = self.build(weights, devices.policy)
            if self.parent:
                warm_start.carry_over(
                    self.parent,
                    built.whole,
                    self.dataset.classes,
                    lambda classes: self.build(None, "float32", classes).whole,
                )
            fits: dict[PhaseName, Fit] = {}
            embedded = 0
            if recipe.mode != "scratch":
                key = self.features_key(devices.policy)
                computed = features.compute(
                    self.dataset, built.backbone, devices, key, self._threads
                )
                fits["head"], embedded = self._fit_head(built.head, computed), computed.embedded
            if recipe.mode != "frozen":
                fits["model"] = self._fit(
                    "model", built.whole, self.image_inputs(), recipe.epochs, recipe.learning_rate
                )
            if devices.policy != "float32" or devices.hardware.replicas > 1:
                trained = variables.read(built.whole.weights)
                built = self.build(weights, "float32")
                variables.assign(built.whole.weights, trained)
        history = {name: list(fitted.position.history) for name, fitted in fits.items()}
        return Trained(built, self._summary(fits, embedded), history)

    @property
    def _threads(self) -> int:
        return 0 if self.settings.train.parallelism == "auto" else self.settings.train.parallelism

    def _inputs(self, feed: Callable[[Split, int, int], Feed]) -> Inputs:
        dataset, recipe = self.dataset, self.recipe
        counts = dataset.count("train"), dataset.count("validation")
        return Inputs(feed, *counts, recipe.batch_size, recipe.seed, dataset.task.padding)

    def image_inputs(self) -> Inputs:
        """The dataset's images, augmented for training."""

        def feed(split: Split, host: int, hosts: int) -> Feed:
            augment = self.recipe.augment if split == "train" else "none"
            options = images.Options(self.settings.train.cache, augment, self._threads, host, hosts)
            return images.feed(self.dataset, self.dataset.shards(split), options)

        return self._inputs(feed)

    def objective(self, steps: int, learning_rate: float) -> Objective:
        """For a phase of so many steps."""
        counts = self.dataset.manifest.class_counts["train"]
        return Objective.of(self.dataset.task, self.recipe, steps, learning_rate, counts)

    def _fit_head(self, head: Any, computed: Features) -> Fit:
        recipe, width = self.recipe, computed.vectors.shape[1]
        files = features.write_for_feed(
            computed, self.dataset, self.devices, f"checkpoints/{self.key}/features"
        )
        inputs = self._inputs(lambda split, *host: feature_feed.feed(files[split], width, *host))
        if recipe.mode == "frozen":
            return self._fit("head", head, inputs, recipe.epochs, recipe.learning_rate)
        return self._fit("head", head, inputs, recipe.head_epochs, recipe.head_learning_rate)

    def _fit(self, name: PhaseName, model: Any, inputs: Inputs, epochs: int, rate: float) -> Fit:
        root, writes = self.dataset.root, self.devices.cluster.is_chief

        def after_epoch(history: Sequence[Epoch]) -> None:
            if writes:
                tensorboard.write(storage.join(root, "tensorboard", self.key, name), history)

        phase = Phase(
            f"Train {name}",
            Loop(self.devices, model, self.objective(epochs * inputs.steps_per_epoch, rate)),
            inputs,
            epochs,
            Checkpoints(root, f"checkpoints/{self.key}/{name}", writes),
            after_epoch,
        )
        fitted = Fit(phase, self.devices, self.settings.train)
        fitted.run()
        return fitted

    def _summary(self, fits: dict[PhaseName, Fit], embedded: int) -> Training:
        last = list(fits.values())[-1]
        position = last.position
        images_seen = position.timed_steps * self.recipe.batch_size
        return Training(
            steps=position.step,
            head_steps=fits["head"].position.step if len(fits) == 2 else 0,
            resumed_from_step=last.resumed_from_step,
            epochs=len(position.history),
            best_epoch=position.best_epoch,
            batch_size=self.recipe.batch_size,
            mode=self.recipe.mode,
            accelerator=self.devices.kind,
            replicas=self.devices.hardware.replicas,
            steps_per_execution=last.pacer.steps,
            images_per_second=round(images_seen / position.seconds, 1) if images_seen else 0.0,
            input_bound=last.input_bound,
            validation_accuracy=position.history[position.best_epoch - 1].validation_accuracy,
            tensorboard=f"tensorboard/{self.key}",
            embedded=embedded,
        )


@contextlib.contextmanager
def explaining_errors(root: str) -> Iterator[None]:
    """Turns TensorFlow's errors about memory and about the shards into ours."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise ShardlineError(
            "Training ran out of memory. Lower train.batch_size or data.image_size."
        ) from error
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
