import shutil
import types

import pytest

from tests import helpers
from tests.sharing import built_once


@pytest.fixture(scope="session")
def two_runs(tmp_path_factory):
    """Two champions in a row, each with a dataset of its own."""

    def build(folder):
        ended = [
            helpers.run(
                helpers.make_source(folder / "source", each), folder / "root", helpers.QUICK
            )
            for each in (40, 42)
        ]
        assert [run["status"] for run in ended] == ["promoted"] * 2
        return folder, ended

    return built_once(tmp_path_factory, "two runs", build)


@pytest.fixture
def used(two_runs, tmp_path):
    """A copy of that root, with its `source`, `runs`, `models` and `datasets`, oldest first."""
    folder, ended = two_runs
    return types.SimpleNamespace(
        root=shutil.copytree(folder / "root", tmp_path / "used root"),
        source=folder / "source",
        runs=[run["id"] for run in ended],
        models=[run["training"]["model"] for run in ended],
        datasets=[run["dataset"]["id"] for run in ended],
    )
