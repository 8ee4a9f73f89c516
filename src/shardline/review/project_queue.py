"""The queue of a project's unlabelled images: their suggestions, and the order of asking."""

import collections
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from shardline.datasets import project as projects
from shardline.datasets import splits
from shardline.inference import class_texts
from shardline.records.reviews import Names, Project
from shardline.registry.features import Vectors
from shardline.review.suggesting import Suggester, Suggestion
from shardline.serving.zero_shot import Pretrained

Decided = Mapping[str, Names | None]
"""The labels that reviewers gave, by image id. None leaves an image out."""

_TYPICAL_FIRST = 5
"""A class is shown random images until it has this many labels, and then its least sure ones."""
_ONE_PAGE, _FEWEST_TO_GROUP = 48, 300
_IN_A_ROW = 6
"""The number of images of a group that come together."""


class ProjectQueue:
    """Suggests labels for a project's images, and mixes the random sample in. Thread-safe."""

    def __init__(self, project: Project, backbone: Pretrained | None, root: str) -> None:
        """Without a `backbone`, the suggestions are a trained model's, and come through `add`."""
        self._project, self._lock = project, threading.Lock()
        self._suggester: Suggester | None = None
        self._by_model: dict[str, Suggestion] = {}
        self._count, self._fewest_to_rank = 0, _ONE_PAGE
        self._last: tuple[int, Decided] = 0, {}
        if backbone:
            words = class_texts.words_for(project.classes, project.descriptions)
            head = backbone.names_head(words, root) if class_texts.are_words(words) else None
            self._suggester = Suggester(backbone.extractor.layout, project.classes, head)
            self._fewest_to_rank = _ONE_PAGE if head else _FEWEST_TO_GROUP

    def order_of_embedding(self, ids: Collection[str]) -> list[str]:
        """Returns the ids in an order whose every beginning has its share of the random sample."""
        ranks = self._mixed(sorted(self._outside_sample(ids)), ids, {})
        return sorted(ids, key=ranks.__getitem__)

    def add(self, ids: Sequence[str], vectors: Vectors, by_model: Sequence[Suggestion]) -> None:
        """Takes in some more images, with a trained model's suggestions if there is one."""
        with self._lock:
            self._count += len(ids)
            if self._suggester:
                self._suggester.add(ids, vectors)
            else:
                self._by_model |= dict(zip(ids, by_model, strict=True))

    def suggestions_if_changed(
        self, decided: Decided, is_complete: bool
    ) -> dict[str, Suggestion] | None:
        """Returns each image's suggestion by id, or None if nothing is new since the last call.

        Until all images have been added, it is also None while they are too few to be ranked.
        The labels of the random sample are not learnt from, as they are to test the model.
        """
        with self._lock:
            fewest = 1 if is_complete else self._fewest_to_rank
            if self._count < fewest or self._last == (self._count, decided):
                return None
            self._last = self._count, decided
            if not self._suggester:
                return dict(self._by_model)
            labelled = self._outside_sample(decided)
            return self._suggester.suggest({i: names[0] for i in labelled if (names := decided[i])})

    def nearest(self, id: str, among: Collection[str]) -> list[str]:
        """Returns those of some ids whose images are known here, the most similar to `id` first."""
        with self._lock:
            if not (self._suggester and id in (ids := self._suggester.ids)):
                return []
            rows = [row for row, other in enumerate(ids) if other in among]
            own, *others = self._suggester.standardised([ids.index(id), *rows])
        return [ids[rows[at]] for at in np.argsort([-own @ other for other in others])]

    def ranks(self, suggestions: Mapping[str, Suggestion], decided: Decided) -> dict[str, float]:
        """Returns a rank for each undecided image. Classes with few labels come first."""
        waiting = suggestions.keys() - decided.keys()
        counts = collections.Counter(
            name for id in self._outside_sample(decided) for name in decided[id] or ()
        )
        members = collections.defaultdict(list)
        for id in sorted(self._outside_sample(waiting)):  # An id is a hash, so this is random.
            members[suggestions[id].label or "", suggestions[id].group].append(id)
        keyed = []
        for (label, group), ids in members.items():
            typical = len(ids) if group else max(0, _TYPICAL_FIRST - counts[label])
            ids[typical:] = sorted(ids[typical:], key=lambda id: suggestions[id].confidence)
            step = _IN_A_ROW if group else 1
            turns = enumerate(ids, counts[label])
            keyed += [(turn // step * step, group, label, turn, id) for turn, id in turns]
        return self._mixed([id for *_, id in sorted(keyed)], waiting, decided)

    def _outside_sample(self, ids: Iterable[str]) -> list[str]:
        return [id for id in ids if not projects.is_set_aside(self._project, id)]

    def _mixed(self, picked: list[str], ids: Collection[str], decided: Decided) -> dict[str, float]:
        """Ranks the `picked` ids, and between them the rest, which are in the random sample.

        Both count on from those already decided, so whichever is behind its share comes first.
        """
        done = len(self._outside_sample(decided))
        sample = sorted(set(ids).difference(picked), key=splits.position)
        ranks = {id: (at + 0.5) / (projects.ONE_IN - 1) for at, id in enumerate(picked, done)}
        return ranks | {id: at + 0.5 for at, id in enumerate(sample, len(decided) - done)}
