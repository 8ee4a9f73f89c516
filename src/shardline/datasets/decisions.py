"""Applies the decisions of reviewers and of `/feedback` on top of a source's examples."""

import collections
import contextlib
import json
import posixpath
from collections.abc import Iterable, Mapping

import numpy as np

from shardline import storage
from shardline.base import limits
from shardline.base.errors import first_few
from shardline.datasets.dataset import Dataset
from shardline.datasets.decision_log import Decisions
from shardline.datasets.splits import ALWAYS_TESTED, NEVER_TESTED
from shardline.records.reviews import KEPT, DecisionCounts, ImageDecision, Names
from shardline.settings import Data
from shardline.table import columnar, filenames
from shardline.table.columnar import Digests, Mask
from shardline.table.examples import IN_ROOT, Example, Examples, content_id
from shardline.tasks.task import Task

LEFT_OUT = "left out in review"
_NOT_IN_SOURCE = json.dumps(None)
"""The `before_review` of an image that a decision added."""


def decisions_in_effect(log: Decisions, dataset: Dataset | None) -> dict[str, ImageDecision]:
    """Returns the decisions in effect that the source had not overruled in this dataset."""
    said = {}
    if dataset and log.standing:
        said = source_labels(dataset.index(), dataset.task, log.standing)
    return {
        id: d
        for id, d in log.standing.items()
        if said.get(id, d.source) in (d.source, d.labels or d.source)
    }


def is_added(examples: Examples) -> Mask:
    """Marks the rows of a listing or an index that a decision added, and the source lacks."""
    return examples.where("before_review", _NOT_IN_SOURCE)


def ids_from_source(examples: Examples) -> Digests:
    """Returns the ids of the images that the source itself gave to a listing or an index."""
    return examples.digests("id")[~is_added(examples)]


def taken_over(decisions: Mapping[str, ImageDecision], examples: Examples) -> set[str]:
    """Returns the ids of the images that a decision would add, but that the source now has.

    From then on the source alone decides about them. Otherwise an image that is deleted from the
    source would return to training from the root's copy.
    """
    added = [id for id, decision in decisions.items() if decision.file]
    is_given = np.isin(columnar.parse_ids(added), ids_from_source(examples))
    return {id for id, given in zip(added, is_given, strict=True) if given}


def read_copy(root: str, file: str, image: str) -> bytes | None:
    """Returns a file of the root, or None if it is missing or is not the image with this id."""
    path = storage.join(root, file)
    with contextlib.suppress(FileNotFoundError):
        if (found := storage.stat(path)) and not found.problem and found.size <= limits.FILE_BYTES:
            return data if content_id(data := storage.read(path)) == image else None
    return None


def keep(root: str, data: bytes) -> str:
    """Stores a `metadata.private_copy` in the root, and returns its path relative to the root."""
    file = f"{KEPT}/{content_id(data)}{filenames.extension_for(data)}"
    storage.write(storage.join(root, file), data)
    return file


def _rows_of(examples: Examples, ids: Iterable[str]) -> dict[str, list[tuple[int, Example]]]:
    """Returns, by image id, the row number and example of each file that labels the image."""
    rows = np.flatnonzero(np.isin(examples.digests("id"), columnar.parse_ids(list(ids))))
    found = collections.defaultdict(list)
    for row, file in zip(rows.tolist(), examples.take(rows), strict=True):
        if file.outcome != "ignored" or file.before_review:
            found[file.id].append((row, file))
    return found


def source_labels(examples: Examples, task: Task, ids: Iterable[str]) -> dict[str, Names | None]:
    """Returns the labels that the source gave these images before any review, by id.

    The labels of all of an image's files are merged. An image that a decision added has None, and
    one that is not in `examples` is left out.
    """
    said = {}
    for id, rows in _rows_of(examples, ids).items():
        before = rows[0][1].before_review
        names = {name for _, file in rows for name in task.names(file.label)}
        said[id] = json.loads(before) if before else sorted(names)
    return said


def apply_decisions(
    decisions: Mapping[str, ImageDecision], examples: Examples, task: Task, settings: Data
) -> tuple[Examples, DecisionCounts, list[str]]:
    """Applies the decisions to the source's examples, which must already have ids.

    Returns the new examples, the number of decisions with each effect, and notes for the user.
    """
    renames = {
        filenames.class_name(old): filenames.class_name(new)
        for old, new in settings.rename_labels.items()
    }
    unwanted = set(map(filenames.class_name, settings.ignore_labels))

    def renamed(names: Names | None) -> Names | None:
        return None if names is None else sorted({renames.get(name, name) for name in names})

    files, said = _rows_of(examples, decisions), source_labels(examples, task, decisions)
    counts, overruled, added = collections.Counter[str](), [], []
    texts: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for id, decision in decisions.items():
        labels, now = renamed(decision.labels), said.get(id)
        is_unfit = labels is not None and not task.accepts(labels)
        if now is not None and now == labels:
            counts["confirmed"] += 1
        elif is_unfit or now not in (decision.source, renamed(decision.source)):
            counts["overruled"] += 1
            overruled.append(decision.path)
        elif labels is None or unwanted.intersection(labels):
            counts["left_out"] += 1
            for row, _ in files.get(id, ()):
                texts["outcome"][row], texts["reason"][row] = "ignored", LEFT_OUT
                texts["before_review"][row] = json.dumps(now)
        elif now is None:
            counts["added"] += 1
            added.append(_as_example(decision, task.label_of(labels)))
        else:
            counts["relabelled"] += 1
            for row, _ in files[id]:
                texts["label"][row] = task.label_of(labels)
                texts["before_review"][row] = json.dumps(now)
    for column, by_row in texts.items():
        examples = examples.with_text(column, np.array(list(by_row)), list(by_row.values()))
    note = (
        f"The source's labels for {len(overruled):,} images changed after their review, and "
        f"override it: {first_few(overruled, 3)}."
    )
    return examples.extended(added), DecisionCounts(**counts), [note] if overruled else []


def _as_example(decision: ImageDecision, label: str) -> Example:
    """Returns the row for an image that a decision adds to the dataset.

    Unless the image was sampled at random, it stays in the training split. Images that were
    selected for review would make the test split harder than production.
    """
    placed_by = NEVER_TESTED if decision.sampled_answer is None else ""
    return Example(
        f"review/{decision.image[:8]}-{posixpath.basename(decision.path)}",
        decision.image,
        label,
        size=decision.size,
        location=IN_ROOT + decision.file.encode(),
        placed_by=ALWAYS_TESTED if decision.is_test else placed_by,
        before_review=_NOT_IN_SOURCE,
    )
