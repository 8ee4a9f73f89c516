"""Trains one model on one dataset: the head first where there is a backbone, then the rest."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shardline import storage
from shardline.base import cpu_process, progress
from shardline.exports import keras_model
from shardline.heads.ensemble import Ensemble
from shardline.heads.linear import MOST_HELD_OUT
from shardline.imaging.colour import Pixels
from shardline.inference.extractor import Extractor
from shardline.nn import networks, variables
from shardline.nn.blueprint import Blueprint, weights_of
from shardline.nn.networks import LocalWeights, Network
from shardline.records import keys
from shardline.records.datasets import Shard, Split
from shardline.records.models import (
    DistillationSummary,
    Epoch,
    FineTuning,
    Hardware,
    PhaseName,
    ResizeMode,
    SolvedHead,
    Training,
)
from shardline.registry import models
from shardline.registry.features import Features
from shardline.registry.models import Model
from shardline.table.examples import Examples
from shardline.training import feed as feeds
from shardline.training import fit as fitting
from shardline.training import frozen, held_out, model_files
from shardline.training.checkpoints import Checkpoints
from shardline.training.engine import Devices
from shardline.training.features import Extraction
from shardline.training.fit import Fit, Inputs, Phase, explaining_errors
from shardline.training.plan import Trained, TrainingPlan
from shardline.training.step import Objective, Step, objective_for
from shardline.training.streams import Feed


@dataclass
class Learnt:
    """The results that training collects as it goes. A part that did not run leaves its default."""

    feature_keys: list[str] = field(default_factory=list)
    frozen_features: Features | None = None
    extractor: Extractor | None = None
    """The LiteRT extractor of the backbone that gave the latest features."""
    solved_head: SolvedHead | None = None
    """The head that fine-tuning began with, if fine-tuning was kept."""
    frozen_fit: frozen.FrozenFit | None = None
    """Set if the backbone stays frozen."""
    fit: Fit | None = None
    fine_tuning: FineTuning | None = None
    distillation: DistillationSummary | None = None
    unlabelled: Examples | None = None


@dataclass(frozen=True, kw_only=True)
class Trainer(TrainingPlan):
    """Carries out a training plan on some devices."""

    devices: Devices

    @contextlib.contextmanager
    def pretrained_weights(self) -> Iterator[LocalWeights]:
        """Yields local copies of the backbones' weights."""
        root, model = self.dataset.root, self.network_settings
        if self.devices.cluster.is_chief:
            networks.fetch_weights(root, model)
        self.devices.wait_for_all_hosts()  # The others use the chief's copy.
        with networks.local_copies(networks.fetch_weights(root, model)) as local:
            yield local

    @property
    def blueprint(self) -> Blueprint:
        """What the network is built from."""
        shape = self.resize_mode.side, len(self.classes), self.recipe.has_all_patches
        return Blueprint(self.dataset.root, self.network_settings, *shape, self.recipe.seed)

    def train(self) -> Trained:
        """Trains the model, resuming from the newest checkpoint if there is one."""
        devices, done = self.devices, Learnt()
        with self.pretrained_weights() as weights, explaining_errors(self.dataset.root):
            with devices.scope():
                built = self.blueprint.build(weights, devices.policy)
            if self.recipe.mode == "scratch" and devices.engine == "jax":
                # The engines draw different numbers from one seed, but should start alike.
                variables.assign(
                    built.whole.weights, cpu_process.call(self.blueprint.initial_weights)
                )
            if self.parent and built.backbone:  # Its head is solved anew.
                parent_weights = keras_model.network(self.parent).backbone.weights
                variables.assign(built.backbone.weights, variables.read(parent_weights))
            elif self.parent:
                _copy_parent_weights(
                    self.parent,
                    built.whole,
                    self.dataset.classes,
                    lambda classes: (
                        self.blueprint._replace(classes=classes).build((), "float32").whole
                    ),
                )
            built = self.learn(built, done)
            if done.frozen_fit:
                key, fitted = self.features_key("float32"), done.frozen_fit.fitted
            else:
                computed, key = self._own_features(built, done)
                answers = held_out.on_validation(built.halves(self.resize_mode.side)[1], computed)
                fitted = held_out.fit(
                    self.dataset,
                    self.recipe,
                    computed,
                    answers,
                    self.settings.review.precision,
                    is_frozen=False,
                )
        history: dict[PhaseName, list[Epoch]] = {}
        if done.fit:
            history["model"] = list(done.fit.position.history)
        converted = done.extractor.content if done.extractor else None

        def write(model: Model, folder: Path) -> dict[str, int]:
            is_as_stored = devices.engine == "tensorflow" and devices.hardware == Hardware()
            network = (
                (lambda: built)
                if is_as_stored
                else partial(self.blueprint.with_weights, *weights_of(built))
            )
            rest = fitted.distance_model, self.integer_sample(), converted, folder
            return cpu_process.with_tensorflow(model_files.write_trained, model, network, *rest)

        summary = self._summary(done, fitted)
        return Trained(
            write, summary, built.layout, key, done.feature_keys, fitted, history, done.unlabelled
        )

    def learn(self, built: Network, done: Learnt) -> Network:
        """Returns the network `built` after training it, and records other results in `done`."""
        if self.recipe.mode != "scratch":
            return self._solve_and_fine_tune(built, done)
        done.fit = self._fit_to_labels(built)
        return built

    def integer_sample(self) -> list[Pixels]:
        """Returns the images that calibrate an integer backbone; none if the model gets none."""
        return []

    def _summary(self, done: Learnt, fitted: held_out.HeldOutFit) -> Training:
        tuning = done.fine_tuning
        if done.frozen_fit:
            summary = done.frozen_fit.training.replace(fine_tuning=tuning)
        else:
            summary = Training(
                batch_size=self.recipe.batch_size,
                mode=self.recipe.mode,
                accelerator=self.devices.kind,
                replicas=self.devices.hardware.replicas,
                validation_accuracy=None,
                tensorboard=f"tensorboard/{self.key}",
                solved_head=done.solved_head,
                fine_tuning=tuning,
                distillation=done.distillation,
                validation=fitted.validation,
            )
            if computed := done.frozen_features:
                runtime = self._runtime_name(done.extractor)
                summary = summary.replace(embedded=computed.embedded, backbone_runtime=runtime)
        summary = summary.replace(engine=self.devices.engine)
        if not done.fit:
            return summary
        position = done.fit.position
        images_seen = position.timed_steps * self.recipe.batch_size
        accuracy = position.history[position.best_epoch - 1].validation_accuracy
        return summary.replace(
            steps=position.step,
            resumed_from_step=done.fit.resumed_from_step,
            epochs=len(position.history),
            best_epoch=position.best_epoch,
            steps_per_execution=done.fit.pacer.steps,
            images_per_second=round(images_seen / position.seconds, 1) if images_seen else 0.0,
            input_bound=done.fit.input_bound,
            validation_accuracy=tuning.frozen_accuracy if tuning and not tuning.kept else accuracy,
        )

    def _own_features(self, built: Network, done: Learnt) -> tuple[Features, str]:
        """Returns the features of a backbone that training has changed, and their float32 key.

        Two attempts at one training may end with different weights, so the key comes from the
        weights themselves.
        """
        backbone, _ = built.halves(self.resize_mode.side)
        version = keys.of_weights(variables.read(backbone.weights))
        stored, exact = (self.features_key(p, version) for p in (self.devices.policy, "float32"))
        done.feature_keys.append(stored)
        extraction = replace(self.extraction, fitting_batch=self.recipe.batch_size)
        done.extractor = extraction.extractor(built, stored)
        return extraction.features(built, stored, extractor=done.extractor), exact

    @property
    def extraction(self) -> Extraction:
        """The `Extraction` that runs the dataset's images through the network."""
        return Extraction(
            self.dataset, self.resize_mode, self.devices, self.settings, self._threads
        )

    def _solve_and_fine_tune(self, built: Network, done: Learnt) -> Network:
        """Fits heads to the frozen backbone, and fine-tunes it if the recipe says so.

        Fine-tuning is kept only if it beats the frozen backbone on the validation images.
        """
        done.feature_keys.append(key := self.features_key(self.devices.policy))
        done.extractor = self.extraction.extractor(built, key)
        computed = self.extraction.features(built, key, extractor=done.extractor)
        done.frozen_features = computed
        is_validation = computed.images.where("split", "validation")
        if self.recipe.mode == "fine_tune" and not is_validation.any():
            progress.say(
                "There are no validation images to judge fine-tuning by, so it is left out."
            )
        elif self.recipe.mode == "fine_tune":
            rows, loss = np.flatnonzero(is_validation)[:MOST_HELD_OUT], self.loss
            judged = computed.images.take(rows)
            labels = self.dataset.targets(judged)
            start = self.solve(computed, ~is_validation)
            built = self._with_head(built, start.head)
            untuned = loss.calibrate(held_out.logits_of(built.head, computed.whole(rows)), labels)
            before = variables.read(built.backbone.weights)
            done.fit = self._fit_to_labels(built)
            tuned = loss.calibrate(self.extraction.outputs(built.whole, judged), labels)
            # Accuracy would let common classes outvote the user's weights, and ignores ranking.
            kept = (
                tuned.loss < untuned.loss
                if loss.class_weights or loss.task.is_scored_by_ranking
                else tuned.accuracy > untuned.accuracy
            )
            # The hosts must agree, even if rounding has made their figures differ.
            kept = not self.devices.maximum_over_hosts(float(not kept))[0]
            done.fine_tuning = FineTuning(
                kept=kept, accuracy=tuned.accuracy, frozen_accuracy=untuned.accuracy
            )
            if kept:
                done.solved_head = start.summary
                head = built.ensemble()
                return self._with_head(built, head.scaled(1 / tuned.temperature, tuned.offsets))
            variables.assign(built.backbone.weights, before)
        runtime, devices = self._runtime_name(done.extractor), self.devices
        done.frozen_fit = frozen.fit(
            self, computed, devices.hardware, runtime, devices.cluster.hosts
        )
        return self._with_head(built, done.frozen_fit.heads)

    def _with_head(self, built: Network, head: Ensemble) -> Network:
        with self.devices.scope():
            return networks.with_head(built.backbone, head)

    @property
    def _threads(self) -> int:
        return 0 if self.settings.train.parallelism == "auto" else self.settings.train.parallelism

    def image_inputs(
        self,
        only: Sequence[str] = (),
        extra: Sequence[Shard] = (),
        resize_mode: ResizeMode | None = None,
    ) -> Inputs:
        """Returns the training and validation inputs. Training images are augmented.

        The arguments affect only training: `only` selects images by id, `extra` adds shards, and
        `resize_mode` replaces the model's own.
        """

        def feed(split: Split, host: int, hosts: int) -> Feed:
            shards = self.dataset.shards(split)
            options = feeds.Options(
                self.settings.train.cache, "none", self._threads, host, hosts, self.resize_mode
            )
            if split == "train":
                shards += extra
                seen = resize_mode or self.resize_mode
                options = replace(options, augment=self.recipe.augment, only=only, resize_mode=seen)
            return feeds.image_feed(self.dataset, shards, options)

        counts = len(only) or self.dataset.count("train"), self.dataset.count("validation")
        inputs = Inputs(feed, *counts, self.recipe.batch_size, self.recipe.seed)
        return replace(inputs, lanes=1) if only else inputs

    def objective(self, steps: int) -> Objective:
        """Returns the objective for a training of this number of steps."""
        return objective_for(self.dataset.task, self.recipe, steps, self.loss.class_weights)

    def _fit_to_labels(self, built: Network) -> Fit:
        inputs = self.image_inputs()
        objective = self.objective(self.recipe.epochs * inputs.steps_per_epoch)
        return self.fit("Train model", Step(built.whole, objective), inputs)

    def fit(self, title: str, step: Step, inputs: Inputs) -> Fit:
        """Runs a step for the recipe's epochs, from its newest checkpoint."""
        root, writes = self.dataset.root, self.devices.cluster.is_chief

        def after_epoch(history: Sequence[Epoch]) -> None:
            if writes:
                fitting.write_tensorboard_events(
                    storage.join(root, "tensorboard", self.key, "model"), history
                )

        checkpoints = Checkpoints(root, f"checkpoints/{self.key}/model", writes)
        # A pretrained network's loss rises with its confidence, which is calibrated afterwards.
        keeps_last = self.recipe.mode != "scratch" and not self.recipe.patience
        loop = self.devices.compile(step)
        phase = Phase(title, loop, inputs, self.recipe.epochs, checkpoints, after_epoch, keeps_last)
        fitted = Fit(phase, self.devices, self.settings.train)
        fitted.run()
        return fitted

    def _runtime_name(self, extractor: Extractor | None) -> str:
        return "LiteRT" if extractor else {"jax": "JAX"}.get(self.devices.engine, "TensorFlow")


def _copy_parent_weights(
    parent: models.Model, child: Any, classes: list[str], build: Callable[[int], Any]
) -> None:
    """Copies the parent's weights into `child`. Weights of new classes keep their initial values.

    `build` makes the same network for a given number of classes.
    """
    arrays = variables.read(keras_model.network(parent).whole.weights)
    if classes != parent.classes:
        # In any model, the per-class weights are those whose shape changes with one more class.
        wider, fresh = build(len(parent.classes) + 1).weights, variables.read(child.weights)
        before = {name: number for number, name in enumerate(parent.classes)}
        kept = [number for number, name in enumerate(classes) if name in before]
        for at, (array, other) in enumerate(zip(arrays, wider, strict=True)):
            axes = [axis for axis, size in enumerate(array.shape) if size != other.shape[axis]]
            if axes:
                arrays[at] = fresh[at]
            if len(axes) == 1 and array.shape[axes[0]] == len(parent.classes):
                rows = array.swapaxes(0, axes[0])[[before[classes[number]] for number in kept]]
                arrays[at].swapaxes(0, axes[0])[kept] = rows
    variables.assign(child.weights, arrays)
