import shutil
import types

import pytest

from tests import helpers


@pytest.fixture(scope="session")
def two_nights(tmp_path_factory):
    """Two champions in a row, each with a dataset of its own."""
    folder = tmp_path_factory.mktemp("two nights")
    ended = [
        helpers.run(helpers.make_source(folder / "source", each), folder / "root", helpers.QUICK)
        for each in (40, 42)
    ]
    assert [run["status"] for run in ended] == ["promoted"] * 2
    return folder, ended


@pytest.fixture
def used(two_nights, tmp_path):
    """A copy of that root, with its `source`, `runs`, `models` and `datasets`, oldest first."""
    folder, ended = two_nights
    return types.SimpleNamespace(
        root=shutil.copytree(folder / "root", tmp_path / "used root"),
        source=folder / "source",
        runs=[run["id"] for run in ended],
        models=[run["training"]["model"] for run in ended],
        datasets=[run["dataset"]["id"] for run in ended],
    )
