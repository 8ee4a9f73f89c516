"""What the rows and columns of a label file mean."""

import csv
import io
import json
import shlex
import shutil

import pyarrow.parquet as pq
import pytest

from shardline import InputError
from shardline.settings import parsing
from tests import helpers
from tests.datasets.label_files import CLEAN, EXPECTED
from tests.helpers import picture, put


def labels_of(scan, title, cells, **settings):
    rows = "".join(f'img/{n}.png,"{cell}"\n' for n, cell in enumerate(cells, 1))
    return [label for label, _ in scan(f"file,{title}\n{rows}", **settings).values()]


@pytest.mark.parametrize(
    ("title", "form"),
    [
        ("label", ";".join),
        ("label", " | ".join),
        ("label", ", ".join),
        ("tags", " ".join),
        ("label", lambda names: repr(list(names))),
    ],
)
def test_lists_in_a_cell_are_several_labels(scan, title, form):
    sets = [["a", "b"], ["a"], ["a", "c"], ["b", "c"], ["a", "b", "c"]]
    assert labels_of(scan, title, map(form, sets)) == list(map(json.dumps, sets))


def test_words_of_a_name_stay_one_label_unless_the_user_says_otherwise(scan):
    names = ["sea lion", "sea eagle", "golden eagle", "mountain lion"]
    assert labels_of(scan, "labels", names) == names
    assert not any("multi_label" in note for note in scan.notes)
    doubtful = ["sea", "sea sunset", "forest", "forest sunset"]
    assert labels_of(scan, "label", doubtful) == doubtful
    assert any("data.multi_label=true" in note for note in scan.notes)
    assert labels_of(scan, "label", doubtful, multi_label=True)[1] == '["sea", "sunset"]'


def test_a_row_of_zeros_and_a_repeated_row_have_their_meaning_with_several_labels(scan):
    marks = scan("file,cat,dog\nimg/1.png,1,0\nimg/2.png,0,0\nimg/3.png,0.0,1.0\n")
    assert [label for label, _ in marks.values()] == ['["cat"]', "[]", '["dog"]']
    with_site = "file,cat,habitat,dog\nimg/1.png,1,a,0\nimg/2.png,1,b,1\nimg/3.png,0,a,1\n"
    assert [label for label, _ in scan(with_site).values()] == [
        '["cat"]',
        '["cat", "dog"]',
        '["dog"]',
    ]
    with pytest.raises(
        InputError, match=r"in 'habitat', set data.label_column(.|\n)*multi_label=true"
    ):
        scan(with_site + "img/4.png,0,b,0")
    repeated = "file,label\nimg/1.png,cat\nimg/1.png,dog\nimg/2.png,cat\n"
    assert scan(repeated, multi_label=True)["img/1.png"][0] == '["cat", "dog"]'


def test_labels_can_be_renamed_and_ignored(scan):
    written = ["cat", "cat.", "\uff43\uff41\uff54", "cat", "dog", "Not sure"]
    assert labels_of(scan, "label", written) == written
    (note,) = (note for note in scan.notes if "To merge them" in note)
    advised = parsing.from_command_line(None, shlex.split(note.partition("--set")[2])).data
    rows = "".join(f"img/{n}.png,{label}\n" for n, label in enumerate(written, 1))
    result = scan(
        f"file,label\n{rows}", rename_labels=advised.rename_labels, ignore_labels="Not sure, Skip"
    )
    assert list(result.values()) == [
        *[("cat", "train")] * 4,
        ("dog", "train"),
        "row 7: its label is in data.ignore_labels",
    ]
    assert "data.ignore_labels: no image has the label 'Skip'." in scan.notes


def test_problems_carry_their_row_number(scan):
    rows = [
        "img/5.png,,train",
        "img/absent.png,NA,",
        "img/6.png,NA|None,",
        'img/7.png,"NA, None",',
        "img/8.png,NA,,None",
    ]
    result = scan(CLEAN + "\n" + "\n".join(rows), multi_label=False)
    assert [value for value in result.values() if isinstance(value, str)] == [
        "row 7: no label",
        "row 8: no such file",
        *(f"row {row}: multi-label: 'NA', 'None'" for row in (9, 10, 11)),
    ]
    assert scan(CLEAN + 'img/5.png,"Lion, Asian",')["img/5.png"] == ("Lion, Asian", "train")


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (CLEAN + "img/5.png,NA,test_set\n", {}, "row 6: 'test_set' is not a split"),
        (CLEAN.replace("NA", '"NA'), {}, "row 2: .* quote left open"),
        (CLEAN.encode("utf-16-le"), {}, "not text in utf-8 or windows-1252.*data.encoding"),
        (CLEAN.replace("café", "猫、").encode("shift_jis"), {}, "not text in.*data.encoding"),
        (CLEAN.encode("cp1252"), {"encoding": "utf-8"}, "not text in utf-8. "),
        (
            CLEAN.replace("path,label", "photo,animal"),
            {},
            "no label column; found 'photo', 'animal', 'split'",
        ),
        (CLEAN.replace("path,", "x,").replace(".png", ""), {}, "has no path column; found 'x'"),
        ("file,xmin,xmax\nimg/1.png,2,9\n", {}, "detection or segmentation"),
        ('{"file": "img/1.png", "label": 1}\n{"file"', {}, "row 2: not valid JSON"),
        (CLEAN.replace("split", "label"), {}, "two columns named 'label'"),
        (CLEAN, {"group_column": "farm"}, "data.group_column=farm"),
        (CLEAN.replace("img/", "C:\\photos\\x"), {}, "Set data.image_folder"),
        ("file,cat,dog\nimg/1.png,1,0\nimg/2.png,?,1\n", {}, "row 3: expected 0 or 1 under 'cat'"),
        ("file,animal,dark,blurred\nimg/1.png,cat,1,0\n", {}, "found 'file', 'animal'"),
        ("", {}, "is empty"),
        ("path,label\n", {}, "lists no images"),
    ],
)
def test_an_unclear_file_is_refused_with_its_cause(scan, content, settings, message):
    with pytest.raises(InputError, match=message):
        scan(content, **settings)


def test_columns_can_be_named_and_unlisted_images_are_pointed_out(scan):
    content = CLEAN.replace("path,label,split", "Photo,Animal,Fold")
    assert (
        scan(content, path_column="photo", label_column="animal", split_column="fold") == EXPECTED
    )
    assert {split for _, split in scan(CLEAN, split_column="none").values()} == {"train"}
    assert "4 images in the same folders are not listed in labels.csv." in scan.notes


def test_kaggle_s_ids_find_their_folder_and_extension(scan, tmp_path):
    expected = {"1.png": ("cat", "train"), "2.png": ("dog", "train")}
    assert scan("id,label\n1,cat\n2,dog\n") == expected
    for name in ("train", "test"):
        shutil.copytree(tmp_path / "data/img", tmp_path / "data" / name)
    assert scan("id,label\n1,cat\n2,dog\n", "trainLabels.csv") == expected
    with pytest.raises(InputError, match="could be in"):
        scan("id,label\n1,cat\n2,dog\n")
    put(tmp_path / "data/img/3.jpg", picture("namesake"))
    result = scan("id,label\n1,cat\n2,dog\n3,dog\n", image_folder="img")
    assert result == {**expected, "3": "row 4: could be any of '3.jpg', '3.png'"}


def test_a_group_stays_in_one_split(source, root):
    files = sorted(source.glob("*/*"))
    rows = [
        f"{file.relative_to(source)},{file.parent.name},patient {n % 20}"
        for n, file in enumerate(files)
    ]
    helpers.shard(put(source / "labels.csv", "\n".join(["path,label,group", *rows]).encode()), root)
    placed = {(entry.group, entry.split) for entry in helpers.index(root).values()}
    assert len(placed) == 20
    assert len({split for _, split in placed}) > 1


@pytest.mark.parametrize("zipped", [False, True])
def test_roboflow_s_one_hot_tables(tmp_path, root, zipped):
    source = tmp_path / "export"
    put(
        source / "train/_classes.csv",
        b"filename, cat, dog, Unlabeled\na.jpg, 1, 0, 0\nb.jpg, 0, 1, 0\n"
        b"c.jpg, 1, 1, 0\nd.jpg, 0, 0, 1\n",
    )
    put(source / "valid/_classes.csv", b"filename, dog, cat\na.jpg, 1, 0\n")
    for path in (
        "train/a.jpg",
        "train/b.jpg",
        "train/c.jpg",
        "train/d.jpg",
        "train/e.jpg",
        "valid/a.jpg",
    ):
        put(source / path, picture(path))
    given = shutil.make_archive(source, "zip", source) if zipped else source
    helpers.shard(given, root, {"data.test": 0, "data.max_rejected": 0.5})
    assert {
        p: e.reason or (e.label, e.split)
        for p, e in helpers.index(root).items()
        if p.endswith("jpg")
    } == {
        "train/a.jpg": ("cat", "train"),
        "train/b.jpg": ("dog", "train"),
        "train/c.jpg": "row 4: multi-label: 'cat', 'dog'",
        "train/d.jpg": "row 5: no label",
        "train/e.jpg": "not in 'train/_classes.csv', 'valid/_classes.csv'",
        "valid/a.jpg": ("dog", "validation"),
    }


def test_vertex_ai_s_import_files(scan, gcs, tmp_path):
    uri = gcs.upload(tmp_path / "data/img", "img")
    rows = [
        ("TRAINING", ["cat"]),
        ("", ["dog"]),
        ("test", ["cat"]),
        ("", []),
        ("validation", ["cat", "dog"]),
    ]
    as_csv, as_jsonl = "", ""
    for number, (use, labels) in enumerate(rows, 1):
        as_csv += ",".join(filter(None, [use, f"{uri}/{number}.png", *labels])) + "\n"
        named = [{"displayName": label} for label in labels]
        item = (
            {"classificationAnnotation": named[0]}
            if len(named) == 1
            else {"classificationAnnotations": named}
        )
        item |= {"dataItemResourceLabels": {"aiplatform.googleapis.com/ml_use": use}} if use else {}
        as_jsonl += json.dumps({"imageGcsUri": f"{uri}/{number}.png", **item}) + "\n"
    outcomes = [
        ("cat", "train"),
        ("dog", "train"),
        ("cat", "test"),
        "row 4: no label",
        "row 5: multi-label: 'cat', 'dog'",
    ]
    expected = {f"{uri}/{number}.png": outcome for number, outcome in enumerate(outcomes, 1)}
    assert scan(as_csv, multi_label=False) == expected
    assert scan(as_jsonl, "import.jsonl", multi_label=False) == expected
    assert scan(as_csv)[f"{uri}/5.png"] == ('["cat", "dog"]', "validation")
    assert scan(as_csv) == scan(as_jsonl, "import.jsonl")
    assert (
        helpers.shard(tmp_path / "data/import.jsonl", tmp_path / "out", {"data.max_rejected": 1})[
            "decoded"
        ]
        == 3
    )
    with pytest.raises(InputError, match=r"row 6: .* no 'imageGcsUri'"):
        scan(as_jsonl + "{}", "import.jsonl")


def test_findings_point_out_similar_labels_and_keep_text_as_text(scan, tmp_path, root):
    labels = ["Big Cat", "big  cat", "=1+1", '<b>&"é猫']
    text = io.StringIO()
    csv.writer(text).writerows(
        [("path", "label"), *((f"img/{n}.png", label) for n, label in enumerate(labels, 1))]
    )
    scan(text.getvalue())
    result = helpers.shard(
        tmp_path / "data/labels.csv", root, {"data.test": 0, "data.validation": 0}
    )
    assert "final period: 'Big Cat', 'big  cat'. To merge them" in result["notes"][1]
    rows = list(csv.DictReader(io.StringIO((root / result["findings"]).read_text())))
    assert {row["label"] for row in rows} == {"Big Cat", "big  cat", "'=1+1", labels[3]}
    assert "&lt;b&gt;&amp;&#34;é猫" in (root / result["report"]).read_text()


def test_the_user_s_other_columns_ride_along_to_the_index_as_text(source, root):
    files = [file.relative_to(source) for file in sorted(source.glob("*/*"))]
    rows = [f"{file},{file.parent},00{n % 3},{n}" for n, file in enumerate(files)]
    table = put(source / "labels.csv", "\n".join(["path,label,Camera no,size", *rows]).encode())
    index = pq.read_table(root / helpers.shard(table, root)["index"])
    assert index["Camera no"].to_pylist() == [f"00{n % 3}" for n in range(120)]
    assert index["user_size"].to_pylist() == [str(n) for n in range(120)]
    assert index["size"].to_pylist() == [(source / file).stat().st_size for file in files]
