import shutil

import pytest

from tests import helpers
from tests.inspection.parts import SIDE, SPOTS, add
from tests.sharing import built_once


@pytest.fixture(scope="session")
def settings(tiny_dinov2):
    return tiny_dinov2 | {"data.image_size": SIDE}


@pytest.fixture(scope="session")
def first_day(tmp_path_factory, settings):
    """A run on MVTec AD's layout: 80 good parts to learn from, and defects only to test on."""

    def build(folder):
        add(folder / "source/train/good", "good", range(80))
        add(folder / "source/test/good", "good", range(100, 160))
        for kind in SPOTS:
            add(folder / f"source/test/{kind}", kind, range(100, 110))
        return str(folder), helpers.run(folder / "source", folder / "root", settings)

    return built_once(tmp_path_factory, "first-day", build)


@pytest.fixture
def line(first_day, tmp_path, settings):
    """A copy of that source and root, and a function that runs on them again."""
    for name in ("source", "root"):
        shutil.copytree(f"{first_day[0]}/{name}", tmp_path / name)

    def run(more=None):
        return helpers.run(tmp_path / "source", tmp_path / "root", settings | (more or {}))

    return tmp_path / "source", tmp_path / "root", run
