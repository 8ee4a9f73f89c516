"""Frames as a line delivers them: in a video, or as files that keep arriving in a folder."""

import contextlib
import csv
import json
import signal
import subprocess
import sys

import av
import numpy as np
import pytest

from shardline import Classifier
from shardline.steps.watching import Journal
from tests import helpers
from tests.helpers import COLOURS, cli, cli_json, picture, put, until


@pytest.fixture
def film(tmp_path):
    """One second of each colour, at 10 frames a second."""
    with av.open(str(file := tmp_path / "line #1.MP4"), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 10, width=48, height=32, bit_rate=1_000_000)
        for number, colour in enumerate(np.repeat(list(COLOURS.values()), 10, 0)):
            pixels = np.uint8(helpers.decode(picture(number, colour, (48, 32))))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return file


def test_a_video_is_labelled_at_the_chosen_rate(promoted, film, tmp_path):
    answers = cli_json("predict", film, "--root", promoted, "--fps", 2)
    assert [a["source"] for a in answers] == [f"{film}#t={n / 2:.3f}" for n in range(6)]
    assert [a["label"] for a in answers] == [name for name in COLOURS for _ in range(2)]
    assert len(Classifier.load(promoted).predict(film, fps=100)) == 30
    cli("predict", film, "--root", promoted, "--csv", table := tmp_path / "a.csv")
    assert [row["label"] for row in rows_of(table)] == list(COLOURS)


def test_a_broken_video_is_named_and_stops_nothing_else(promoted, film, tmp_path):
    cut = put(tmp_path / "cut.mp4", film.read_bytes()[:500])
    broken, missing, *others = Classifier.load(promoted).predict([cut, tmp_path / "no.mp4", film])
    assert "cannot be read as a video" in broken.error
    assert "No such file" in missing.error
    assert [answer.label for answer in others] == list(COLOURS)
    assert "more than 0" in cli("predict", film, "--root", promoted, "--fps", 0, status=2).stderr


def rows_of(table):
    return list(csv.DictReader(table.read_text().splitlines())) if table.exists() else []


@contextlib.contextmanager
def watching(folder, root, *options):
    words = helpers.command_line(
        "predict", folder, "--root", root, "--watch", *options, python=sys.executable
    )
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_each_file_is_answered_once_when_it_is_whole_also_after_a_kill(promoted, tmp_path):
    folder, table = tmp_path / "frames", tmp_path / "answers.csv"
    slow = picture("slow", COLOURS["red"], (200, 200), "JPEG")
    put(folder / "slow.jpg", slow[: len(slow) // 2])
    put(folder / "1.png.part", picture(1))
    put(folder / "1.png", picture(1, COLOURS["blue"]))
    with watching(folder, promoted, "--csv", table):
        until(lambda: rows_of(table))
        put(folder / "slow.jpg", slow)
        until(lambda: len(rows_of(table)) == 2)
    put(folder / "later/2.png", picture(2, COLOURS["green"]))
    with watching(folder, promoted, "--csv", table) as process:
        until(lambda: len(rows_of(table)) == 3)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
    assert [(row["source"], row["label"]) for row in rows_of(table)] == [
        (f"{folder}/1.png", "blue"),
        (f"{folder}/slow.jpg", "red"),
        (f"{folder}/later/2.png", "green"),
    ]


def test_without_a_table_it_prints_lines_and_remembers_too(promoted, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name, colour in list(COLOURS.items())[:2]:
        put(tmp_path / f"frames/{name}.png", picture(name, colour))
        with watching(tmp_path / "frames", promoted, "--json") as process:
            assert json.loads(process.stdout.readline())["label"] == name
            process.send_signal(signal.SIGINT)
            assert (process.stdout.read(), process.wait()) == ("", 0)


@pytest.mark.parametrize("lost", [1, 4, 6])
def test_a_kill_within_a_row_loses_and_repeats_nothing(tmp_path, lost):
    file, table = tmp_path / "journal", tmp_path / "a.csv"
    journal = Journal(file, table)
    for name in ("a", "b"):
        journal.record(name, "v1", [{"source": name, "label": "ok"}])
    whole = table.read_bytes()
    table.write_bytes(whole[:-lost])
    journal = Journal(file, table)
    assert list(journal.done) == ["a"]
    journal.record("b", "v1", [{"source": "b", "label": "ok"}])
    assert (table.read_bytes(), list(Journal(file, table).done)) == (whole, ["a", "b"])


def test_someone_else_s_table_is_left_alone(promoted, tmp_path):
    table = put(tmp_path / "mine.csv", b"path,label\n")
    done = cli("predict", tmp_path, "--root", promoted, "--watch", "--csv", table, status=2)
    assert "nothing is added" in done.stderr
    assert table.read_bytes() == b"path,label\n"
