"""A stored model's answers on test images, run as the server runs it, and on held-out ones."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator

from shardline import progress
from shardline.auditing import embeddings
from shardline.evaluation.holdout import ImageSet
from shardline.registry.models import Model
from shardline.serving import runtimes
from shardline.serving.runtime import Output
from shardline.sources.example import Example
from shardline.tasks.task import Answer, Probabilities


def score(
    model: Model, test_set: ImageSet, ids: Collection[str], title: str = "Evaluate"
) -> dict[str, Answer]:
    """By image id."""
    if not ids:
        return {}
    runtime, reviews = runtimes.of(model), {}

    def noting(
        outputs: Iterable[tuple[Example, Output]],
    ) -> Iterator[tuple[Example, Probabilities]]:
        for image, output in outputs:
            reviews[image.id] = output.review
            yield image, output.probabilities

    with progress.Bar(title, len(ids)) as bar:
        outputs: Iterable[tuple[Example, Output]]
        if model.card.features:
            wanted = test_set.table.with_ids(ids)
            known = embeddings.exact(
                model, runtime, test_set.dataset, wanted, bar, test_set.budget_bytes
            )
            outputs = zip(known.images, runtime.from_features(known.vectors), strict=True)
        else:
            outputs = bar.track(runtime.classify(test_set.images(model.preprocessing, ids)))
        answers = model.task.answers(noting(outputs), model.classes)
    return {id: dataclasses.replace(answer, review=reviews[id]) for id, answer in answers.items()}


def held_out(model: Model, images: Iterable[Example]) -> dict[str, Answer]:
    """Its answers on those of the images that training held out, as training noted them."""
    known = model.held_out
    scored = ((image, known[image.id]) for image in images if image.id in known)
    return model.task.answers(scored, model.classes)
