"""Holds the queues of images that wait for review, and finds images in them."""

import collections
import contextlib
import re
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from shardline import storage, tasks
from shardline.base import machine
from shardline.base.errors import InputError
from shardline.datasets import dataset as datasets
from shardline.datasets import decisions, project
from shardline.datasets.decision_log import Decisions
from shardline.evaluation import audit as audits
from shardline.evaluation import embeddings
from shardline.evaluation.embeddings import Embeddings
from shardline.records.datasets import SPLITS, Preprocessing
from shardline.records.features import POOLED
from shardline.records.reviews import Captured, ImageDecision
from shardline.registry import captures
from shardline.registry.features import Vectors
from shardline.review import new_classes, similarity
from shardline.review.embedder import Embedder, File, files_at, model_for
from shardline.review.items import Item, Queue, answered_item, captured_item, note_on
from shardline.review.project_queue import ProjectQueue
from shardline.review.suggesting import Suggestion
from shardline.serving.zero_shot import Pretrained
from shardline.settings import Settings
from shardline.table import columnar
from shardline.table.examples import IN_ROOT, LABEL_CONFLICT, Example, Examples
from shardline.tasks.inspection import ANOMALY

_LEAST_DOUBT = 0.5
_NEAREST = 6
_COMPARED_AT_ONCE = 100
_CAPTURED_TO_EMBED = 2000
"""The most captured images whose features are computed, so that similarity search finds them."""


class ReviewSession:
    """The review queues of a root, and its log of decisions. Thread-safe.

    Several sessions may share a root. The queues can be used while they are still filling.
    """

    def __init__(
        self,
        root: str,
        paths: Sequence[str] = (),
        model_id: str | None = None,
        classes: Sequence[str] = (),
        settings: Settings | None = None,
        needs_model: bool = True,
    ) -> None:
        """Opens a root. If it has no labelled data, the images at `paths` start a project there."""
        self.root, self.settings = root, settings or Settings()
        self.lock, self.log = threading.RLock(), Decisions(root)
        self._model_id, self.model = model_id, model_for(root, model_id)
        is_new = bool(paths) and not datasets.previous(root)
        needs_model = needs_model and not (is_new or self.log.project)
        self.dataset = datasets.load(root) if needs_model else datasets.previous(root)
        if needs_model:
            if classes:
                raise InputError(
                    f"--classes starts a project from unlabelled images, and {root} has labelled "
                    "ones. Leave it out, or give another --root."
                )
            if not self.model:
                raise InputError(
                    f"There is no model in {root}. Train one with `shardline run SOURCE`."
                )
        self.task = self.dataset.task if self.dataset else tasks.SINGLE_LABEL
        self.base = self.dataset.manifest.base if self.dataset else ""
        """The folder that the paths of the dataset's images are relative to."""
        self.preprocessing = (
            self.dataset.preprocessing
            if self.dataset
            else Preprocessing.from_settings(self.settings.data)
        )
        holding = decisions.decisions_in_effect(self.log, self.dataset)
        self._overruled = {id: d for id, d in self.log.standing.items() if id not in holding}
        self.index = self.dataset.index() if self.dataset else Examples.collect([])
        self.labelled = self.dataset.images(*SPLITS).by_id() if self.dataset else self.index
        self.items: dict[str, Item] = {}
        self._ranked: list[Item] = []
        self._seen_captured: set[str] = set()
        self._embedded: set[str] = set()
        self.problems: list[str] = []
        self._paths, self._classes = list(map(storage.absolute, paths)), classes
        self._unlabelled: dict[str, File] = {}
        self.still_to_come = 0
        self._project_queue: ProjectQueue | None = None
        self._updating = threading.Lock()
        self.is_closed = False
        """Setting this stops `fill`."""
        self.on_screen: Collection[str] = ()
        """The ids of the images on the reviewers' pages, and on the pages before those."""
        if paths:
            self.list_unlabelled()

    def list_unlabelled(self) -> None:
        """Lists the images at the session's paths, or else at those of the root's project."""
        started, files = self.log.project, dict[str, File]()
        for path in self._paths or (started.folders if started else ()):
            try:
                found, problems = files_at(path, self.root)
            except InputError as error:
                if self._paths:
                    raise
                found, problems = [], [str(error)]  # The other queues do not need that folder.
            files |= {file.example.id: file for file in found}
            self.problems += problems
        if files and (started or not self.dataset) and not self.task.is_multi_label:
            data = self.settings.data
            known = self._classes or self.classes()
            project.require_known_descriptions(self.root, data, known)
            backbone = None if self.model else self._backbone  # It may refuse the settings.
            started = project.start_or_extend(
                self.log, machine.user(), self._paths, len(files), self._classes, data
            )
            self._project_queue = ProjectQueue(started, backbone, self.root)
        self._unlabelled = {id: files[id] for id in self._not_in_dataset(files)}
        self.still_to_come = len(self._unlabelled)

    @cached_property
    def _backbone(self) -> Pretrained:
        return Pretrained.load(self.settings)

    @cached_property
    def embedder(self) -> Embedder:
        """The embedder of the model that suggests labels and draws heat maps, or of a backbone."""
        if self.model:
            return Embedder.of_model(self.model)
        return Embedder.of_backbone(self.root, self._backbone)

    @cached_property
    def known(self) -> Embeddings:
        """The stored embeddings of the labelled images. It needs a model."""
        assert self.model
        assert self.dataset
        return embeddings.read_pooled(self.model, self.dataset, self.labelled)

    def complete_known(self) -> None:
        """Computes the embeddings of the labelled images that have none stored."""
        assert self.model
        assert self.dataset
        self.known = embeddings.compute_pooled(self.model, self.dataset, self.labelled, 0)

    def reopened(self) -> "ReviewSession":
        """Returns a session like this one, on the root's present dataset and champion."""
        paths = () if self.log.project else self._paths
        session = ReviewSession(self.root, paths, self._model_id, (), self.settings, False)
        if not paths:
            session.list_unlabelled()
        return session

    def _not_in_dataset(self, ids: Iterable[str]) -> list[str]:
        """Returns those of the ids that are not among the dataset's labelled images."""
        ids = list(ids)
        places = columnar.positions(self.labelled.digests("id"), columnar.parse_ids(ids))
        return [id for id, place in zip(ids, places, strict=True) if place < 0]

    def _add(self, items: Iterable[Item]) -> None:
        for item in items:
            with self.lock:
                if self.items.setdefault(item.id, item) is item:
                    self._ranked.append(item)

    def fill(self, advance: Callable[[int], None] = lambda _: None) -> None:
        """Fills all queues except those of captured images, the quickest to compute first.

        `advance` is called with the size of each finished batch of unlabelled images.
        """
        self._add(self._copies())
        self._add(self._suspects())
        queue, files = self._project_queue, self._unlabelled
        if queue:
            files = {id: files[id] for id in queue.order_of_embedding(files)}
        for ids, vectors in self.embedder.features(files, self.problems) if files else ():
            items = self._suggested_by_model(ids, vectors) if self.model else []
            if queue:
                queue.add(ids, vectors, [Suggestion(i.suggested[0], i.rank, "") for i in items])
            else:
                self._add(items)
            self.still_to_come -= len(ids)
            advance(len(ids))
            if self.is_closed:
                return
        self.still_to_come = 0
        self.update_suggestions()

    def _suggested_by_model(self, ids: list[str], vectors: Vectors) -> list[Item]:
        assert self.model
        task, classes, items = self.model.task, np.array(self.model.classes, object), []
        for id, output in zip(ids, self.embedder.runtime.from_features(vectors), strict=True):
            probabilities = output.probabilities[None]
            names = classes[task.decided(probabilities)[0]].tolist()
            confidence = float(task.confidence(probabilities)[0])
            file = self._unlabelled[id]
            items.append(answered_item(file, "unlabelled", names, confidence, output.review))
        return items

    def update_suggestions(self) -> None:
        """Suggests and ranks a project's images again, if there are new images or decisions.

        What the reviewer has on the screen keeps its suggestion and its order.
        """
        if queue := self._project_queue:
            with self._updating:
                self._update_suggestions(queue)

    def _update_suggestions(self, queue: ProjectQueue) -> None:
        with self.lock:
            self.log.refresh()
            decided = {id: d.labels for id, d in self.log.standing.items()}
        if (suggestions := queue.suggestions_if_changed(decided, not self.still_to_come)) is None:
            return
        with self.lock:
            ids = [item.id for item in self.waiting("unlabelled")]
            shown = [id for id in ids if id in self.on_screen]
            ranks = queue.ranks(suggestions, decided)
            # They take the first ranks, so that no other image comes between them.
            first = min(ranks.values(), default=0) - len(shown)
            ranks |= {id: first + at for at, id in enumerate(shown)}
            unchanged = self.items.keys() & {*shown, *decided}
            for id, (label, confidence, group) in suggestions.items():
                names, note = ([label], note_on(confidence)) if label else ([], "")
                new = Item(self._unlabelled[id], "unlabelled", names, 0, note, group=group)
                # An image whose label is undone comes back first.
                rank = ranks.get(id, first - 1)
                self.items[id] = replace(self.items[id] if id in unchanged else new, rank=rank)
            self._ranked = list(self.items.values())

    def take_in_captured(self) -> None:
        """Queues the images that servers have kept. One that cannot be read is tried next time."""
        listed = {id for id, file in captures.own_files(self.root) if file.name.endswith(".json")}
        gone, new = self._seen_captured - listed, listed - self._seen_captured
        self._seen_captured &= listed
        with self.lock:
            for id in gone:
                if (item := self.items.get(id)) and item.queue in ("captured", "sample"):
                    del self.items[id]
            self._ranked = [item for item in self._ranked if item.id in self.items]
        failures: list[OSError] = []

        def read(id: str) -> Captured | None:
            try:
                return captures.find(self.root, id)
            except OSError as error:
                failures.append(error)
                return None

        unlabelled = self._not_in_dataset(new)
        self._seen_captured |= new.difference(unlabelled)
        for record in filter(None, storage.overlapped(self.root, read, unlabelled)):
            self._add([captured_item(record)])
            self._seen_captured.add(record.image)
        if failures:
            raise failures[0]

    def embed_captured(self) -> None:
        """Computes the features of waiting captured images, so that a search can find them.

        It then groups the unfamiliar images, captured or unlabelled, that may be a new class.
        """
        items = self.waiting("captured") + self.waiting("sample")
        new = (item for item in items[:_CAPTURED_TO_EMBED] if item.id not in self._embedded)
        if files := {item.id: item.file for item in new}:
            collections.deque(self.embedder.features(files, []), 0)
            self.embedder.compact()
            self._embedded.update(files)
        if self.model and len(self.known.images):
            self._group_unfamiliar("captured")
            self._group_unfamiliar("unlabelled")

    def _group_unfamiliar(self, queue: Queue) -> None:
        """Moves each possible new class to the front of a queue, and takes away its suggestions."""
        items = [i for i in self.waiting(queue) if i.is_unfamiliar and i.id not in self.on_screen]
        ids, rows = [], []
        wanted = columnar.parse_ids([item.id for item in items[:_CAPTURED_TO_EMBED]])
        for found, vectors in self.embedder.stored(wanted, POOLED):
            ids += found
            rows.append(vectors)
        if not rows:
            return
        own = np.concatenate(rows)
        parts = np.array_split(own, 1 + len(own) // _COMPARED_AT_ONCE)
        to_labelled = np.concatenate([self.known.cosines(part).max(0) for part in parts])
        found_groups = new_classes.groups(
            similarity.unit(self.known.standardised(own)), to_labelled
        )
        with self.lock:
            for number, members in enumerate(found_groups, 1):
                name, rank = f"Possible new class {number}", number - len(found_groups) - 1
                for id in self.items.keys() & {ids[row] for row in members}:
                    self.items[id] = replace(self.items[id], suggested=[], group=name, rank=rank)
            self._ranked = list(self.items.values())

    def _item_of_dataset(
        self, image: Example, queue: Queue, label: str, rank: float, note: str
    ) -> Item:
        file, names = File(image, self.base), self.task.names
        return Item(file, queue, names(label), rank, note, names(image.label))

    def _copies(self) -> Iterable[Item]:
        """Yields duplicates with conflicting labels, and then near-duplicates with such labels.

        Each image's suggestion is its own label, since a small defect may be all that tells two
        apart.
        """
        for image in self.index.take(self.index.where("outcome", "rejected")):
            kind, explanation = image.reason_parts()
            if kind == LABEL_CONFLICT:
                yield self._item_of_dataset(image, "copies", image.label, 0, explanation)
        pictures = collections.defaultdict(list)
        for image in self.labelled.take(~self.labelled.where("copy_group", "")):
            pictures[image.copy_group].append(image)
        for number, images in enumerate(pictures.values(), 1):
            for image in images:
                if other := next((o for o in images if o.label != image.label), None):
                    note = f"looks like {other.path} ({self.task.shown(other.label)})"
                    yield self._item_of_dataset(image, "copies", image.label, number, note)

    def _suspects(self) -> Iterable[Item]:
        if not self.model or len(self.known.images) < audits.FEWEST_IMAGES:
            return
        audit = audits.examine(self.known, is_frozen=False, model=self.model)
        rows = audit.suspects[audit.doubt[audit.suspects] > _LEAST_DOUBT]
        for row, image in zip(rows.tolist(), self.known.images.take(rows), strict=True):
            doubt = float(audit.doubt[row])
            note = f"doubt {doubt:.0%}"
            yield self._item_of_dataset(image, "suspects", audit.suggestions[row], -doubt, note)

    def waiting(self, queue: Queue | None = None) -> list[Item]:
        """Returns the undecided items of one queue or of all, in order of rank."""
        with self.lock:
            self.log.refresh()
            self._ranked.sort(key=lambda item: item.rank)
            fair = self.log.sample_labels()

            def is_answered(item: Item) -> bool:
                if item.queue in ("suspects", "copies") or (item.is_sample and item.id not in fair):
                    return self.is_reviewed(item.id)  # Feedback does not settle these.
                return self._is_decided(item.id)

            return [i for i in self._ranked if queue in (None, i.queue) and not is_answered(i)]

    def _is_decided(self, id: str) -> bool:
        return self.log.standing.get(id) not in (None, self._overruled.get(id))

    def is_reviewed(self, id: str) -> bool:
        """Returns whether a person's decision on an image is in effect."""
        return self._is_decided(id) and self.log.is_by_person(id)

    def classes(self) -> list[str]:
        """Returns the dataset's and the project's classes, and any that reviewers have added."""
        with self.lock:
            made = {name for d in self.log.standing.values() for name in d.labels or ()}
        named = self.log.project.classes if self.log.project else []
        if self.model and self.model.card.review.inspection:  # It may answer `anomaly`.
            made.add(ANOMALY)
        return sorted({*(self.dataset.classes if self.dataset else ()), *named, *made})

    def item_of(self, id: str) -> Item:
        """Returns an image that is queued, or else labelled. Raises KeyError for any other id."""
        return self.items.get(id) or self.labelled_item(id)

    def has_image(self, id: str) -> bool:
        """Returns whether `labelled_item` knows an image."""
        with contextlib.suppress(KeyError):
            return bool(self.labelled_item(id))
        return False

    def labelled_item(self, id: str) -> Item:
        """Returns an image of the dataset, or one that has been decided on, with its own labels.

        Raises KeyError for any other id.
        """
        if not re.fullmatch("[0-9a-f]{32}", id):
            raise KeyError(id)
        rows = columnar.positions(self.labelled.digests("id"), columnar.parse_ids([id]))
        for image in self.labelled.take(rows) if rows[0] >= 0 else self.index.with_ids([id]):
            return self._item_of_dataset(image, "suspects", image.label, 0, image.split)
        if not ((decision := self.log.standing.get(id)) and decision.file):
            return self.items[id]
        file = File(Example(decision.path, id, location=IN_ROOT + decision.file.encode()), "")
        return Item(file, "unlabelled", decision.labels or [], 0, given=decision.labels)

    def reviewed(self) -> dict[str, ImageDecision]:
        """Returns the people's decisions that are in effect, by image id."""
        with self.lock:
            return {id: d for id, d in self.log.standing.items() if self.is_reviewed(id)}

    def features_of(self, ids: Sequence[str], *names: str) -> Vectors:
        """Returns the features of those of some images that can be read, stored or computed.

        With `names`, the rows end after those features.
        """
        rows, layout = dict[str, Vectors | str](), self.embedder.layout
        if names == (POOLED,) and self.model:
            places = columnar.positions(self.known.images.digests("id"), columnar.parse_ids(ids))
            rows = {
                id: self.known.vectors[at] for id, at in zip(ids, places, strict=True) if at >= 0
            }
        rows |= {id: self.embedder.one(self.item_of(id).file) for id in ids if id not in rows}
        if unreadable := [id for id, row in rows.items() if isinstance(row, str)]:
            for found, vectors in self.embedder.stored(columnar.parse_ids(unreadable)):
                rows |= dict(zip(found, vectors, strict=True))
        end = layout.end_of(names or layout.names)
        if not (readable := [row[:end] for row in rows.values() if not isinstance(row, str)]):
            raise InputError("None of those images can be read.")
        return np.stack(readable)

    def nearest(self, id: str) -> list[Example]:
        """Returns the labelled images that are most similar to this image."""
        if not self.model:
            return self._nearest_decided(id)
        if not len((known := self.known).images):
            return []
        cosines = known.cosines(self.features_of([id], POOLED))[:, 0]
        closest = known.images.take(np.argsort(-cosines)[: _NEAREST + 1])
        return [image for image in closest if image.id != id][:_NEAREST]

    def _nearest_decided(self, id: str) -> list[Example]:
        with self.lock:
            labels = {i: d.labels[0] for i, d in self.log.standing.items() if d.labels and i != id}
        closest = self._project_queue.nearest(id, labels) if self._project_queue else []
        return [self._unlabelled[i].example._replace(label=labels[i]) for i in closest[:_NEAREST]]
