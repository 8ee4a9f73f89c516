"""Finds groups of images that resemble each other and no class. Each may be a new class."""

import numpy as np
from scipy.sparse import csgraph

from shardline.registry.features import Vectors
from shardline.table.columnar import Rows

_NEIGHBOURS = 3
_FEWEST_IMAGES = 5


def groups(unfamiliar: Vectors, to_labelled: Vectors) -> list[Rows]:
    """Returns the rows of each group among some unfamiliar images, the largest group first.

    `unfamiliar` has their embeddings as unit vectors, and `to_labelled` the cosine of each with its
    nearest labelled image. Two images are linked if both are closer to each other than to any
    labelled image. An image needs several links, so that a chain of pairs does not make a group.
    """
    cosines = unfamiliar @ unfamiliar.T
    are_linked = cosines > np.maximum(to_labelled[:, None], to_labelled)
    np.fill_diagonal(are_linked, False)
    is_member = are_linked.sum(1) >= _NEIGHBOURS
    # Two new kinds may both be closer to each other than to a class, so only near links count.
    nearest = np.argsort(np.argsort(-cosines, 1), 1) <= 2 * _NEIGHBOURS
    links = are_linked & nearest & is_member & is_member[:, None]
    numbers = csgraph.connected_components(links, directed=False)[1]
    found = (np.flatnonzero(numbers == number) for number in np.unique(numbers))
    return sorted((rows for rows in found if len(rows) >= _FEWEST_IMAGES), key=len, reverse=True)
