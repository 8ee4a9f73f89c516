"""The feature store computes each image once, can drop one, and stays a few files."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline.records.features import POOLED_ONLY, FeatureLayout
from shardline.registry import features
from shardline.registry.features import FeatureStore

WITH_PATCHES = FeatureLayout(shapes={"pooled": (2,), "patches": (2, 2)})


def ids_of(numbers):
    return np.array([b"%016d" % number for number in sorted(numbers)], "S16")


def rows_of(ids):
    return np.float32([[int(id) + column for column in range(6)] for id in ids]).reshape(-1, 6)


def get(root, layout, numbers):
    """Returns the numbers of the images that had to be computed, and checks every row."""
    ids, computed = ids_of(numbers), []

    def compute(is_missing):
        computed.extend(map(int, ids[is_missing]))
        return [(ids[is_missing], rows_of(ids[is_missing]))] if is_missing.any() else []

    table = FeatureStore(str(root), "0" * 16, layout).get(ids, layout.names, compute)
    np.testing.assert_array_equal(table.vectors, rows_of(ids))
    return set(computed)


@pytest.mark.parametrize("layout", [POOLED_ONLY, WITH_PATCHES])
def test_a_year_of_runs_leaves_few_files_and_computes_nothing_twice(root, layout):
    for day in range(1, 80):
        assert get(root, layout, range(day)) == {day - 1}
    assert len(list(root.glob("features/*/*"))) <= 17 * len(layout.names)


@pytest.mark.parametrize("layout", [POOLED_ONLY, WITH_PATCHES])
def test_a_dropped_image_is_in_no_file(root, layout):
    get(root, layout, range(5))
    get(root, layout, range(6))
    for file in root.glob("features/*/*.details.parquet"):  # As a killed write leaves one.
        file.with_name(f"{file.name[1:20]}0.details.parquet").write_bytes(file.read_bytes())
    dropped = ids_of([2, 5])
    features.drop(str(root), lambda ids: np.isin(ids, dropped))
    stored = b"".join(file.read_bytes() for file in root.glob("features/*/*"))
    assert stored
    assert not any(id in stored for id in dropped.tolist())
    assert get(root, layout, range(6)) == {2, 5}


@settings(max_examples=15)
@given(st.lists(st.tuples(st.booleans(), st.sets(st.integers(0, 30), min_size=1)), max_size=8))
def test_only_what_was_never_stored_or_was_dropped_is_computed(tmp_path_factory, actions):
    root, stored = tmp_path_factory.mktemp("store"), set()
    for is_drop, numbers in actions:
        if is_drop:
            features.drop(str(root), functools.partial(np.isin, test_elements=ids_of(numbers)))
            stored -= numbers
        else:
            assert get(root, WITH_PATCHES, numbers) == numbers - stored
            stored |= numbers
