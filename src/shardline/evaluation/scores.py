"""An exported model's answers on test images."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence

from shardline import progress
from shardline.auditing import embeddings
from shardline.evaluation.holdout import Holdout
from shardline.serving.saved_model import ExportedModel, Output
from shardline.sources.example import Example
from shardline.tasks.task import Answer, Probabilities


def score(
    exported: ExportedModel,
    holdout: Holdout,
    ids: Collection[str],
    subsets: Sequence[Sequence[str]] = (),
    title: str = "Evaluate",
) -> dict[str, Answer]:
    """By image id. `subsets` are sets of classes to choose among as well."""
    model, reviews = exported.model, {}

    def noting(
        outputs: Iterable[tuple[Example, Output]],
    ) -> Iterator[tuple[Example, Probabilities]]:
        for image, output in outputs:
            reviews[image.id] = output.review
            yield image, output.probabilities

    with progress.Bar(title, len(ids)) as bar:
        outputs: Iterable[tuple[Example, Output]]
        if model.card.features:
            wanted = holdout.table.with_ids(ids)
            known = embeddings.exact(exported, holdout.dataset, wanted, holdout.budget_bytes, bar)
            outputs = zip(known.images, exported.from_features(known.vectors), strict=True)
        else:
            outputs = bar.track(exported.classify(holdout.images(model.preprocessing, ids)))
        answers = model.task.answers(noting(outputs), model.classes, subsets)
    return {id: dataclasses.replace(answer, review=reviews[id]) for id, answer in answers.items()}
