"""Runs a pretrained backbone with no trained model, and labels images from class names alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardline import tasks
from shardline.base import progress
from shardline.base.errors import InputError
from shardline.heads import class_names
from shardline.heads.class_names import NamesHead
from shardline.heads.ensemble import Ensemble
from shardline.inference import class_texts
from shardline.inference.extractor import Extractor
from shardline.inference.runtimes import LiteModel, Output
from shardline.recipes import recipe as recipes
from shardline.recipes import weights
from shardline.records import keys
from shardline.records.answers import Prediction
from shardline.records.datasets import Preprocessing
from shardline.records.features import POOLED, TEXT_ALIGNED
from shardline.records.models import Description, Hardware
from shardline.registry import models
from shardline.registry.features import Vectors
from shardline.serving import bulk, frozen_backbone
from shardline.serving.classifier import Classifier
from shardline.serving.inputs import threads_for
from shardline.settings import Model, Settings, catalog

_UNTESTED = "untested"
"""Why every answer from class names needs review."""


@dataclass(frozen=True)
class Pretrained:
    """The frozen backbone that the settings name, or else the one that knows words."""

    model: Model
    extractor: Extractor
    preprocessing: Preprocessing
    features_key: str
    """The key under which training would look for its features."""

    @classmethod
    def load(cls, settings: Settings) -> "Pretrained":
        """Loads it. Its weights stay in this machine's cache, so it needs no root."""
        if settings.data.multi_label is True:
            raise InputError(
                "Class names alone give one label per image. For data.multi_label=true, start from "
                "a label file."
            )
        model = settings.model.named(recipes.named_model(settings.model) or catalog.WITH_TEXT)
        if not (weights.is_path(model) or weights.origin(model).startswith("hf://")):
            raise InputError(f"{model.name} has no weights on the hub. Leave model.name out.")
        if not (weights.is_path(model) or weights.are_published("", model)):
            model = model.model_copy(update={"weights": weights.outside_root(model)})
        recipe = recipes.resolve(settings.model_copy(update={"model": model}), Hardware(), 1)
        preprocessing = Preprocessing.from_settings(settings.data)
        if not (converted := frozen_backbone.convert("", model, recipe.resize_mode(preprocessing))):
            raise InputError(f"LiteRT cannot run {model.name}. Leave model.name out.")
        key = keys.of_features(recipe, "", preprocessing, "float32")
        return cls(model, converted.extractor, preprocessing, key)

    def require_words(self) -> None:
        """Raises InputError unless it can compare images with words."""
        if TEXT_ALIGNED not in self.extractor.layout.names:
            raise InputError(
                f"{self.model.name} knows no words. Leave out model.name and model.weights, which "
                f"gives {catalog.WITH_TEXT}."
            )

    def names_head(self, texts: Sequence[str], root: str = "") -> NamesHead:
        """Returns the head whose logits say how well each text fits an image."""
        self.require_words()
        progress.begin("read the words")
        return NamesHead.from_texts(class_texts.embed(self.model, texts, root))

    def runtime(self, classes: Sequence[str] = ()) -> LiteModel:
        """Returns it as a model with an untrained head, all of whose answers need review."""
        layout = self.extractor.layout
        description = Description(
            model=self.model.name,
            task=tasks.SINGLE_LABEL.name,
            classes=list(classes),
            thresholds=None,
            preprocessing=self.preprocessing,
            resize_mode=self.extractor.resize_mode,
            least_confidence=None,
            most_distance=None,
            layout=layout,
        )
        zeros = np.zeros((layout.shapes[POOLED][0], len(classes)), np.float32)
        files = {models.HEAD_WEIGHTS_FILE: Ensemble(zeros, zeros[0]).encode()}
        return LiteModel(description, self.extractor, files)


def words_for(classes: Sequence[str], descriptions: dict[str, str]) -> list[str]:
    """Returns the words for each class. Raises InputError if no name is a word."""
    if not class_texts.are_words(words := class_texts.words_for(classes, descriptions)):
        raise InputError(
            "Those class names say nothing about the images. Describe them, as in "
            f"--set 'data.descriptions={{{classes[0]}: a rusty bolt}}'"
        )
    return words


def predict(
    files: list[str], classes: list[str], settings: Settings, top: int
) -> tuple[Description, Iterator[Prediction]]:
    """Labels each file with the class whose words fit it best. Also describes that model.

    The files are judged together, as `class_names.offsets` says.
    """
    words, backbone = words_for(classes, settings.data.descriptions), Pretrained.load(settings)
    head, runtime = backbone.names_head(words), backbone.runtime(classes)
    classifier, layout = Classifier(runtime), runtime.description.layout

    def logits_of(stored: bytes) -> Vectors:
        return np.asarray(head.logits(layout.split(runtime.features(stored)[None])[TEXT_ALIGNED]))

    with progress.Bar(bulk.BAR, len(files)) as bar:
        results = list(bar.track(classifier.each(logits_of, files, threads_for(files), False)))
    readable = [logits for _, logits in results if not isinstance(logits, str)]
    offsets = class_names.offsets(np.concatenate(readable)) if readable else 0

    def prediction(source: str, logits: Vectors | str) -> Prediction:
        if isinstance(logits, str):
            return classifier.prediction(source, logits)
        (probabilities,) = runtime.task.probabilities(logits + offsets)
        return classifier.prediction(source, Output(probabilities, _UNTESTED), top)

    return runtime.description, (prediction(*result) for result in results)
