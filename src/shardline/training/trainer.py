"""Trains one model on one dataset: the head first where there is a backbone, then the rest."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from shardline import storage
from shardline.config import Settings
from shardline.data.dataset import Dataset
from shardline.errors import ShardlineError
from shardline.feed import features as feature_feed
from shardline.feed import images
from shardline.feed.batches import Feed
from shardline.registry.models import Model
from shardline.storage import documents
from shardline.storage.documents import Document
from shardline.training import backbones, features, fit, models, tensorboard, warm_start
from shardline.training.checkpoints import Checkpoints
from shardline.training.fit import Fit, Inputs, Phase
from shardline.training.loop import Loop, Objective
from shardline.training.recipe import Recipe
from shardline.training.strategies import Devices


@dataclass(frozen=True)
class Trainer:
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
        return str(self.parent.card["backbone"]) if self.parent else ""

    @contextlib.contextmanager
    def pretrained_weights(self) -> Iterator[Path | None]:
        root, model = self.dataset.root, self.settings.model
        if self.devices.cluster.is_chief:
            backbones.fetch(root, model)
        self.devices.largest(0)  # The other hosts wait for the chief's copy.
        path = backbones.fetch(root, model)
        with storage.local_copy(path) if path else contextlib.nullcontext() as local:
            yield local

    def build(self, weights: Path | None, policy: str, classes: int = 0) -> models.Network:
        size, classes = self.dataset.preprocessing.image_size, classes or len(self.dataset.classes)
        # tf.data cannot take a tensor for a seed while the global seed is 0.
        keras.utils.set_random_seed(self.recipe.seed + 1)
        return models.build(self.settings.model, weights, size, classes, policy)

    def train(self) -> tuple[Any, Document]:
        """Returns a float32 model outside any strategy, and what there is to say about it."""
        recipe, devices = self.recipe, self.devices
        with self.pretrained_weights() as weights, explaining_errors():
            with devices.strategy.scope():
                network = self.build(weights, devices.policy)
            if self.parent:
                warm_start.carry_over(
                    self.parent,
                    network.whole,
                    self.dataset.classes,
                    lambda classes: self.build(None, "float32", classes).whole,
                )
            fits = {}
            if recipe.mode != "scratch":
                frozen = recipe.mode == "frozen"
                epochs = recipe.epochs if frozen else recipe.head_epochs
                rate = recipe.learning_rate if frozen else recipe.head_learning_rate
                inputs = self.feature_inputs(network.backbone)
                fits["head"] = self._fit("head", network.head, inputs, epochs, rate)
            if recipe.mode != "frozen":
                inputs = self.image_inputs()
                fits["model"] = self._fit(
                    "model", network.whole, inputs, recipe.epochs, recipe.learning_rate
                )
            model = network.whole
            if devices.policy != "float32" or devices.hardware.replicas > 1:
                trained = fit.read(model.weights)
                model = self.build(weights, "float32").whole
                fit.assign(model.weights, trained)
        return model, self._summary(fits)

    @property
    def _parallelism(self) -> int:
        return 0 if self.settings.train.parallelism == "auto" else self.settings.train.parallelism

    def _inputs(self, feed: Callable[[str, int, int], Feed]) -> Inputs:
        counts = self.dataset.count("train"), self.dataset.count("validation")
        return Inputs(feed, *counts, self.recipe.batch_size, self.recipe.seed)

    def image_inputs(self) -> Inputs:
        def feed(split: str, host: int, hosts: int) -> Feed:
            augment = self.recipe.augment if split == "train" else "none"
            options = images.Options(
                self.settings.train.cache, augment, self._parallelism, host, hosts
            )
            return images.feed(self.dataset, self.dataset.shards(split), options)

        return self._inputs(feed)

    def feature_inputs(self, backbone: Any) -> Inputs:
        recipe = self.recipe
        key = documents.digest(
            recipe.model,
            recipe.weights,
            recipe.version,
            self.backbone_version,
            self.dataset.preprocessing.key,
            self.devices.policy,
        )
        pieces = features.compute(self.dataset, backbone, self.devices, key, self._parallelism)
        width = backbone.output_shape[-1]
        return self._inputs(lambda split, *host: feature_feed.feed(pieces[split], width, *host))

    def objective(self, steps: int, learning_rate: float) -> Objective:
        recipe, weights = self.recipe, []
        if recipe.class_weights == "balanced":
            counts = self.dataset.manifest["class_counts"]["train"]
            weights = [sum(counts) / (len(counts) * max(1, count)) for count in counts]
        return Objective.of(recipe, steps, learning_rate, tuple(weights))

    def _fit(self, name: str, model: Any, inputs: Inputs, epochs: int, rate: float) -> Fit:
        root, writes = self.dataset.root, self.devices.cluster.is_chief

        def after_epoch(history: list[Document]) -> None:
            if writes:
                tensorboard.write(storage.join(root, "tensorboard", self.key, name), history)

        phase = Phase(
            f"Train {name}",
            Loop(self.devices, model, self.objective(epochs * inputs.steps_per_epoch, rate)),
            inputs,
            epochs,
            Checkpoints(storage.join(root, "checkpoints", self.key, name), writes),
            after_epoch,
        )
        fitted = Fit(phase, self.devices, self.settings.train)
        fitted.run()
        return fitted

    def _summary(self, fits: dict[str, Fit]) -> Document:
        last = list(fits.values())[-1]
        position = last.position
        images_seen = position.timed_steps * self.recipe.batch_size
        return {
            "steps": position.step,
            "head_steps": fits["head"].position.step if len(fits) == 2 else 0,
            "resumed_from_step": last.resumed_from_step,
            "epochs": len(position.history),
            "best_epoch": position.best_epoch,
            "batch_size": self.recipe.batch_size,
            "mode": self.recipe.mode,
            "accelerator": self.devices.kind,
            "replicas": self.devices.hardware.replicas,
            "steps_per_execution": last.pacer.steps,
            "images_per_second": round(images_seen / position.seconds, 1) if images_seen else 0.0,
            "input_bound": last.input_bound,
            "validation_accuracy": position.history[position.best_epoch - 1].get(
                "validation_accuracy"
            ),
            "tensorboard": f"tensorboard/{self.key}",
            "history": {name: fitted.position.history for name, fitted in fits.items()},
        }


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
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
            "The shards hold fewer whole records than the manifest promises. "
            "`shardline verify` names the damaged ones."
        ) from error
