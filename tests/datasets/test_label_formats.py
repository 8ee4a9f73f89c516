"""However a label file was saved, it reads as the clean one does."""

import io
import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardline import InputError
from shardline.table import filenames
from tests.datasets.label_files import CLEAN, EXPECTED
from tests.helpers import picture, put

SAVED_AS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "big-endian UTF-16": b"\xfe\xff" + CLEAN.encode("utf-16-be"),
    "invisible characters": CLEAN.replace("NA,", "NA\u200b,").replace("é,", "é\u200e\u00a0,"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "semicolons": CLEAN.replace(",", ";"),
    "Excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "a title": "Labels, by hand; 2026\n,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "backslashes": CLEAN.replace("img/", ".\\img\\"),
    "other names": CLEAN.replace("path,label,split", "File Name,CLASS,ml_use"),
    "another case": CLEAN.replace(".png", ".PNG"),
    "no header, below a title": "Photos\n\n"
    + "".join(f"{s},{p},{label}\n" for p, (label, s) in EXPECTED.items()),
    "an index column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "plural titles": CLEAN.replace("path,label", "File names,Labels"),
    "a path column of any name": CLEAN.replace("path,", "Aufnahme,"),
    "TRUE and FALSE for splits": CLEAN.replace("split", "is_valid,Is test")
    .replace("train", "FALSE,FALSE")
    .replace(",test", ",0,1")
    .replace(",val", ",TRUE,no"),
    "another machine's paths": CLEAN.replace("img/", "C:\\Users\\me\\photos\\"),
    "two files joined": CLEAN.replace("img/3", "path,label,split\nimg/3"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_each_way_of_saving_gives_the_clean_file_s_result(scan, form):
    assert scan(SAVED_AS[form]) == EXPECTED


@pytest.mark.parametrize(
    ("label", "encoding"),
    [("кошка", "cp1251"), ("γάτα", "cp1253"), ("żółw", "cp1250")],
)
def test_an_older_encoding_is_named_with_the_labels_that_it_gave(scan, label, encoding):
    saved = CLEAN.replace("café", label).encode(encoding)
    garbled, _ = scan(saved)["img/4.png"]
    assert f"read as windows-1252, which gives {garbled!r}" in scan.notes[0]
    assert encoding in scan.notes[0]
    assert scan(saved, encoding=encoding)["img/4.png"] == (label, "validation")


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-16-le"])
def test_data_encoding_reads_what_is_otherwise_refused_and_yields_to_a_mark(scan, encoding):
    text = CLEAN.replace("café", "猫、")
    for saved in (text.encode(encoding), text.encode("utf-8-sig")):
        assert scan(saved, encoding=encoding)["img/4.png"] == ("猫、", "validation")


@given(st.text("\u200b\u200c\u200d\u200e\u00a0\u00ad\u2060\ufeff\u3000\t\r\0 ", min_size=1))
def test_what_cannot_be_seen_around_a_name_is_no_part_of_it(unseen):
    assert filenames.class_name(f"{unseen}می\u200cرود{unseen}") == "می\u200cرود"


ROWS = [{"file_name": p, "label": label, "split": s} for p, (label, s) in EXPECTED.items()]
AS_JSON = {
    "lines": "\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
    "a list": json.dumps(ROWS, indent=2).encode("utf-16"),
    "a wrapped list": json.dumps({"version": 1, "data": ROWS}, ensure_ascii=False),
    "a map of files": json.dumps({p: {"label": v[0], "set": v[1]} for p, v in EXPECTED.items()}),
    "lists by split": json.dumps(
        {
            split: [
                {"image": r["file_name"], "labels": [r["label"]]}
                for r in ROWS
                if r["split"] == split
            ]
            for split in ("train", "validation", "test")
        }
    ),
}


@pytest.mark.parametrize("form", AS_JSON)
def test_json_gives_the_clean_file_s_result(scan, form):
    assert scan(AS_JSON[form], "labels.json") == EXPECTED


def workbook(**sheets):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(saved)
    return saved.getvalue()


def test_a_workbook_gives_the_clean_file_s_result_and_its_own_row_numbers(scan):
    rows = [["Our photos"], [], *(line.split(",") for line in CLEAN.splitlines())]
    assert scan(workbook(About=[["Ask Sam", "room 4"]], Labels=rows), "l.xlsx") == EXPECTED
    by_split = workbook(
        Train=[["id", "class"], [1, 0], [2.0, 1.0], [9, 1]], Test=[["id", "class"], [3, 1]]
    )
    assert scan(by_split, "l.xlsx") == {
        "1.png": ("0", "train"),
        "2.png": ("1", "train"),
        "9": "row 4: no such file",
        "3.png": ("1", "test"),
    }
    with pytest.raises(InputError, match=r"l\.xlsx is damaged, has a password or is no workbook"):
        scan(by_split[:500], "l.xlsx")


def test_label_studio_s_json_finds_the_files_that_were_uploaded(scan):
    def task(number, *answers):
        results = ({"result": [{"type": "choices", "value": {"choices": [a]}}]} for a in answers)
        data = {"image": f"/data/upload/3/{number:08x}-{number}.png"}
        return {"id": number, "data": data, "annotations": list(results)}

    assert scan(json.dumps([task(1, "dog", "cat"), task(2, "dog"), task(3)]), "export.json") == {
        "img/1.png": ("cat", "train"),
        "img/2.png": ("dog", "train"),
        "img/3.png": "row 3: not yet labelled",
    }


def test_a_list_with_spaces_and_no_header(scan, tmp_path):
    put(tmp_path / "data/img/my photo.png", picture("mine"))
    assert scan("img/1.png 0\r\nimg/my photo.png  1\r\n\r\n", "train.txt") == {
        "img/1.png": ("0", "train"),
        "img/my photo.png": ("1", "train"),
    }
