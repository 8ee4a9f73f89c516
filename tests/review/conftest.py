import shutil

import pytest

from tests import helpers
from tests.sharing import built_once


@pytest.fixture(scope="session")
def trained(tmp_path_factory, tiny_weights):
    """A source with two red pictures filed under blue, and its root. Do not change them."""

    def build(folder):
        source = helpers.make_source(folder / "source", 60)
        for number in range(2):
            helpers.put(
                source / f"blue/wrong{number}.png", helpers.picture(number, helpers.COLOURS["red"])
            )
        assert helpers.run(source, folder / "root", tiny_weights)["status"] == "promoted"
        return folder

    return built_once(tmp_path_factory, "trained", build)


@pytest.fixture
def source(trained, tmp_path):
    return shutil.copytree(trained / "source", tmp_path / "source")


@pytest.fixture
def root(trained, source, tmp_path, tiny_weights):
    """Its newest dataset is of the copy of the source."""
    helpers.shard(
        source, root := shutil.copytree(trained / "root", tmp_path / "root"), tiny_weights
    )
    return root
