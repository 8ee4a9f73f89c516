"""The inputs and the result of one training, and the parts of it that need no TensorFlow."""

import contextlib
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from shardline import storage
from shardline.base import progress
from shardline.base.errors import ShardlineError, first_line
from shardline.datasets.dataset import Dataset
from shardline.datasets.decision_log import Decisions
from shardline.heads import choosing, linear, names_prior, warm_start
from shardline.heads.linear import Solved
from shardline.heads.loss import Loss
from shardline.heads.warm_start import WarmStart
from shardline.inference import class_texts
from shardline.recipes import backbones, normal_class
from shardline.recipes import recipe as recipes
from shardline.records import keys
from shardline.records.features import TEXT_ALIGNED, FeatureLayout
from shardline.records.models import Epoch, PhaseName, Recipe, ResizeMode, Training
from shardline.registry.features import Features, Vectors
from shardline.registry.models import Model
from shardline.settings import Model as ModelSettings
from shardline.settings import Settings
from shardline.table.columnar import Mask, Rows
from shardline.table.examples import Examples
from shardline.table.images import fold_hashes
from shardline.training.held_out import HeldOutFit

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Trained:
    """A trained model that is not stored yet, with the records of its training."""

    write: Callable[[Model, Path], dict[str, int]]
    """Writes the model's folder and, if new, its backbone. Returns the backbone's checksums."""
    training: Training
    layout: FeatureLayout
    features: str
    """The key of its features in float32."""
    feature_keys: list[str]
    """The keys of the feature stores that it may have been trained on, or that were made for it."""
    fitted: HeldOutFit
    history: dict[PhaseName, list[Epoch]] = field(default_factory=dict)
    unlabelled: Examples | None = None
    """The unlabelled images that it was trained on, besides the dataset's."""


@dataclass(frozen=True)
class TrainingPlan:
    """What is to be trained, and on which images."""

    dataset: Dataset
    settings: Settings
    recipe: Recipe
    key: str
    """The key of this training, by which a later attempt finds its checkpoints."""
    parent: Model | None = None
    """The model to begin from."""
    is_afresh: bool = False
    """Whether to fit the heads from scratch, with no warm start from an earlier run."""

    @property
    def backbone_version(self) -> str:
        """The version of the initial backbone: the parent model's, or empty without a parent."""
        return self.parent.card.backbone if self.parent else ""

    @property
    def classes(self) -> list[str]:
        """The classes that the model answers with."""
        return normal_class.model_classes(self.dataset.classes, self.recipe.normal_class)

    @property
    def resize_mode(self) -> ResizeMode:
        """How an image is resized to the model's input."""
        return self.recipe.resize_mode(self.dataset.preprocessing)

    @property
    def network_settings(self) -> ModelSettings:
        """The model settings that the network is built from."""
        model = self.settings.model
        return model.student() if self.recipe.mode == "taught" else model.named(self.recipe.model)

    @property
    def loss(self) -> Loss:
        """The loss that the heads are fitted and calibrated with."""
        weights = recipes.class_weights(self.dataset, self.recipe.class_weights)
        is_halfway = self.recipe.class_weights == "auto"
        return Loss(self.dataset.task, weights, self.recipe.label_smoothing, is_halfway)

    def features_key(self, precision: str, version: str = "") -> str:
        """Returns the key of the features in this precision, by default of the initial backbone."""
        version = version or self.backbone_version
        return keys.of_features(self.recipe, version, self.dataset.preprocessing, precision)

    def solve(self, features: Features, chosen: Mask, earlier: WarmStart | None = None) -> Solved:
        """Fits heads to the chosen images, and returns the best ensemble."""
        progress.begin("solve")
        images, classes = features.images.take(chosen), len(self.dataset.classes)
        rows, targets = np.flatnonzero(chosen), self.dataset.targets(images)
        problem = linear.problem_for(features.vectors, rows, targets, fold_hashes(images), classes)
        layout, seed = features.store.layout, self.recipe.seed
        own = [head for backbone in backbones.of_name(self.recipe.model) for head in backbone.heads]
        solved = choosing.choose_heads(
            problem, layout, features.for_heads, self.loss, seed, earlier, own
        )
        if TEXT_ALIGNED not in layout.names or (texts := self._class_texts) is None:
            return solved

        def text_aligned(rows: Rows) -> Vectors:
            chunks = np.array_split(ascending := np.sort(rows), len(rows) // _ROWS_AT_ONCE + 1)
            parts = [
                layout.split(features.for_heads(chunk))[TEXT_ALIGNED].copy() for chunk in chunks
            ]
            return np.concatenate(parts)[np.searchsorted(ascending, rows)]

        return names_prior.with_names(solved, problem, texts, text_aligned, self.loss)

    @cached_property
    def _class_texts(self) -> Vectors | None:
        """The classes' text embeddings; None if they would not be worth their large download."""
        dataset = self.dataset
        if not (recipes.has_few_labels(dataset) or self.recipe.descriptions):
            return None
        project = Decisions(dataset.root, with_feedback=False).project
        descriptions = (project.descriptions if project else {}) | (self.recipe.descriptions or {})
        if not class_texts.are_words(words := class_texts.words_for(dataset.classes, descriptions)):
            return None
        try:
            return class_texts.embed(self.network_settings, words, dataset.root)
        except ShardlineError as error:
            progress.say(f"{'Note':<10}The class names are not used. {first_line(error)}")
            return None

    def solve_from_last_run(self, features: Features) -> Solved:
        """Fits heads to all images, with a warm start from the last run if that applies.

        The root caches one warm start. Its file begins with a key of the features, classes and loss
        settings that it is valid for.
        """
        recipe, file = self.recipe, storage.join(self.dataset.root, warm_start.FILE)
        code = filter(None, [recipe.code])
        loss_settings = (
            self.dataset.task.name,
            recipe.class_weights,
            recipe.label_smoothing,
            recipe.seed,
        )
        key, earlier = (
            keys.digest(features.store.key, self.dataset.classes, loss_settings, *code).encode(),
            None,
        )
        with contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            if not self.is_afresh and (data := storage.read(file)).startswith(key):
                earlier = WarmStart.decode(data.removeprefix(key), features.store.layout)
        solved = self.solve(features, np.ones(len(features.images), bool), earlier)
        storage.write(file, key + solved.warm_start.encode())
        return solved
