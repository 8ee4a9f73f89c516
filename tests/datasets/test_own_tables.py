"""Tables that Shardline wrote are told by their columns, and are not taken for labels."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardline
from shardline import InputError
from shardline.base import spreadsheet
from shardline.settings import Settings, parsing
from shardline.steps import auditing, predicting, scanning
from tests import helpers
from tests.datasets.downloads import Read
from tests.helpers import COLOURS, make_source, put

OF_EVERY_IMAGE = [
    "answers.csv",
    "answers.parquet",
    "answers.json",
    "sorted.tsv",
    "saved.xlsx",
    "doubts.csv",
]
WRITTEN = [*OF_EVERY_IMAGE, "doubts.json", "scored.csv", "left-out.csv"]
HEADERS = {
    "several labels": "source,labels,probabilities,error,needs_review,reason",
    "with source renamed": "path,label,probability,error,needs_review,reason",
    "the first release's answers": "source,label,probability,error",
    "the first release's scores": "path,id,label,predicted,probability,correct,champion_predicted",
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A folder with `photos`, their `root`, and a table of each kind about them."""
    folder = tmp_path_factory.mktemp("written")
    photos, root = make_source(folder / "photos", 20), folder / "root"
    ended = helpers.run(photos, root, helpers.QUICK)
    for name in ("answers.csv", "answers.parquet"):
        predicting.to_file(str(root), str(photos), str(folder / name), None, 1, Settings())
    answers = shardline.Classifier.load(root).predict(photos)
    (folder / "answers.json").write_text(json.dumps([a.model_dump() for a in answers]))
    audit = auditing.audit(helpers.start(root, "audit"))
    suspect = {"path": "red/0.png", "label": "red", "suggested": "blue", "score": 1, "likely": True}
    (folder / "doubts.json").write_text(json.dumps({"suspects": [suspect], "outliers": []}))
    shutil.copy(root / audit.table, folder / "doubts.csv")
    shutil.copy(root / ended["evaluation"]["predictions"], folder / "scored.csv")
    shutil.copy(root / ended["dataset"]["findings"], folder / "left-out.csv")

    rows = [row[::-1] for row in csv.reader((folder / "answers.csv").read_text().splitlines())]
    rows[0] = [title.replace("_", " ").title() for title in rows[0]]
    (folder / "sorted.tsv").write_text("\n".join(map("\t".join, rows)), "utf-16")
    book = openpyxl.Workbook()
    for row in [["Checked on Monday", "by me"], *rows]:
        book.active.append(row)
    book.save(folder / "saved.xlsx")
    return folder


@pytest.fixture
def photos(written, tmp_path):
    return shutil.copytree(written / "photos", tmp_path / "photos")


@pytest.fixture
def flat(tmp_path):
    """Images whose folder and names say nothing."""
    for number in range(12):
        put(tmp_path / f"flat/{number}.png", helpers.picture(number))
    return tmp_path / "flat"


def table(file, header, label="cat"):
    """Half of the images of `flat` are a dog."""
    titles = header.split(",")
    cells = [
        {"label": (name := label if number % 2 else "dog"), "labels": name}
        | dict.fromkeys(["path" if "path" in titles else "source"], f"{number}.png")
        for number in range(12)
    ]
    return put(file, spreadsheet.encode(titles, ([c.get(t) for t in titles] for c in cells)))


def preview(source, settings=None):
    checked = parsing.build(helpers.SMALL, settings or {})
    return scanning.preview(str(source), str(source.with_name("new root")), checked)


@pytest.mark.parametrize("settings", [{}, {"data.label_column": "label"}])
@pytest.mark.parametrize("name", WRITTEN)
def test_in_a_source_it_is_passed_over_and_named(written, photos, name, settings):
    shutil.copy(written / name, photos)
    read = preview(photos, settings)
    assert read.layout == "class folders"
    assert [note for note in read.notes if "Shardline wrote" in note and name in note]


def test_answers_do_not_correct_the_folders(written, photos):
    text = (written / "answers.csv").read_text().replace(str(written / "photos"), str(photos))
    put(photos / "results.csv", text.replace(".png,red,", ".png,blue,").encode())
    assert preview(photos).class_counts == dict.fromkeys(COLOURS, 20)


def test_in_an_archive_too(written, photos):
    shutil.copy(written / "answers.csv", photos)
    shutil.make_archive(str(photos), "zip", photos)
    assert preview(photos.with_suffix(".zip")).layout == "class folders"


@pytest.mark.parametrize("kind", HEADERS)
def test_it_does_not_compete_with_a_label_file(flat, kind):
    table(flat / "labels.csv", "path,label")
    table(flat / "guesses.csv", HEADERS[kind], "fox")
    assert preview(flat).classes == ["cat", "dog"]


def test_images_with_only_our_answers_have_no_labels(flat):
    table(flat / "results.csv", HEADERS["the first release's answers"])
    with pytest.raises(InputError, match=r"(?s)no class folders.*Shardline wrote 'results.csv'"):
        preview(flat)


@pytest.mark.parametrize("name", ["scored.csv", "left-out.csv"])
def test_a_run_s_tables_are_refused_as_the_source(written, name):
    with pytest.raises(InputError, match="Shardline wrote"):
        preview(written / name)


@pytest.mark.parametrize("name", OF_EVERY_IMAGE)
def test_as_the_source_it_is_a_label_file_wherever_it_lies(written, tmp_path, name):
    read = preview(Path(shutil.copy(written / name, tmp_path)))
    assert read.class_counts == dict.fromkeys(COLOURS, 20)
    assert "Unless a person has checked its labels" in read.notes[0]


def test_images_that_were_named_from_the_current_folder_are_found(written, photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    predicting.to_file(str(written / "root"), "photos", "out/today/a.csv", None, 1, Settings())
    assert preview(photos.parent / "out/today/a.csv").classes == [*COLOURS]


def test_odd_names_and_classes_come_back_as_they_were(tmp_path, monkeypatch):
    classes = dict(zip(["=1+1", "a;b", "'@x"], COLOURS.values(), strict=True))
    source, root = make_source(tmp_path / "source", 20, classes), tmp_path / "root"
    helpers.run(source, root, helpers.QUICK)
    names = ["-a.png", "two\nlines.png", "=b.png", '"c", d.png', "'+e.png", "f.png"]
    wanted = {name: list(classes)[at % 3] for at, name in enumerate(names)}
    for name, label in wanted.items():
        put(tmp_path / "new" / name, helpers.picture(name, classes[label]))
    monkeypatch.chdir(tmp_path / "new")
    helpers.cli("predict", "--root", root, "--csv", "answers.csv", "--", *names)
    picked = predicting.pick(str(root), names, None, len(names))
    header, *rows = csv.reader(io.StringIO(predicting.label_file(picked).decode(), newline=""))
    with open("picked.csv", "w", newline="") as file:
        csv.writer(file).writerows([header, *([path, said, said] for path, _, said in rows)])
    audited = root / auditing.audit(helpers.start(root, "audit")).table

    assert {p: e.label for p, e in Read(tmp_path / "new/answers.csv").images.items()} == wanted
    by_hand = Read(tmp_path / "new/picked.csv")  # Here `a;b` is a list, as a person would mean it.
    assert {p: ";".join(json.loads(e.label)) for p, e in by_hand.images.items()} == wanted
    assert Read(Path(shutil.copy(audited, tmp_path))).classes == dict.fromkeys(classes, 20)
    for file in (Path("answers.csv"), audited):
        cells = [cell for row in csv.reader(file.open(newline="")) for cell in row]
        assert [cell for cell in cells if re.match(r"[=+@]|-\D", cell)] == []


@given(st.text("'=+-@1a \t"))
def test_any_cell_reads_back(cell):
    (written,) = next(csv.reader(io.StringIO(spreadsheet.encode([cell], []).decode())))
    assert spreadsheet.as_written(written) == cell


@pytest.mark.parametrize("name", ["predictions.csv", "findings.csv"])
def test_a_label_file_that_is_only_named_as_ours_is_read(flat, name):
    table(flat / name, "path,label")
    assert preview(flat).classes == ["cat", "dog"]


def test_another_program_s_predictions_yield_to_a_label_file(flat):
    table(flat / "tags.csv", "path,label")
    table(flat / "predictions.csv", "path,label", "fox")
    assert preview(flat).classes == ["cat", "dog"]


def test_and_to_labels_in_the_files_names(flat):
    table(flat / "predictions.csv", "path,label", "fox")
    for number in range(260):
        name = ("hen", "owl")[number % 2]
        put(flat / f"{name}.{number}.png", helpers.picture((name, number)))
    assert preview(flat).classes == ["hen", "owl"]


def test_a_label_file_may_share_some_of_our_titles(flat):
    labels = table(flat / "labels.csv", "path,label,source,probability,error")
    assert preview(labels).classes == ["cat", "dog"]


def test_the_suggestions_of_a_pick_are_no_labels(written, flat):
    picked = predicting.pick(str(written / "root"), [str(flat)], None, 12)
    put(flat / "to-label.csv", predicting.label_file(picked))
    with pytest.raises(InputError, match="no class folders"):
        preview(flat)
    with pytest.raises(InputError, match="no label"):
        preview(flat / "to-label.csv")
