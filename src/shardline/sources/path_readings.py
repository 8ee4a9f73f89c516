"""Proposes the ways in which paths could give labels, scores them alike, and chooses or asks."""

import collections
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow.compute as pc

from shardline.base.errors import NeedsChoice, first_few
from shardline.records.datasets import Reading
from shardline.sources import duplicates, folder_tree, levels
from shardline.sources.folder_tree import FolderTree, Place
from shardline.sources.found import Found
from shardline.table import filenames
from shardline.table.columnar import Coded, Mask
from shardline.tasks import inspection

_LEVELS, _MOST_CHOICES, _SAMPLE = 4, 3, 2000
_CLEAR_MARGIN = 0.3
"""By how much a reading must beat another, on the images that the two label differently."""
_LEAST_SCORE = 0.45
_IN_NAMES, _IF_LEFT_OUT = 0.65, 0.5
"""The scores of an image that is labelled by its file name, and of one whose folder is left out."""
_WITH_UNREAD_LABELS = 0.6
_UNREAD_LABELS = r"(label|anno|truth|class)[^/]*\.(mat|pkl|pickle|np[yz]|h5|hdf5|db|sqlite3?)$"


class Chosen(NamedTuple):
    """A reading and its result, before any label file is taken into account."""

    reading: Reading
    found: Found
    is_outside: Mask
    """For each row, whether it lies beside the folders that hold the dataset."""
    question: NeedsChoice | None = None
    """The error to raise if no label file settles the matter."""


def apply(reading: Reading, found: Found, tree: FolderTree) -> Chosen:
    """Gives each file the label, the split and any group that its path has under a reading."""
    places = [place.below(reading.wrappers) for place in tree.places(reading.keeps_parts)]
    examples, level = found.examples, reading.level
    codes = np.where(examples.where("outcome", "ignored"), len(places), tree.folders.codes)
    places.append(Place())
    names = ["" if level is None else "".join(p.names[level : level + 1]) for p in places]
    labels = [filenames.class_name(n) if n not in reading.left_out else "" for n in names]
    examples = examples.with_column("label", Coded(codes, _without_unlabelled(labels, places)))
    examples = examples.with_column("split", Coded(codes, [place.split for place in places]))
    has_splits = any(place.split for place in places)
    found = found.having(examples, layout="class folders" + " inside split folders" * has_splits)
    if reading.pattern:
        found = levels.labelled_by_pattern(found, reading.pattern, "labels found by data.pattern")
    if reading.has_variants:
        rows = np.flatnonzero(~found.examples.where("label", ""))
        files = pc.replace_substring_regex(examples.columns["path"].take(rows), "^.*/", "")
        pairs = zip(codes[rows].tolist(), duplicates.originals(files).to_pylist(), strict=True)
        groups = [f"{labels[code]}/{name}" for code, name in pairs]
        found = found.having(found.examples.with_text("group", rows, groups))
    if reading.pattern in levels.FILE_NAME_PATTERNS:  # A test image's name may say anything.
        given = found.examples.coded("label")
        known = given.counts(tree.is_image & ~examples.where("split", "test"))
        given = Coded(given.codes, [name if name in known else "" for name in given.values])
        (first,) = examples.take(np.flatnonzero(~given.where(""))[:1])
        layout = f"labels in the file names, as in {first.path}"
        found = found.having(found.examples.with_column("label", given), layout=layout)
    return Chosen(reading, found, Coded(codes, [place.is_outside for place in places]).where(True))


def _without_unlabelled(labels: list[str], places: list[Place]) -> list[str]:
    """Clears the labels of a held-out split whose only folder is not a class, as `test/unknown`."""
    in_split = collections.defaultdict(set)
    for label, place in zip(labels, places, strict=True):
        in_split[place.split].update([label] if label else [])
    known = in_split["train"]
    unlabelled = {
        split
        for split in ("validation", "test")
        if len(names := in_split[split]) == 1
        and ((len(known) > 1 and not names <= known) or (known and levels.says_unlabelled(*names)))
    }
    pairs = zip(labels, places, strict=True)
    return ["" if place.split in unlabelled else label for label, place in pairs]


class _Scored(NamedTuple):
    chosen: Chosen
    labels: Coded
    scores: npt.NDArray[np.float32]
    """For each image that is judged, from 0 to 1, how plausible its label is."""

    @property
    def classes(self) -> set[str]:
        """The labels that the judged images get."""
        return self.labels.counts().keys() - {""}

    def beats(self, other: "_Scored") -> bool:
        """Returns whether it is clearly better on the images that the two label differently."""
        numbers = {name: at for at, name in enumerate(self.labels.values)}
        theirs = np.array([numbers.get(name, -1) for name in other.labels.values])
        ours = np.array([numbers[name] for name in self.labels.values])
        differs = ours[self.labels.codes] != theirs[other.labels.codes]
        return not differs.any() or (self.scores - other.scores)[differs].mean() >= _CLEAR_MARGIN


@dataclass
class Chooser:
    """Finds the reading of one source's paths. `normal` is `review.normal`."""

    found: Found
    tree: FolderTree
    root: str
    normal: str

    def __post_init__(self) -> None:
        self._no_labels = apply(Reading(), self.found, self.tree)
        is_inside = self.tree.is_image & ~self._no_labels.is_outside
        is_held_out = self._no_labels.found.examples.where("split", "validation", "test")
        is_trained = is_inside & ~is_held_out
        self._rows = np.flatnonzero(is_trained if is_trained.any() else is_inside)
        """The images that are judged. Held-out ones often have no labels, and rightly so."""
        examples = self.found.examples
        self.unread = examples.only().take(examples.matching(_UNREAD_LABELS)).values("path")
        """The files that are named like labels, but are in no format that is read."""

    def choose(self, stored: Reading | None, classes: Collection[str]) -> Chosen:
        """Returns the best reading, with a question unless it is clearly the best.

        The root's `stored` reading stands while it still makes sense. So does one that gives the
        `classes` of the root's dataset.
        """
        if stored and (stored.level is not None or stored.pattern in levels.FILE_NAME_PATTERNS):
            earlier = self._score(stored) if self._fits(stored) else None
            if earlier and len(earlier.scores) and earlier.scores.mean() >= _LEAST_SCORE:
                return earlier.chosen
        proposed = sorted(self._proposals(), key=lambda one: -one.scores.mean())
        if not proposed:  # Held-out images may still have classes.
            return apply(next(self._folder_readings()), self.found, self.tree)
        for one in proposed if len(classes) > 1 else ():
            if 2 * len(one.classes & set(classes)) > len(one.classes | set(classes)):
                return one.chosen
        best, *others = proposed
        candidates = [best, *(other for other in others if not best.beats(other))][:_MOST_CHOICES]
        if len(candidates) == 1:
            is_labelled = ~best.labels.where("")
            is_alone = len(best.classes) == 1
            if is_alone or best.scores[is_labelled].mean() >= _LEAST_SCORE:
                return best.chosen
        return best.chosen._replace(question=self._question(candidates))

    def _fits(self, reading: Reading) -> bool:
        return not reading.pattern or reading.pattern == self._name_pattern

    def _proposals(self) -> Iterator[_Scored]:
        """Yields each level of folders, and the file names, as far as they could be the classes."""
        above: _Scored | None = None
        for reading in self._folder_readings():
            scored = self._score(reading)
            if (labelled := scored.classes) and (above is None or self._competes(scored, above)):
                if above and self._are_variants(above):
                    above.scores[:] = np.minimum(above.scores, levels.UNLIKELY)
                    scored = self._score(reading.replace(has_variants=True))
                yield (above := scored)
                doubtful = sorted(filter(self._may_be_no_class(scored), labelled))
                if 0 < len(doubtful) < len(labelled) - 1:
                    yield self._score(scored.chosen.reading.replace(left_out=doubtful))
        if not (above and self._names_repeat(above)) and self._name_pattern:
            scored = self._score(Reading(pattern=self._name_pattern))
            has_normal = not self.normal or self.normal in scored.labels.values
            if has_normal and (above is None or self._competes(scored, above)):
                yield scored
                above = scored
        if above is None and not self.normal:
            scored = self._score(next(self._folder_readings(keeps_parts=True)))
            if len(scored.classes) > 1:
                yield scored

    def _folder_readings(self, keeps_parts: bool = False) -> Iterator[Reading]:
        places = self.tree.places(keeps_parts)
        places = [places[code] for code in np.unique(self.tree.folders.codes[self.tree.is_image])]
        names = {name for place in places for name in place.names[:_LEVELS]}
        wrappers = folder_tree.wrappers(places, list(filter(self._is_normal, names)))
        depth = max((len(place.below(wrappers).names) for place in places), default=0)
        for level in range(max(1, min(depth, _LEVELS))):
            yield Reading(level=level, wrappers=wrappers, keeps_parts=keeps_parts)

    def _names_repeat(self, scored: _Scored) -> bool:
        """Returns whether sampled file names start with their labels, and so add nothing."""
        sample = slice(None, None, max(1, len(self._rows) // _SAMPLE))
        stems = self.found.examples.only().take(self._rows[sample]).stems().to_pylist()
        labels = [scored.labels.values[code] for code in scored.labels.codes[sample]]
        return len(scored.classes) > 1 and all(labels) and all(map(str.startswith, stems, labels))

    def _is_normal(self, name: str) -> bool:
        return name == self.normal or bool(inspection.plainly_normal([name]))

    @cached_property
    def _name_pattern(self) -> str:
        examples = self._no_labels.found.examples
        rows = self.tree.is_image & examples.matching(filenames.IMAGE_EXTENSION)
        return levels.file_name_pattern(examples, rows & ~examples.where("split", "test"))

    def _score(self, reading: Reading) -> _Scored:
        chosen = apply(reading, self.found, self.tree)
        every = chosen.found.examples.coded("label")
        labels = Coded(every.codes[self._rows], every.values)
        counts = labels.counts()
        if reading.pattern:
            plausible = dict.fromkeys(counts, _IN_NAMES)
        else:
            plausible = levels.plausibility(counts.keys() - {""}, self._is_normal)
        by_label = [plausible.get(name, 0) if name else 0 for name in labels.values]
        scores = np.array(by_label, np.float32)[labels.codes]
        if reading.left_out:
            whole = self._score(reading.replace(left_out=[])).labels
            is_left_out = whole.where(*map(filenames.class_name, reading.left_out))
            is_unlabelled = whole.where(*filter(levels.is_unlabelled, whole.values))
            scores[is_left_out] = _IF_LEFT_OUT
            scores[is_left_out & (is_unlabelled | self._conflicts(whole))] = 1
        scores[self._conflicts(labels)] = 0
        return _Scored(chosen, labels, scores * (_WITH_UNREAD_LABELS if self.unread else 1))

    @cached_property
    def _copies(self) -> npt.NDArray[np.int64]:
        """For each judged image, a number that it shares with its copies in other folders."""
        return duplicates.copy_numbers(self.found, self._rows, self.root)

    def _conflicts(self, labels: Coded) -> Mask:
        """Marks the images that have a copy under another label."""
        is_labelled = ~labels.where("")
        rows = np.flatnonzero(is_labelled & (self._copies >= 0))
        width = len(labels.values)
        pairs = np.unique(self._copies[rows] * width + labels.codes[rows])
        numbers, counts = np.unique(pairs // width, return_counts=True)
        return np.asarray(np.isin(self._copies, numbers[counts > 1]) & is_labelled)

    def _may_be_no_class(self, scored: _Scored) -> Callable[[str], bool]:
        conflicted = scored.labels.counts(self._conflicts(scored.labels))
        return lambda name: (
            levels.is_unlabelled(name)
            or levels.is_stray(name)
            or (
                levels.is_generic_folder(name)
                and (name in conflicted or not levels.may_be_class(name))
            )
        )

    def _competes(self, inner: _Scored, outer: _Scored) -> bool:
        """Returns whether some labels could be the classes, although they lie inside others.

        They could if they recur across the outer ones, if those are only their initials, or if one
        of those holds nearly everything or is implausible.

        Otherwise they are subtypes, batches or patients.
        """
        if len(inner.classes) < 2 or outer.scores.mean() < _LEAST_SCORE:
            return len(inner.classes) > 1
        if outer.classes == {name[0] for name in inner.classes}:  # An index, as in a/abbey.
            return True
        name, most = max(outer.labels.counts().items(), key=lambda pair: pair[1])
        if most > 0.9 * len(self._rows):
            return not self._is_normal(name)
        width = len(outer.labels.values)
        pairs = np.unique(inner.labels.codes.astype(np.int64) * width + outer.labels.codes)
        codes, parents = np.unique(pairs // width, return_counts=True)
        recurs = np.isin(inner.labels.codes, codes[parents > 1]) & ~inner.labels.where("")
        return bool(recurs.mean() > 0.5)

    def _are_variants(self, outer: _Scored) -> bool:
        """Returns whether some folders hold versions of one picture, such as in colour and grey."""
        names = sorted(outer.classes)
        if len(names) < 2 or sum(map(levels.is_variant, names)) > 1:
            return len(names) > 1
        first, second = (self._rows[outer.labels.where(name)] for name in names[:2])
        return duplicates.are_same_pictures(self.found, first, second, self.root)

    def _question(self, candidates: list[_Scored]) -> NeedsChoice:
        problem = f"The paths of {self.found.base} can be read in several ways."
        if len(candidates) == 1:
            names = first_few(sorted(candidates[0].classes), 3)
            problem = (
                f"The folders of {self.found.base}, such as {names}, do not sound like classes. If "
                "the labels are in a file, give that as the source. If they are the classes:"
            )
        if self.unread:
            problem = f"{levels.not_read(self.unread)}\n{problem}"
        first, *others = (self._as_settings(one) for one in candidates)
        return NeedsChoice(problem, first, others=others)

    def _as_settings(self, scored: _Scored) -> dict[str, object]:
        """Returns the settings that ask for a reading."""
        reading = scored.chosen.reading
        if reading.level is None:
            return {"data.pattern": reading.pattern}
        row = self._rows[scored.labels.where(*scored.classes)][0]
        place = self.tree.places(reading.keeps_parts)[self.tree.folders.codes[row]]
        depth = place.below(reading.wrappers).depths[reading.level]
        but = "".join(f"(?!{re.escape(name)}/)" for name in reading.left_out)
        return {"data.pattern": f"^{'[^/]+/' * depth}{but}(?P<label>[^/]+)/"}
