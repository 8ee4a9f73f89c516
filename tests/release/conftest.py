import json
import shutil
import tarfile
from pathlib import Path

import pytest

CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
RELEASES = ("ba2deb9", "fda193f", "ddb3f7c")
FIXTURES = {name: Path(__file__).with_name(f"{name}.tar.xz") for name in RELEASES}


@pytest.fixture(scope="session", params=FIXTURES)
def release(request):
    """What a release printed and offered; make_fixture.py says how it was recorded."""
    with tarfile.open(FIXTURES[request.param]) as archive:
        return json.load(archive.extractfile("release.json")) | {"name": request.param}


@pytest.fixture
def folder(release, tmp_path, monkeypatch):
    """The current folder, with the release's `root`, its `photos`, its model code and its specs."""
    shutil.unpack_archive(FIXTURES[release["name"]], tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path
