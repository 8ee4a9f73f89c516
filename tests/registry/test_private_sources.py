"""A local root is no more open than the images that went into it."""

import os
import shutil
import stat

import pytest

from shardline.steps import drifting, evaluating, maintaining
from tests import helpers
from tests.helpers import make_source, put


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    assert os.umask(before) == 0o022


@pytest.fixture
def source(tmp_path, usual_umask):
    return make_source(tmp_path / "home/photos", 12)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def open_to_others(root):
    return [path for path in (root, *root.rglob("*")) if mode(path) & 0o077]


def modes(root):
    return {mode(path) for path in (root, *root.rglob("*"))}


def test_a_public_source_changes_nothing(source, root):
    helpers.shard(source, root)
    assert modes(root) == {0o755, 0o644}


@pytest.mark.parametrize("closed", [".", "..", "red", "red/3.jpeg"])
def test_whatever_keeps_others_from_an_image_keeps_them_from_the_root(source, root, closed):
    (source / closed).chmod(0o700)
    helpers.shard(source, root)
    assert open_to_others(root) == []


def test_a_private_folder_above_both_changes_nothing(source):
    source.parent.chmod(0o700)
    helpers.shard(source, root := source.with_name("root"))
    assert modes(root) == {0o755, 0o644}


def test_a_link_is_as_private_as_what_it_leads_to(source, root, tmp_path):
    (vault := tmp_path / "vault").mkdir(0o700)
    (source / "red/3.jpeg").symlink_to((source / "red/3.jpeg").rename(vault / "3.jpeg"))
    helpers.shard(source, root)
    assert open_to_others(root) == []


@pytest.mark.parametrize("closed", ["labels.csv", "photos"])
def test_a_label_file_and_its_images_both_count(source, root, closed):
    rows = "".join(f"photos/{f.parent.name}/{f.name},{f.parent.name}\n" for f in source.glob("*/*"))
    labels = put(source.with_name("labels.csv"), f"path,label\n{rows}".encode())
    source.with_name(closed).chmod(0o700)
    helpers.shard(labels, root)
    assert open_to_others(root) == []


def test_a_private_archive_is_unpacked_in_private(source, root):
    os.chmod(archive := shutil.make_archive(str(source), "zip", source), 0o600)
    helpers.shard(archive, root)
    assert open_to_others(root) == []


def test_the_source_s_group_keeps_its_access(source, root):
    source.chmod(0o750)
    helpers.shard(source, root)
    assert modes(root) == {0o750, 0o640}


@pytest.mark.skipif(os.geteuid() != 0, reason="It gives a folder to another group")
def test_another_group_gains_none(source, root):
    os.chown(source, -1, os.getegid() + 1)
    source.chmod(0o750)
    helpers.shard(source, root)
    assert open_to_others(root) == []


def test_an_open_root_is_closed_and_stays_so(source, root):
    helpers.shard(source, root)
    source.chmod(0o700)
    helpers.shard(source, root)
    source.chmod(0o755)
    helpers.shard(make_source(source, 3, start=12), root)
    assert open_to_others(root) == []


def test_a_folder_that_the_root_shares_with_the_user_s_files_stays_open(source, root):
    theirs = [put(root / name, b"mine") for name in ("notes.txt", "models/notes.txt")]
    source.chmod(0o700)
    helpers.shard(source, root)
    assert set(open_to_others(root)) == {root, *theirs}


def test_later_commands_write_in_private_too(source, root):
    source.chmod(0o700)
    helpers.shard(source, root)
    helpers.cli("train", "--root", root, *helpers.flags(helpers.SMALL | helpers.LINEAR))
    next(root.glob("shards/*/*.tfrecord")).unlink()
    (root / "shardline-root.json").write_text("damaged")
    assert maintaining.repair(str(root)).ok
    assert open_to_others(root) == []


def test_drift_s_gallery_is_as_private_as_its_images(source, root, tmp_path):
    helpers.run(make_source(source), root, helpers.QUICK)
    (week := make_source(tmp_path / "week", 12)).chmod(0o700)
    drifting.drift(helpers.start(root, "drift"), [str(week)])
    assert open_to_others(root) == []


@pytest.mark.parametrize("closed", [".", "red"])
def test_a_report_on_other_images_is_as_private_as_they_are(source, root, tmp_path, closed):
    helpers.run(make_source(source), root, helpers.QUICK)
    week = make_source(tmp_path / "week", 4)
    (week / closed).chmod(0o700)
    evaluating.evaluate_source(helpers.start(root, "evaluate", week))
    assert open_to_others(root) == []
