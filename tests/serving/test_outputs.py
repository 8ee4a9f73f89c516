"""A command replaces only what the same command wrote, and nobody has edited."""

import os
import threading

import pytest

from shardline import InputError, storage
from shardline.records import outputs
from shardline.settings import Settings
from shardline.steps import component_api, predicting
from tests import helpers
from tests.helpers import cli, put

LABELS = b"path,label\n1.png,cat\n"
COMMANDS = [
    "predict PHOTO --csv",
    "predict PHOTO --parquet",
    "predict PHOTO --pick 1 --csv",
    "audit --csv",
    "export -o",
    "compile -o",
    "compare --try train.epochs=1 -o",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_user_s_file_is_refused_before_any_work(root, photos, tmp_path, command):
    file, before = put(tmp_path / "out/labels.csv", LABELS), helpers.contents(root)
    words = [photos[0] if word == "PHOTO" else word for word in command.split()]
    assert f"{file} is not" in cli(*words, file, "--root", root, status=2).stderr
    assert helpers.contents(file.parent) == {file: LABELS}
    assert helpers.contents(root).keys() == before.keys()


@pytest.mark.parametrize("command", ["predict PHOTO --csv", "audit --csv", "compile -o"])
def test_a_command_replaces_its_own_file(root, photos, tmp_path, command):
    words = [photos[0] if word == "PHOTO" else word for word in command.split()]
    outputs.write(str(file := tmp_path / "out"), b"last run's", words[0])
    cli(*words, file, "--root", root)
    assert file.read_bytes() != b"last run's"
    outputs.require_free(str(file), words[0])


def test_no_component_is_written_if_one_is_the_user_s(tmp_path):
    file = put(tmp_path / "parts/train.yaml", b"mine")
    cli("compile", "-o", tmp_path / "parts/all.yaml", "--components", file.parent, status=2)
    assert helpers.contents(file.parent) == {file: b"mine"}


def test_the_predict_component_leaves_a_photo_alone(promoted, photos):
    with pytest.raises(InputError, match="Name another file"):
        component_api.predict(str(promoted), str(photos[1]), str(photos[0]), "", 1, {})


def test_a_file_that_appears_during_the_work_is_left_alone(promoted, photos, tmp_path):
    """A named pipe among the images holds the job up."""
    os.mkfifo(pipe := photos[0].with_name("pipe.png"))
    file = tmp_path / "labels.csv"

    def meanwhile():
        with open(pipe, "wb"):
            file.write_bytes(LABELS)

    threading.Thread(target=meanwhile, daemon=True).start()
    with pytest.raises(InputError, match="Name another file"):
        predicting.to_file(str(promoted), str(pipe.parent), str(file), None, 1, Settings())
    assert file.read_bytes() == LABELS


@pytest.fixture(params=["local", "gcs", "s3"])
def path(request, tmp_path):
    """Of a file that `audit` has written."""
    folder = str(tmp_path)
    if request.param == "gcs":
        folder = request.getfixturevalue("gcs").upload(put(tmp_path / "a/b", b"").parent, "out")
    elif request.param == "s3":
        folder = request.getfixturevalue("s3")
    outputs.write(path := f"{folder}/table.csv", b"first", "audit")
    return path


def test_an_unedited_file_is_replaced(path):
    outputs.write(path, b"second", "audit")
    assert storage.read(path) == b"second"


def test_an_edited_file_is_kept(path):
    storage.write(path, b"First")
    with pytest.raises(InputError, match="has been edited"):
        outputs.write(path, b"second", "audit")


def test_another_command_s_file_is_kept(path):
    with pytest.raises(InputError, match="`shardline audit` wrote"):
        outputs.write(path, b"second", "predict")


def test_an_empty_file_is_replaced(path):
    storage.write(path, b"")
    outputs.write(path, b"second", "predict")
    assert storage.read(path) == b"second"


def test_a_kill_between_the_note_and_the_file_blocks_nothing(path):
    for unpublished in (b"second", b"third"):
        outputs.write(path, unpublished, "audit")
        storage.write(path, b"first")
    outputs.write(path, b"fourth", "audit")
    assert storage.read(path) == b"fourth"


def test_a_file_that_was_made_private_stays_so(tmp_path):
    outputs.write(str(file := tmp_path / "table.csv"), b"first", "audit")
    file.chmod(0o600)
    outputs.write(str(file), b"second", "audit")
    assert file.stat().st_mode & 0o077 == 0


def test_a_pipe_is_not_taken_for_an_empty_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        outputs.write(str(pipe), b"first", "audit")
