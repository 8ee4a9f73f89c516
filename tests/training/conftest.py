import shutil

import pytest

from tests import helpers


@pytest.fixture(scope="session")
def sharded(tmp_path_factory):
    """84 training images, so ten batches of 8, and 15 for validation, which need padding."""
    folder = tmp_path_factory.mktemp("sharded")
    for split, each in (("train", 28), ("validation", 5), ("test", 4)):
        helpers.make_source(folder / "source" / split, each)
    helpers.shard(folder / "source", folder / "root")
    return folder / "root"


@pytest.fixture
def root(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "root")
