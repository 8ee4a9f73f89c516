import shutil

import pytest

from tests import helpers
from tests.sharing import built_once


@pytest.fixture(scope="session")
def sharded(tmp_path_factory):
    """84 training images, so ten batches of 8, and 15 for validation, which need padding."""

    def build(folder):
        for split, each in (("train", 28), ("validation", 5), ("test", 4)):
            helpers.make_source(folder / "source" / split, each)
        helpers.shard(folder / "source", folder / "root")
        return folder / "root"

    return built_once(tmp_path_factory, "sharded", build)


@pytest.fixture
def root(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "root")
