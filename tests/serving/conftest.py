import shutil

import pytest

from tests import helpers
from tests.helpers import COLOURS, picture, put
from tests.sharing import built_once

SETTINGS = {"train.epochs": 12, "data.validation": 0.2}


@pytest.fixture(scope="session")
def promoted(tmp_path_factory):
    """A root whose champion, a convnet, has followed a linear model. Do not change it."""

    def build(folder):
        source, root = helpers.make_source(folder / "source", 60), folder / "root"
        for settings in (helpers.QUICK, SETTINGS):
            assert helpers.run(source, root, settings)["status"] == "promoted"
        return root

    return built_once(tmp_path_factory, "promoted", build)


@pytest.fixture
def root(promoted, tmp_path):
    return shutil.copytree(promoted, tmp_path / "root")


@pytest.fixture
def photos(tmp_path):
    """One new picture of each class, in the order of the classes."""
    return [put(tmp_path / "photos" / f"{n}.png", picture(n, c)) for n, c in COLOURS.items()]
