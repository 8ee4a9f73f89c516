"""A run with nothing new ends after a quick scan of the listing, which must miss no change."""

import os
import shutil

import pytest

from shardline.datasets import dataset as datasets
from shardline.steps import scanning
from tests import helpers
from tests.helpers import COLOURS, QUICK, picture, put


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    source = helpers.make_source(folder / "source")
    helpers.run(source, folder / "root", QUICK)
    return folder, shutil.copytree(folder, tmp_path_factory.mktemp("kept") / "copy")


@pytest.fixture
def source(trained):
    folder, kept = trained
    shutil.rmtree(folder)
    return shutil.copytree(kept, folder) / "source"


@pytest.fixture
def root(source):
    return source.with_name("root")


@pytest.fixture
def next_run(source, root):
    """The last run found nothing new. Returns a function that starts the next."""

    def start(settings=None, **options):
        return helpers.start(root, "run", source, QUICK | (settings or {}), **options)

    assert not scanning.scan(start()).changed
    return start


def quick_scan(run):
    return scanning.quick_scan_if_unchanged(run, run.request.source, datasets.previous(run.root))


def test_it_says_and_returns_what_a_whole_scan_does(next_run, root, capsys):
    assert quick_scan(next_run()) is not None
    capsys.readouterr()

    def scanned():
        result, lines = scanning.scan(next_run()), capsys.readouterr().err.splitlines()
        return result, [line for line in lines if '"say"' in line]

    short = scanned()
    for file in root.glob("cache/scan-*.json"):
        file.write_text("{")
    assert quick_scan(next_run()) is None
    assert scanned() == short
    assert "Classes" in short[1][1]


def rewrite_and_keep_the_time(source):
    before = (file := source / "red/0.png").stat()
    file.write_bytes(picture("other", COLOURS["red"]).ljust(before.st_size, b"\0"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        lambda source: put(source / "red/new.png", picture("new")),
        lambda source: (source / "red/0.png").unlink(),
        lambda source: (source / "red/0.png").rename(source / "green/moved.png"),
        rewrite_and_keep_the_time,
    ],
)
def test_any_change_of_a_file_is_seen(next_run, source, change):
    change(source)
    assert scanning.scan(next_run()).changed


def test_settings_force_and_a_missing_shard_are_seen(next_run, root):
    assert scanning.scan(next_run(force=True)).changed
    assert scanning.scan(next_run({"data.exclude": "red/1.*"})).changed
    assert not scanning.scan(next_run()).changed
    for shard in root.glob("shards/*/*.tfrecord"):
        shard.unlink()
    assert scanning.scan(next_run()).changed
