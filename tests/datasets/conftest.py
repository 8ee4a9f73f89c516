import pytest

from shardline.datasets import listing as listings
from shardline.settings import Data
from tests.helpers import picture, put


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "download"


@pytest.fixture
def scan(tmp_path, root):
    for number in range(1, 9):
        put(tmp_path / f"data/img/{number}.png", picture(number))

    def scan(content, name="labels.csv", **settings):
        file = put(
            tmp_path / "data" / name, content.encode() if isinstance(content, str) else content
        )
        found = listings.scan(str(file), str(root), Data(validation=0, test=0, **settings))
        scan.notes = found.notes
        return {e.path: e.reason if e.outcome else (e.label, e.split) for e in found.examples}

    return scan
