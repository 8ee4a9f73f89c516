"""Saves reviewers' decisions in a root's log, and takes them back."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError, first_few
from shardline.datasets import decisions, labelling, project
from shardline.imaging import decoding, metadata
from shardline.records.logs import DecisionEntry
from shardline.records.reviews import ImageDecision, Names
from shardline.review.items import Item
from shardline.review.session import ReviewSession
from shardline.table import filenames
from shardline.tasks.task import Task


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


def checked_labels(task: Task, labels: Sequence[str], classes: Sequence[str]) -> Names:
    """Validates typed labels, and returns them normalised as a source's labels would be.

    Raises InputError if the task does not accept them, or if a new class's name is close to one
    of `classes`.
    """
    names = sorted({filenames.class_name(name) for name in labels})
    if not all(name.strip() for name in names) or not task.accepts(names):
        raise InputError(f"Expected one label, with a name; got {first_few(labels) or 'none'}.")
    for name in set(names) - set(classes):
        if similar := labelling.similar_class(name, classes):
            raise InputError(f"There is no class {name!r}. Did you mean {similar!r}?")
    return names


def save(
    session: ReviewSession,
    who: str,
    labels: Sequence[tuple[Item, Names | None]],
    seen: Mapping[str, int] | None = None,
) -> Saved:
    """Logs a person's labels, where None leaves an image out. Returns once they are stored.

    An image whose file is gone is skipped. `seen` has the number of the last entry on each
    image that the person knows of. If given, an image with a later decision is skipped too.
    """
    said = decisions.source_labels(session.index, session.task, (item.id for item, _ in labels))
    skipped: dict[str, str] = {}

    def is_in_test(item: Item) -> bool:
        """An image that a server captured for being hard is no part of a random sample."""
        is_captured = item.file.path(session.root).startswith(storage.join(session.root, ""))
        return not is_captured and project.is_set_aside(session.log.project, item.id)

    def decision(pair: tuple[Item, Names | None]) -> ImageDecision | None:
        item, names = pair
        source, data = said.get(item.id), b""
        if source is None and names is not None:
            if (earlier := session.log.standing.get(item.id)) and earlier.file:
                return earlier.replace(labels=names)  # It keeps its copy, and its split.
            try:
                data = private_copy(session, item)
            except ConnectionError:  # An outage says nothing about the file.
                raise
            except OSError as error:
                skipped[item.id] = f"its file cannot be read ({error.strerror})"
                return None
        return ImageDecision(
            image=item.id,
            path=filenames.printable(item.file.path(session.root)),
            labels=names,
            source=source,
            file=decisions.keep(session.root, data) if data else "",
            size=len(data),
            sampled_answer=item.suggested if item.is_sample else None,
            is_test=(bool(data) and is_in_test(item)) or None,
        )

    made = list(filter(None, machine.in_threads(decision, labels, 8)))

    def entry() -> DecisionEntry | None:
        for id in filter(session.is_reviewed, (d.image for d in made)):
            if seen is None or session.log.entry_of[id].number <= seen.get(id, 0):
                continue
            theirs = session.log.standing[id].labels
            shown = (
                "left out" if theirs is None else session.task.shown(session.task.label_of(theirs))
            )
            skipped[id] = f"{session.log.entry_of[id].who} was first, with “{shown}”"
        left = [decision for decision in made if decision.image not in skipped]
        return DecisionEntry(who=who, decisions=left) if left else None

    with session.lock:
        return Saved(session.log.append_if(entry), skipped)


def private_copy(session: ReviewSession, item: Item) -> bytes:
    """Returns an image as the root keeps it. Raises OSError if its file cannot be read."""
    if filenames.is_dicom(data := item.file.read(session.root)):
        raise InputError(
            "A DICOM file is never copied into the root, because of its patient's tags. Move "
            "it into the source, under its label."
        )
    try:
        return metadata.private_copy(data, item.id, session.preprocessing)
    except decoding.UnreadableImage as error:
        raise OSError(0, str(error)) from None


def undo(session: ReviewSession, who: str, number: int) -> Undone:
    """Takes back the decisions of a log entry. Later decisions on the same images stand."""
    with session.lock:
        log = session.log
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
