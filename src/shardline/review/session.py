"""Holds the queues of images that wait for review, and records the reviewers' decisions."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError, first_few
from shardline.datasets import dataset as datasets
from shardline.datasets import decisions, labelling
from shardline.datasets.decision_log import Decisions
from shardline.evaluation import audit as audits
from shardline.evaluation import embeddings
from shardline.evaluation.embeddings import Embeddings
from shardline.records.datasets import SPLITS
from shardline.records.logs import DecisionEntry
from shardline.records.reviews import Captured, ImageDecision, Names
from shardline.records.thresholds import UNSURE
from shardline.registry.features import Vectors
from shardline.review import similarity
from shardline.review.embedder import Embedder, File, files_at, model_for
from shardline.serving import capture
from shardline.table import columnar, filenames
from shardline.table.examples import IN_ROOT, LABEL_CONFLICT, Example

Queue = Literal["captured", "sample", "suspects", "copies", "unlabelled"]

_LEAST_DOUBT = 0.5
_NEAREST = 6
_CAPTURED_TO_EMBED = 2000
"""The most captured images whose features are computed, so that similarity search finds them."""


@dataclass(frozen=True, slots=True)
class Item:
    """An image that waits for review. The lower its `rank`, the earlier it is shown."""

    file: File
    queue: Queue
    suggested: Names
    rank: float
    note: str = ""
    given: Names | None = None
    """The image's current labels, if it is in the dataset."""
    is_sample: bool = False

    @property
    def id(self) -> str:
        """The image's id."""
        return self.file.example.id


class Saved(NamedTuple):
    """The result of saving some decisions."""

    entry: int | None
    """The number of their log entry; None if none was saved."""
    skipped: dict[str, str]
    """By image id, why a decision was not saved."""


class Undone(NamedTuple):
    """The result of undoing a log entry."""

    images: int
    """How many of its decisions still counted, and no longer do."""
    overruled_by: list[str]
    """The people whose later decisions on its other images stand."""


class ReviewSession:
    """The review queues of a root, and the decisions made on them. Thread-safe.

    Several sessions may share a root. The queues can be used while they are still filling.
    """

    def __init__(self, root: str, paths: Sequence[str] = (), model_id: str | None = None) -> None:
        self.root, self.dataset = root, datasets.load(root)
        self._model, self.task = model_for(root, model_id), self.dataset.task
        self._lock, self.log = threading.RLock(), Decisions(root)
        holding = decisions.decisions_in_effect(self.log, self.dataset)
        self._overruled = {id: d for id, d in self.log.standing.items() if id not in holding}
        self.index = self.dataset.index()
        self._labelled = self.dataset.images(*SPLITS).by_id()
        self.items: dict[str, Item] = {}
        self._ranked: list[Item] = []
        self._seen_captured: set[str] = set()
        self.problems: list[str] = []
        self._unlabelled: dict[str, File] = {}
        for path in paths:
            files, problems = files_at(path, root)
            self._unlabelled |= {file.example.id: file for file in files}
            self.problems += problems
        self._unlabelled = {
            id: self._unlabelled[id] for id in self._not_in_dataset(self._unlabelled)
        }
        self.still_to_come = len(self._unlabelled)

    @cached_property
    def embedder(self) -> Embedder:
        """The embedder of the model that suggests labels and draws heat maps."""
        return Embedder(self._model)

    @cached_property
    def _known(self) -> Embeddings:
        return embeddings.read_pooled(self._model, self.dataset, self._labelled)

    @cached_property
    def _usual(self) -> Vectors:
        return similarity.usual_features(self.embedder)

    def _not_in_dataset(self, ids: Iterable[str]) -> list[str]:
        """Returns those of the ids that are not among the dataset's labelled images."""
        ids = list(ids)
        places = columnar.positions(self._labelled.digests("id"), columnar.parse_ids(ids))
        return [id for id, place in zip(ids, places, strict=True) if place < 0]

    def _add(self, items: Iterable[Item]) -> None:
        for item in items:
            with self._lock:
                if self.items.setdefault(item.id, item) is item:
                    self._ranked.append(item)

    def fill(self, advance: Callable[[int], None] = lambda _: None) -> None:
        """Fills all queues except those of captured images, the quickest to compute first.

        `advance` is called with the size of each finished batch of unlabelled images.
        """
        self._add(self._copies())
        self._add(self._suspects())
        task, classes = self._model.task, np.array(self._model.classes, object)
        for ids, vectors in (
            self.embedder.features(self._unlabelled, self.problems) if self._unlabelled else ()
        ):
            for id, output in zip(ids, self.embedder.runtime.from_features(vectors), strict=True):
                chances = output.probabilities[None]
                names, sure = (
                    classes[task.decided(chances)[0]].tolist(),
                    float(task.confidence(chances)[0]),
                )
                self._add(
                    [
                        Item(
                            self._unlabelled[id],
                            "unlabelled",
                            names,
                            sure,
                            _note(sure, output.review),
                        )
                    ]
                )
            self.still_to_come -= len(ids)
            advance(len(ids))
        self.still_to_come = 0

    def take_in_captured(self) -> None:
        """Queues the images that servers have kept. One that cannot be read is tried next time."""
        listed = {id for id, file in capture.own_files(self.root) if file.name.endswith(".json")}
        gone, new = self._seen_captured - listed, listed - self._seen_captured
        self._seen_captured &= listed
        with self._lock:
            for id in gone:
                if (item := self.items.get(id)) and item.queue in ("captured", "sample"):
                    del self.items[id]
            self._ranked = [item for item in self._ranked if item.id in self.items]
        threads = machine.REMOTE_THREADS if storage.is_remote(self.root) else 1
        failures: list[OSError] = []

        def read(id: str) -> Captured | None:
            try:
                return capture.find(self.root, id)
            except OSError as error:
                failures.append(error)
                return None

        unlabelled = self._not_in_dataset(new)
        self._seen_captured |= new.difference(unlabelled)
        for record in filter(None, machine.in_threads(read, unlabelled, threads)):
            self._add([captured_item(record)])
            self._seen_captured.add(record.image)
        if failures:
            raise failures[0]

    def embed_captured(self) -> None:
        """Computes the features of waiting captured images, so that `most_alike` can find them."""
        items = self.waiting("captured") + self.waiting("sample")
        if files := {item.id: item.file for item in items[:_CAPTURED_TO_EMBED]}:
            collections.deque(self.embedder.features(files, []), 0)

    def _item_of_dataset(
        self, image: Example, queue: Queue, label: str, rank: float, note: str
    ) -> Item:
        file, names = File(image, self.dataset.manifest.base), self.task.names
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
        for image in self._labelled.take(~self._labelled.where("copy_group", "")):
            pictures[image.copy_group].append(image)
        for number, images in enumerate(pictures.values(), 1):
            for image in images:
                if other := next((o for o in images if o.label != image.label), None):
                    note = f"looks like {other.path} ({self.task.shown(other.label)})"
                    yield self._item_of_dataset(image, "copies", image.label, number, note)

    def _suspects(self) -> Iterable[Item]:
        if len(self._known.images) < audits.FEWEST_IMAGES:
            return
        audit = audits.examine(self._known, is_frozen=False, model=self._model)
        rows = audit.suspects[audit.doubt[audit.suspects] > _LEAST_DOUBT]
        for row, image in zip(rows.tolist(), self._known.images.take(rows), strict=True):
            doubt = float(audit.doubt[row])
            note = f"doubt {doubt:.0%}"
            yield self._item_of_dataset(image, "suspects", audit.suggestions[row], -doubt, note)

    def waiting(self, queue: Queue | None = None) -> list[Item]:
        """Returns the undecided items of one queue or of all, in order of rank."""
        with self._lock:
            self.log.refresh()
            self._ranked.sort(key=lambda item: item.rank)
            fair = self.log.sample_labels()

            def is_answered(item: Item) -> bool:
                if item.queue in ("suspects", "copies") or (item.is_sample and item.id not in fair):
                    return self._is_reviewed(item.id)  # Feedback does not settle these.
                return self._is_decided(item.id)

            return [i for i in self._ranked if queue in (None, i.queue) and not is_answered(i)]

    def _is_decided(self, id: str) -> bool:
        return self.log.standing.get(id) not in (None, self._overruled.get(id))

    def _is_reviewed(self, id: str) -> bool:
        return self._is_decided(id) and self.log.is_by_person(id)

    def classes(self) -> list[str]:
        """Returns the dataset's classes, and any that reviewers have added since."""
        with self._lock:
            made = {name for d in self.log.standing.values() for name in d.labels or ()}
        return sorted({*self.dataset.classes, *made})

    def file_of(self, id: str) -> File:
        """Returns the file of a queued or labelled image. Raises KeyError for any other id."""
        if item := self.items.get(id):
            return item.file
        with contextlib.suppress(ValueError):
            for image in self._labelled.with_ids([id]):
                return File(image, self.dataset.manifest.base)
        raise KeyError(id)

    def nearest(self, id: str) -> list[Example]:
        """Returns the labelled images that are most similar to this image."""
        features, known = self.embedder.one(self.file_of(id)), self._known
        if isinstance(features, str) or not len(known.images):
            return []
        own = similarity.unit(
            known.standardised(self.embedder.runtime.description.layout.pooled(features))
        )
        chunks = embeddings.chunks(np.arange(len(known.images)))
        cosines = np.concatenate(
            [similarity.unit(known.standardised(known.vectors[r])) @ own for r in chunks]
        )
        closest = known.images.take(np.argsort(-cosines)[: _NEAREST + 1])
        return [image for image in closest if image.id != id][:_NEAREST]

    def most_alike(self, ids: Sequence[str]) -> list[Item]:
        """Returns the waiting items with cached features, the most similar to `ids` first."""
        examples = [
            row for id in ids if not isinstance(row := self.embedder.one(self.file_of(id)), str)
        ]
        if not examples:
            raise InputError("None of those images can be read.")
        measure = similarity.Similarity(
            np.stack(examples), self._usual, self.embedder.runtime.description
        )
        items, scores = {item.id: item for item in self.waiting()}, dict[str, float]()
        for found, vectors in self.embedder.stored(columnar.parse_ids(list(items))):
            scores |= dict(zip(found, measure.scores(vectors).tolist(), strict=True))
        return [items[id] for id in sorted(scores, key=scores.__getitem__, reverse=True)]

    def checked(self, labels: Sequence[str], classes: Sequence[str]) -> Names:
        """Validates typed labels, and returns them normalised as a source's labels would be.

        Raises InputError if the task does not accept them, or if a new class's name is close to one
        of `classes`.
        """
        names = sorted({filenames.class_name(name) for name in labels})
        if not all(name.strip() for name in names) or not self.task.accepts(names):
            raise InputError(f"Expected one label, with a name; got {first_few(labels) or 'none'}.")
        for name in set(names) - set(classes):
            if similar := labelling.similar_class(name, classes):
                raise InputError(f"There is no class {name!r}. Did you mean {similar!r}?")
        return names

    def decide(
        self, who: str, labels: Sequence[tuple[Item, Names | None]], only_if_waiting: bool = False
    ) -> Saved:
        """Logs a person's labels, where None leaves an image out. Returns once they are stored.

        An image whose file is gone is skipped. With `only_if_waiting`, so is one that another
        reviewer has decided on meanwhile.
        """
        said = decisions.source_labels(self.index, self.task, (item.id for item, _ in labels))
        skipped: dict[str, str] = {}

        def decision(pair: tuple[Item, Names | None]) -> ImageDecision | None:
            item, names = pair
            source, data = said.get(item.id), b""
            if source is None and names is not None:
                try:
                    data = item.file.read(self.root)
                except ConnectionError:  # An outage says nothing about the file.
                    raise
                except OSError as error:
                    skipped[item.id] = f"its file cannot be read ({error.strerror})"
                    return None
            return ImageDecision(
                image=item.id,
                path=filenames.printable(item.file.path(self.root)),
                labels=names,
                source=source,
                file=decisions.keep(self.root, data) if data else "",
                size=len(data),
                sampled_answer=item.suggested if item.is_sample else None,
            )

        made = list(filter(None, machine.in_threads(decision, labels, 8)))

        def entry() -> DecisionEntry | None:
            for id in filter(self._is_reviewed, (d.image for d in made if only_if_waiting)):
                theirs = self.log.standing[id].labels
                shown = (
                    "left out" if theirs is None else self.task.shown(self.task.label_of(theirs))
                )
                skipped[id] = f"{self.log.entry_of[id].who} was first, with “{shown}”"
            left = [decision for decision in made if decision.image not in skipped]
            return DecisionEntry(who=who, decisions=left) if left else None

        with self._lock:
            return Saved(self.log.append_if(entry), skipped)

    def undo(self, who: str, number: int) -> Undone:
        """Takes back the decisions of a log entry. Later decisions on the same images stand."""
        with self._lock:
            log = self.log
            log.refresh()
            if not (number in log.entries and log.entries[number].decisions):
                raise InputError(f"There is no decision number {number}.")
            ids = (decision.image for decision in log.entries[number].decisions)
            counting = [log.entry_of[id] for id in ids if id in log.standing]
            log.append_if(lambda: DecisionEntry(who=who, undoes=number))
            return Undone(
                sum(entry.number == number for entry in counting),
                sorted({entry.who for entry in counting if entry.number > number}),
            )


def captured_item(record: Captured) -> Item:
    """Returns the queue item for an image that a server captured.

    The random sample is ranked by image id, which is a hash. So however few of its first images are
    reviewed, they are an unbiased sample.
    """
    example = Example(
        record.name or record.request, record.image, location=IN_ROOT + record.file.encode()
    )
    note = f"{_note(record.confidence, record.reason)}; {record.time[:16].replace('T', ' ')} UTC"
    if record.is_sample:
        return Item(
            File(example, ""), "sample", record.answer, int(record.image[:8], 16), note, None, True
        )
    return Item(File(example, ""), "captured", record.answer, record.confidence, note)


def _note(confidence: float, reason: str) -> str:
    return f"{confidence:.0%} sure" + ("" if reason in ("", UNSURE) else f", {reason}")
