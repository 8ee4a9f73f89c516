import json
import tarfile
from pathlib import Path

import pytest

FIXTURE = Path(__file__).with_name("format1.tar.xz")


@pytest.fixture(scope="session")
def release():
    """What the release printed and offered; make_fixture.py says how it was recorded."""
    with tarfile.open(FIXTURE) as archive:
        return json.load(archive.extractfile("release.json"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with the release's `root`, its `photos`, its model code and its specs."""
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path
