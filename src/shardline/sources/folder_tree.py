"""Reduces a source's folders to what could be classes, by taking out splits, parts and wrappers.

For example, `download/train/fold_1/cat/tabby/` is in the training split, and has the two levels
`cat` and `tabby`.
"""

import collections
import statistics
from collections.abc import Collection
from typing import Literal, NamedTuple

from shardline.records.datasets import Split
from shardline.sources import levels
from shardline.table import filenames
from shardline.table.examples import Examples

Folders = tuple[str, ...]

_DEEPEST = 8
_NEARLY_ALL = 0.8
_ASIDE_BELOW = 4
"""A folder such as `docs` is no class if the usual one beside it has this many times its images."""


class Place(NamedTuple):
    """What a folder's path says about its images."""

    split: Split | Literal[""] = ""
    names: Folders = ()
    """The names that could be classes, from the outermost in."""
    depths: tuple[int, ...] = ()
    """The position in the path of each of `names`."""
    is_outside: bool = False
    """Whether it lies beside the folders that hold the dataset, as `docs/` does beside `train/`."""

    def below(self, wrappers: Collection[str]) -> "Place":
        """Returns the place without these names at its start."""
        is_wrapped = len(self.names) > 1 and self.names[0] in wrappers
        inner = self._replace(names=self.names[1:], depths=self.depths[1:])
        return inner.below(wrappers) if is_wrapped else self


class FolderTree:
    """The folders of a source, with the number of images in each."""

    def __init__(self, examples: Examples) -> None:
        self.folders = examples.folders()
        self.is_image = examples.where("outcome", "")
        if (is_named := self.is_image & examples.matching(filenames.IMAGE_EXTENSION)).any():
            self.is_image = is_named
        self._images: dict[str, int] = self.folders.counts(self.is_image)
        self._inside: dict[Folders, collections.Counter[str]] = {}
        for folder, count in self._images.items():
            for depth, name in enumerate(path := _parts(folder)):
                self._inside.setdefault(path[:depth], collections.Counter())[name] += count

    def places(self, keeps_parts: bool = False) -> list[Place]:
        """Returns the place of each of `folders.values`.

        With `keeps_parts`, generic names such as `batch_1` count as possible classes.
        """
        found: dict[Folders, Place] = {(): Place()}

        def place(path: Folders) -> Place:
            if path not in found:
                above = place(path[:-1])
                found.update(self._children(path[:-1], above, keeps_parts, found))
                found.setdefault(path, _with_name(above, path[-1], len(path) - 1))
            return found[path]

        return [place(_parts(folder)) for folder in self.folders.values]

    def _children(
        self, parent: Folders, above: Place, keeps_parts: bool, placed: Collection[Folders]
    ) -> dict[Folders, Place]:
        """Places the folders in `parent`. What a folder is depends on those beside it."""
        sizes = self._inside.get(parent)
        if not sizes or above.is_outside or (*parent, next(iter(sizes))) in placed:
            return {}
        below = {name: set(self._inside.get((*parent, name), ())) for name in sizes}
        usual = statistics.median(sizes.values())
        asides = {n for n in sizes if levels.is_aside(n) and _ASIDE_BELOW * sizes[n] < usual}
        repeats = {name for name in sizes if self._repeats_siblings(parent, name)}
        others = {name: below[name] for name in sizes if name not in asides | repeats}
        splits = {} if above.split else self._splits(parent, others)
        generic = [name for name in others if levels.is_generic_folder(name)]
        skipped = {name for name in generic if len(below[name]) > 1}
        if len(generic) == len(others) and not keeps_parts:
            skipped = set(generic)
        elif sum(map(sizes.__getitem__, skipped)) < _NEARLY_ALL * sum(
            map(sizes.__getitem__, others)
        ):
            skipped = set()
        is_top = not above.names

        def place(name: str) -> Place:
            if name in splits:
                twins = [other for other in splits if splits[other] == splits[name]]
                inner = above._replace(split=splits[name])
                is_class = len({_besides_split(other) for other in twins}) > 1
                return _with_name(inner, _besides_split(name), len(parent)) if is_class else inner
            if is_top and (splits or name in asides or (skipped and name not in skipped | repeats)):
                return above._replace(is_outside=True)
            is_doubled = above.split and name == parent[-1] and below[name]  # By unzipping.
            if name in skipped | repeats or is_doubled:
                return above
            return _with_name(above, name, len(parent))

        return {(*parent, name): place(name) for name in sizes}

    def possible_copies(self) -> list[str]:
        """Returns the folders that hold a folder with the name of one beside them."""
        return [
            "/".join(path)
            for path, inside in self._inside.items()
            if path
            and not filenames.split_within(path[-1])
            and any(name != path[-1] and name in self._inside[path[:-1]] for name in inside)
        ]

    def _repeats_siblings(self, parent: Folders, name: str) -> bool:
        """Returns whether a folder mostly holds the folders beside it once more."""
        sizes = self._inside[parent]
        inside = self._inside.get((*parent, name)) or collections.Counter[str]()
        shared = [child for child in inside if child in sizes and child != name]
        is_telling = len(shared) > 1 or any(inside[child] == sizes[child] for child in shared)
        return is_telling and 2 * sum(map(inside.__getitem__, shared)) > sizes[name]

    def _splits(self, parent: Folders, below: dict[str, set[str]]) -> dict[str, Split]:
        """Returns the folders in `parent` that are splits. `train` may be a class, beside `bus`."""
        named = {name: split for name in below if (split := filenames.split_within(name))}
        if not named or (parent and "/".join(parent) in self._images):
            return {}
        if len(set(named.values())) > 1:  # Such as seg_train and seg_test.
            shared = collections.Counter(child for name in named for child in below[name])
            are_alike = len({_besides_split(name) for name in named}) < len(named)
            has_same_classes = sum(count > 1 for count in shared.values()) > 1
            if has_same_classes or len(named) == len(below):
                return named
            if are_alike and not all(map(levels.only_holds, named)):
                return named
        plain = {name: split for name, split in named.items() if levels.only_holds(name)}
        nested = [name for name in plain if below[name]]
        has_classes = any(
            "/".join((*parent, name)) in self._images and not levels.is_generic_folder(name)
            for name in below.keys() - plain.keys()
        )
        is_likely = len(nested) > 1 or (not has_classes and (nested or len(plain) == len(below)))
        return plain if is_likely else {}


def _parts(folder: str) -> Folders:
    return tuple(folder.split("/")[:_DEEPEST]) if folder else ()


def _with_name(place: Place, name: str, depth: int) -> Place:
    if place.is_outside or not name:
        return place
    return place._replace(names=(*place.names, name), depths=(*place.depths, depth))


def _besides_split(name: str) -> str:
    """Returns what a split folder's name says besides the split, such as `cat` for `train_cat`."""
    return " ".join(word for word in filenames.words(name) if not levels.only_holds(word))


def wrappers(places: list[Place], kept: Collection[str]) -> list[str]:
    """Returns the names that enclose all the classes of a split, except those in `kept`."""
    found: list[str] = []
    while True:
        inside: dict[str, dict[str, set[Folders]]] = collections.defaultdict(dict)
        for place in (place.below(found) for place in places if place.names):
            inside[place.split].setdefault(place.names[0], set()).add(place.names[1:])
        classes = {name for tops in inside.values() if len(tops) > 1 for name in tops}
        alone = {n for tops in inside.values() for n in tops if len(tops[n] - {()}) > 1}
        if not (new := alone - classes - {*kept, *found}):
            return found
        found += sorted(new)
