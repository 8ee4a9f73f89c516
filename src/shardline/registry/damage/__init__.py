"""Finds damage in a root, and knows for each kind how to repair it.

Each module has a `find` that yields as it goes. A repair takes them in the order of `ALL`, so that
what is named has been restored or set aside before what names it is looked at.
"""

from collections.abc import Callable, Iterator

from shardline.registry.damage import caches, logs, references, runs, stored
from shardline.registry.damage.finding import Finding

Finder = Callable[[str], Iterator[Finding]]

OF_WHAT_IS_NEEDED: tuple[Finder, ...] = (
    logs.find,
    stored.find_in_models,
    stored.find_in_datasets,
    stored.find_cut_shards,
    references.find,
)
"""While any of these finds something, nothing says for sure what a root still needs."""

ALL: tuple[Finder, ...] = (
    runs.find,
    logs.find,
    stored.find_in_models,
    stored.find_in_datasets,
    caches.find,
    stored.find_in_shards,
    references.find,
)
