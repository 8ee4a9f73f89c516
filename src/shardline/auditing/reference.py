"""What a model's own images are like, as a standard for new ones."""

from dataclasses import dataclass

import numpy as np

from shardline import progress
from shardline.auditing import embeddings
from shardline.auditing.drift import FEWEST_IMAGES, Sample
from shardline.datasets import dataset as datasets
from shardline.errors import InputError
from shardline.models import novelty
from shardline.models.novelty import Spread
from shardline.registry.features import Vectors
from shardline.registry.models import Model
from shardline.serving.runtime import InHalves
from shardline.sources.examples import Examples
from shardline.tasks.task import Marks

MOST_IMAGES = 2000
"""On either side. More would find differences too small to matter."""


@dataclass(frozen=True)
class Reference:
    """The spread of some training images, and a sample of other images."""

    runtime: InHalves
    spread: Spread
    sample: Sample

    def sample_of(self, vectors: Vectors) -> Sample:
        """For new images' features."""
        return Sample(vectors, self.spread.distances(vectors), _predicted(self.runtime, vectors))


def of(model: Model, runtime: InHalves) -> Reference:
    """A model answers otherwise for images that it was fitted to, so those are no standard."""
    dataset, training = datasets.find(model.root, model.card.dataset), model.card.training
    if dataset is None:
        raise InputError(
            f"The images of model {model.id} have been pruned. Name a newer one with --model."
        )
    trained_on = dataset.images("train").by_id()
    held_out = dataset.images("test", "validation")
    if training.solved_head and training.mode == "frozen":  # It learns from both other splits.
        held_out = dataset.images("test")
    compared = held_out
    if training.mode == "frozen":  # Its features have learnt nothing from any of them.
        trained_on, compared = (trained_on.take(np.arange(n, len(trained_on), 2)) for n in (0, 1))
    if len(compared) < FEWEST_IMAGES:
        raise InputError(
            f"Model {model.id} has only {len(compared)} images to compare with, and needs "
            f"{FEWEST_IMAGES}. Train one on more images, or with a higher data.test."
        )

    def exact(images: Examples) -> Vectors:
        chosen = _first(images, MOST_IMAGES)
        with progress.Bar("Reference", len(chosen)) as bar:
            return embeddings.exact(model, runtime, dataset, chosen, bar).vectors

    fitted = embeddings.complete(model, dataset, _first(trained_on, novelty.MOST_FITTED), 0)
    spread, vectors = Spread.fit(fitted.vectors), exact(compared)
    marks = _predicted(runtime, exact(held_out))
    return Reference(runtime, spread, Sample(vectors, spread.distances(vectors), marks))


def _first(images: Examples, most: int) -> Examples:
    """A random draw, since an id is a hash."""
    return images.by_id().take(np.arange(min(most, len(images))))


def _predicted(runtime: InHalves, vectors: Vectors) -> Marks:
    rows = [output.probabilities for output in runtime.from_features(vectors)]
    shape = len(rows), len(runtime.description.classes)
    return runtime.task.decided(np.array(rows, np.float32).reshape(shape))
