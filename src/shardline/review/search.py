"""Searches a session's images by likeness or by words, from features that are kept in memory."""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from shardline.base.errors import InputError
from shardline.inference import class_texts
from shardline.records.features import POOLED, TEXT_ALIGNED
from shardline.registry.features import Vectors
from shardline.review import similarity
from shardline.review.embedder import Embedder, File
from shardline.review.session import ReviewSession
from shardline.review.similarity import Baseline, Projected, Similarity
from shardline.serving.zero_shot import Pretrained
from shardline.settings import Model, parsing
from shardline.table import columnar

_MOST_WITH_PATCHES = 5000
"""Further images are compared by their pooled embeddings alone, which bounds the memory."""


class WaitingIndex:
    """Finds the waiting images that are most like some examples. Thread-safe."""

    def __init__(self, session: ReviewSession) -> None:
        self._session, self._lock = session, threading.Lock()
        self._baseline: Baseline | None = None
        self._batches: list[tuple[list[str], Projected]] = []
        self._ids: set[str] = set()

    def catch_up(self) -> None:
        """Takes in the waiting images whose features have been stored since the last call."""
        with self._lock:
            self._catch_up()

    def _catch_up(self) -> None:
        new = [item.id for item in self._session.waiting() if item.id not in self._ids]
        if not (new and (baseline := self._baseline or self._make_baseline(new))):
            return
        self._baseline, room = baseline, max(0, _MOST_WITH_PATCHES - len(self._ids))
        for some, names in ((new[:room], ()), (new[room:], (POOLED,))):
            for ids, vectors in self._session.embedder.stored(columnar.parse_ids(some), *names):
                wholes, patches = baseline.project(vectors)
                halved = None if patches is None else patches.astype(np.float16)
                self._batches.append((ids, Projected(wholes, halved)))
                self._ids.update(ids)

    def _make_baseline(self, waiting: list[str]) -> Baseline | None:
        """Returns a baseline of training images, or of waiting ones if there is no model."""
        model, embedder = self._session.model, self._session.embedder
        if model:
            return Baseline(similarity.usual_features(model, embedder), embedder.layout)
        sample = columnar.parse_ids(sorted(waiting)[: similarity.USUAL_IMAGES])
        rows = [vectors for _, vectors in embedder.stored(sample)]
        return Baseline(np.concatenate(rows), embedder.layout) if rows else None

    def most_alike(self, ids: Sequence[str]) -> list[str]:
        """Returns the ids of all the images that it has taken in, the most like these first."""
        if not self._batches:
            self.catch_up()
        if not self._baseline:
            raise InputError("The images are still being looked at. Search again in a minute.")
        measure = Similarity(self._session.features_of(ids), self._baseline)
        scores: dict[str, float] = {}
        for found, projected in list(self._batches):
            scores |= dict(zip(found, measure.scores(projected).tolist(), strict=True))
        return sorted(scores, key=scores.__getitem__, reverse=True)


def by_likeness(session: ReviewSession, ids: Sequence[str]) -> Vectors:
    """Scores each labelled image by its likeness to some others; NaN if it has no embedding yet."""
    if not session.model:
        raise InputError("A search by likeness needs a model, which `shardline run` trains.")
    scores, known = np.full(len(session.labelled), np.nan, np.float32), session.known
    if len(known.images):
        rows = columnar.positions(session.labelled.digests("id"), known.images.digests("id"))
        scores[rows] = known.cosines(session.features_of(ids, POOLED)).mean(1)
    return scores


class WordIndex:
    """Scores a session's labelled images by how well some words fit them."""

    def __init__(self, session: ReviewSession) -> None:
        self._session, self._vectors = session, np.empty((0, 0), np.float32)
        self._is_known = np.zeros(len(session.labelled), bool)
        self._embed: Callable[[str], Vectors] | None = None
        card = session.model and session.model.card
        self.has_features = bool(
            card and card.training.mode == "frozen" and TEXT_ALIGNED in card.layout.names
        )
        """Whether the model's own backbone knows words. Otherwise `fill` loads one that does."""

    def fill(self) -> None:
        """Reads the images' stored features, and then computes the missing ones."""
        session, images = self._session, self._session.labelled
        if session.model and self.has_features:
            card = session.model.card
            model = parsing.from_stored(card.settings).model.named(card.recipe.model)
            embedder = session.embedder
        else:
            backbone = Pretrained.load(session.settings)
            backbone.require_words()
            model, embedder = backbone.model, Embedder.of_backbone(session.root, backbone)
        self._embed = _text_encoder(model)
        self._vectors = np.zeros((len(images), *embedder.layout.shapes[TEXT_ALIGNED]), np.float32)

        def take_in(batches: Iterable[tuple[list[str], Vectors]]) -> None:
            for ids, vectors in batches:
                rows = columnar.positions(images.digests("id"), columnar.parse_ids(ids))
                self._vectors[rows] = embedder.layout.split(vectors)[TEXT_ALIGNED]
                self._is_known[rows] = True
                if session.is_closed:
                    return

        take_in(embedder.stored(images.digests("id"), TEXT_ALIGNED))
        missing = {image.id: File(image, session.base) for image in images.take(~self._is_known)}
        take_in(embedder.features(missing, session.problems))

    def scores(self, words: str) -> Vectors:
        """Returns each labelled image's score; NaN for one that `fill` has not reached yet."""
        is_known = self._is_known.copy()
        if not (self._embed and is_known.any()):
            return np.full(len(is_known), np.nan, np.float32)
        return np.where(is_known, self._vectors @ self._embed(words), np.float32(np.nan))


def _text_encoder(model: Model) -> Callable[[str], Vectors]:
    @functools.lru_cache(64)
    def embed(words: str) -> Vectors:
        return np.asarray(class_texts.embed(model, [words])[0])

    return embed
