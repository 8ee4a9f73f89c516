"""A model's answers on test images: a few numbers for each, never pixels or whole distributions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardline import progress
from shardline.data.entry import Entry
from shardline.evaluation.holdout import Holdout
from shardline.evaluation.served import Served


@dataclass(slots=True)
class Answer:
    image: Entry
    predicted: str
    confidence: float
    true_probability: float
    rank: int
    """Of the true class, from 1; 0 if the model does not know that class."""
    among: tuple[str, ...]
    """The prediction within each of the subsets of classes that were asked for."""

    @property
    def correct(self) -> bool:
        return self.predicted == self.image.label


def score(
    served: Served,
    holdout: Holdout,
    wanted: Mapping[str, Entry],
    subsets: Sequence[Sequence[str]] = (),
    title: str = "Evaluate",
) -> dict[str, Answer]:
    """By image id."""
    classes = served.model.classes
    numbers = {name: number for number, name in enumerate(classes)}
    columns = [np.array([numbers[name] for name in subset], int) for subset in subsets]
    answers = {}
    with progress.Bar(title, len(wanted)) as bar:
        images = holdout.images(served.model.preprocessing, wanted)
        for image, probabilities in bar.track(served.classify(images)):
            best, true = int(probabilities.argmax()), numbers.get(image.label)
            likelihood, rank = 0.0, 0
            if true is not None:  # Ties go to the first class, as they do in `argmax`.
                likelihood = float(probabilities[true])
                ahead = (probabilities > likelihood).sum() + (
                    probabilities[:true] == likelihood
                ).sum()
                rank = 1 + int(ahead)
            among = tuple(classes[c[probabilities[c].argmax()]] if c.size else "" for c in columns)
            confidence = float(probabilities[best])
            answers[image.id] = Answer(image, classes[best], confidence, likelihood, rank, among)
    return answers
