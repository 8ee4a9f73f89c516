"""A project that starts from unlabelled images: its random sample, and its folder as a source.

Images that the review queue picks are the hard ones, so they only train. To give an honest score,
a share of the images is set aside by a hash of their ids. The queue asks for those in the order of
that hash, so however many get a label, they are a random sample. They are the test split.
"""

import difflib
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from shardline.base.errors import InputError, first_few
from shardline.datasets import splits
from shardline.datasets.decision_log import Decisions
from shardline.datasets.decisions import LEFT_OUT
from shardline.records.logs import DecisionEntry
from shardline.records.reviews import ImageDecision, Project
from shardline.settings import Data
from shardline.sources.found import Found
from shardline.table import columnar, filenames
from shardline.table.examples import Examples

LAYOUT = "the labels from `shardline review`"
NO_LABEL_YET = "no label yet"
ONE_IN = 3
"""One in this many of the images that the queue asks for is from the random sample."""

_WANTED_TEST_IMAGES, _LEAST_TEST_SHARE = 100, 0.1
_MOST_SKIPPED = 0.2


def start_or_extend(
    log: Decisions, who: str, paths: Sequence[str], images: int, classes: Sequence[str], data: Data
) -> Project:
    """Records a root's project, or adds to it, and returns it.

    `images` is the number at `paths`. The share for the test split never changes afterwards.
    """
    share = float(np.clip(_WANTED_TEST_IMAGES / images, _LEAST_TEST_SHARE, 1 / ONE_IN))

    def entry() -> DecisionEntry | None:
        before = log.project or Project(folders=[], classes=[], descriptions={}, test_share=share)
        after = before.replace(
            folders=list(dict.fromkeys([*before.folders, *paths])),
            classes=list(classes or before.classes),
            descriptions=before.descriptions | data.descriptions,
        )
        return None if after == log.project else DecisionEntry(who=who, project=after)

    log.append_if(entry)
    assert log.project
    return log.project


def is_set_aside(project: Project | None, image: str) -> bool:
    """Returns whether the image with this id belongs to the project's random sample."""
    return project is not None and splits.position(image) < project.test_share


def require_known_descriptions(root: str, data: Data, classes: Collection[str]) -> None:
    """Raises InputError if `data.descriptions` names a class that does not exist.

    The classes of the root's project count too, since they may have no label yet.
    """
    if not (unknown := set(map(filenames.class_name, data.descriptions)) - set(classes)):
        return
    project = Decisions(root, with_feedback=False).project if root else None
    for name in sorted(unknown - set(project.classes if project else ())):
        nearest = difflib.get_close_matches(name, list(classes), n=1)
        raise InputError(
            f"data.descriptions has {name!r}, which is no class. "
            + (f"Did you mean {nearest[0]!r}?" if nearest else f"They are {first_few(classes)}.")
        )


def as_source(
    found: Found, examples: Examples, project: Project, decided: Mapping[str, ImageDecision]
) -> Found:
    """Returns the project's folder as a source that has no labels of its own.

    `examples` are the rows of `found` with their ids. The decisions will add the labelled images,
    so their rows are left out here. All others are ignored, with the reason.
    """

    def having(ids: Collection[str]) -> columnar.Mask:
        return is_image & np.isin(examples.digests("id"), columnar.parse_ids(list(ids)))

    is_image = examples.where("outcome", "")
    is_labelled = having([id for id, decision in decided.items() if decision.file])
    is_left_out = having([id for id, decision in decided.items() if decision.labels is None])
    notes = _note_on_gaps(set(examples.take(is_image).values("id")), project, decided)
    if examples.take(is_image).matching("/").any():
        notes.append(
            "Its folders are not read as labels, because `shardline review` started this root from "
            "it as unlabelled. Another --root reads them."
        )
    nothing = np.zeros(len(examples), "S16")
    examples = (
        examples.with_outcome(np.flatnonzero(is_image), "ignored", NO_LABEL_YET)
        .with_outcome(np.flatnonzero(is_left_out), "ignored", LEFT_OUT)
        .with_column("id", nothing)
        .with_column("stamp", nothing)
    )
    return found.having(examples.take(~is_labelled), *notes, layout=LAYOUT)


def _note_on_gaps(ids: set[str], project: Project, decided: Collection[str]) -> list[str]:
    """Returns a note if the reviewers have picked from the random sample, which biases a score."""
    sample = sorted((id for id in ids if is_set_aside(project, id)), key=splits.position)
    is_done = np.array([id in decided for id in sample], bool)
    skipped = int((~is_done[: is_done.sum()]).sum())
    if skipped <= max(3, _MOST_SKIPPED * is_done.sum()):
        return []
    return [
        f"{skipped:,} test images were passed over in the review queue. If they are the harder "
        "ones, the score is too high. They come first in `shardline review`."
    ]
