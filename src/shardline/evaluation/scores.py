"""An exported model's answers on test images."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from shardline import progress
from shardline.evaluation.holdout import Holdout
from shardline.registry.features import FeatureStore
from shardline.serving.saved_model import ExportedModel
from shardline.sources import columnar
from shardline.sources.example import Example
from shardline.tasks.task import Answer, Probabilities


def score(
    exported: ExportedModel,
    holdout: Holdout,
    wanted: Mapping[str, Example],
    subsets: Sequence[Sequence[str]] = (),
    title: str = "Evaluate",
) -> dict[str, Answer]:
    """By image id. `subsets` are sets of classes to choose among as well."""
    model = exported.model
    with progress.Bar(title, len(wanted)) as bar:
        if key := model.card.features:
            scored = _by_features(exported, FeatureStore(model.root, key), holdout, wanted, bar)
        else:
            scored = bar.track(exported.classify(holdout.images(model.preprocessing, wanted)))
        return model.task.answers(scored, model.classes, subsets)


def _by_features(
    exported: ExportedModel,
    store: FeatureStore,
    holdout: Holdout,
    wanted: Mapping[str, Example],
    bar: progress.Bar,
) -> Iterator[tuple[Example, Probabilities]]:
    """Models that share a frozen backbone share its pass over an image, tonight and later."""
    images = [wanted[id] for id in sorted(wanted)]
    ids = columnar.parse_ids([image.id for image in images])
    vectors = np.empty((len(ids), exported.feature_width), np.float32)
    is_known = store.fill(ids, vectors)
    bar.advance(int(is_known.sum()))
    new = {images[at].id: images[at] for at in np.flatnonzero(~is_known)}
    embedded = exported.embed(holdout.images(exported.model.preprocessing, new))
    batches = ((columnar.parse_ids([image.id for image in some]), rows) for some, rows in embedded)
    for done, rows in store.adding(batches):
        vectors[columnar.positions(ids, done)] = rows
        bar.advance(len(done))
    return zip(images, exported.from_features(vectors), strict=True)
