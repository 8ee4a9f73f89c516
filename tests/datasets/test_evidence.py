"""Label files among the images: each is used, or named. None is passed over in silence."""

import json
import pickle
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardline import InputError
from shardline.settings import Data
from shardline.sources import reading
from tests import helpers
from tests.datasets.downloads import (
    HALVES,
    PETS,
    Read,
    after_following_the_advice,
    images,
    pet,
    table,
)
from tests.helpers import put

NUMBERS = {"0": 20, "1": 20}


def lines(path, line_of, numbers=range(40), above=()):
    return put(path, "\n".join([*above, *map(line_of, numbers), ""]).encode())


def in_split(read, split):
    return {path.rpartition("/")[2] for path, e in read.images.items() if e.given_split == split}


def ground_truth(number):
    about = {"class-name": pet(number), "type": "groundtruth/image-classification"}
    return json.dumps({"source-ref": f"img/{number}.jpg", "job": 0, "job-metadata": about})


def cvat(number):
    box = '<box label="ear" xtl="1" ytl="1" xbr="5" ybr="5"/>' * (number % 3)
    return f'<image id="{number}" name="{number}.jpg">{box}<tag label="{pet(number)}"/></image>'


def coco(boxes):
    marks = [{"image_id": n, "category_id": n % 2, "bbox": boxes(n)} for n in range(40)]
    files = [{"id": n, "file_name": f"{n}.jpg", "seq_id": f"s{n // 4}"} for n in range(40)]
    names = [{"id": at, "name": name} for at, name in enumerate(PETS)]
    return json.dumps({"images": files, "annotations": marks, "categories": names})


def each(line_of, *above):
    return "\n".join([*above, *map(line_of, range(40))])


EXPORTS = {
    "all.lst": (each(lambda n: f"{n + 7}\t{n % 2}.000000\timg/{n}.jpg"), NUMBERS),
    "output.manifest": (each(ground_truth), HALVES),
    "labels.json": (json.dumps({"classes": PETS, "labels": {n: n % 2 for n in range(40)}}), HALVES),
    "tags.xml": (f"<annotations>{each(cvat)}</annotations>", HALVES),
    "traps.json": (coco(lambda n: [1, 1, 5, 5] if n % 2 else None), HALVES),
    "attr.txt": (each(lambda n: f"{n}.jpg {(' 1 -1', '-1  1')[n % 2]}", "40", "cat dog"), HALVES),
    "info.txt": (each(lambda n: f"{n} {n % 2} img/{n}.jpg", "image_id class_id path"), NUMBERS),
    "first.txt": (each(lambda n: f"{pet(n)} img/{n}.jpg"), HALVES),
    "first.csv": (each(lambda n: f"{pet(n)},img/{n}.jpg"), HALVES),
    "stems.txt": (each(lambda n: f"{n} {n % 2} 1 {n % 5}", "#Image CLASS SPECIES BREED"), NUMBERS),
    "words.txt": (each(lambda n: f"{n} {('cat', 'big dog')[n % 2]}"), {"big dog": 20, "cat": 20}),
    "labels.dat": (each(lambda n: f"img/{n}.jpg;{pet(n)}", "file;class"), HALVES),
    "LABELS": (each(lambda n: f"img/{n}.jpg {pet(n)}"), HALVES),
    "ticks.csv": (each(lambda n: f"{n}.jpg,{('1,', ',1')[n % 2]}", "file,cat,dog"), HALVES),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_what_tools_export_is_read_as_the_source_in_a_folder_and_in_an_archive(folder, name):
    content, classes = EXPORTS[name]
    images(folder, lambda n: f"img/{n}.jpg")
    put(folder / name, content.encode())
    shutil.make_archive(folder, "zip", folder)
    for source in (folder / name, folder, folder.with_suffix(".zip")):
        assert Read(source).classes == classes


def test_so_is_a_list_in_parquet(folder):
    images(folder, lambda n: f"{n}.jpg")
    rows = [{"file_name": f"{n}.jpg", "label": pet(n)} for n in range(40)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "metadata.parquet")
    assert Read(folder).classes == Read(folder / "metadata.parquet").classes == HALVES


def test_a_sequence_in_a_coco_file_is_a_group(folder):
    images(folder, lambda n: f"{n}.jpg")
    put(folder / "a.json", coco(lambda n: None).encode())
    assert Read(folder).images["9.jpg"].group == "s2"


@pytest.mark.parametrize("path_of", [lambda n: f"{pet(n)}/{n}.jpg", lambda n: f"{pet(n)}_{n}.jpg"])
def test_boxes_beside_whole_image_labels_are_named_and_not_used(folder, path_of):
    images(folder, path_of)
    put(folder / "boxes.json", coco(lambda n: [1, 1, 5, 5]).encode())
    for number in range(40):
        put(folder / "xmls" / path_of(number).replace("jpg", "xml"), b"<a><bndbox/></a>")
    read = Read(folder)
    assert read.classes == HALVES
    assert "boxes or outlines in boxes.json are not used" in read.notes
    assert "40 files that are each named after an image" in read.notes


def test_uncertain_findings_are_set_aside_and_a_patient_s_folder_is_a_group(folder):
    images(folder, lambda n: f"train/patient{n // 2:03}/study{n % 2}/view.jpg", 60)

    def row(n):
        findings = [("1.0", ""), ("0.0", "1.0"), ("1.0", "1.0"), ("", "1.0"), ("-1.0", "1.0")]
        return (
            f"Chest/train/patient{n // 2:03}/study{n % 2}/view.jpg",
            "MF"[n % 2],
            *findings[n % 5],
        )

    table(folder / "train.csv", "Path,Sex,Edema,Fracture", row, range(60))
    read = Read(folder)
    assert read.classes == {"Edema": 24, "Fracture": 36}
    assert read.overview.left_out["a label is uncertain"] == 12
    assert {e.group for p, e in read.images.items() if "patient003" in p} == {"patient003"}


def test_lists_are_joined_by_an_image_s_number(folder):
    images(folder, lambda n: f"images/{(n + 1) % 40}.jpg")
    lines(folder / "images.txt", lambda n: f"{n} {(n + 1) % 40}.jpg")
    lines(folder / "image_class_labels.txt", lambda n: f"{n} {n % 2 + 1}")
    lines(folder / "train_test_split.txt", lambda n: f"{n} {int(n >= 20)}")
    lines(folder / "bounding_boxes.txt", lambda n: f"{n} 6.0 7.0 {n}.0 60.0")
    lines(folder / "classes.txt", lambda n: f"{n + 1} {pet(n)}", range(2))
    read = Read(folder)
    assert read.classes == HALVES
    assert read.images["images/1.jpg"].label == "cat"
    assert in_split(read, "test") == {f"{n + 1}.jpg" for n in range(20)}


def test_and_so_are_tables_with_headers(folder):
    images(folder, lambda n: f"x{n}.jpg")
    table(folder / "images.csv", "image_id,file_name", lambda n: (100 + n, f"x{n}.jpg"))
    table(folder / "annotations.csv", "image_id,category_id", lambda n: (100 + n, n % 2))
    table(folder / "categories.csv", "category_id,name", lambda n: (n, pet(n)), range(2))
    assert Read(folder).images["x3.jpg"].label == "dog"


@pytest.mark.parametrize(
    "files",
    [
        {"meta/train.txt": (range(30), "{pet}/{n}"), "meta/test.txt": (range(30, 40), "{pet}/{n}")},
        {"TestImages.txt": (range(30, 40), "{pet}/{n}.jpg")},
        {"list_eval_partition.txt": (range(40), "{n}.jpg {code}")},
        {"splits.csv": (range(40), "images/{pet}/{n}.jpg,{split}")},
    ],
)
def test_a_list_with_no_labels_gives_the_splits_of_class_folders(folder, files):
    images(folder, lambda n: f"images/{pet(n)}/{n}.jpg")
    for name, (numbers, form) in files.items():
        rows = (
            form.format(n=n, pet=pet(n), code=(n > 24) + (n > 29), split=("train", "test")[n > 29])
            for n in numbers
        )
        put(folder / name, "\n".join(rows).encode())
    read = Read(folder)
    assert read.classes == HALVES
    assert in_split(read, "test") == {f"{n}.jpg" for n in range(30, 40)}
    assert read.overview.splits["test"] == 10


def test_numbers_take_the_names_in_the_files_or_in_a_list_of_classes(folder):
    images(folder, lambda n: f"images/{pet(n)}_{n}.jpg")
    lines(folder / "trainval.txt", lambda n: f"{pet(n)}_{n} {n % 2 + 1}", range(30))
    lines(folder / "test.txt", lambda n: f"{pet(n)}_{n} {n % 2 + 1}", range(30, 40))
    read = Read(folder)
    assert read.classes == HALVES
    assert read.overview.splits["test"] == 10
    put(folder / "classes.txt", b"tabby cat\nsheep dog\n")
    assert Read(folder).classes == {"sheep dog": 20, "tabby cat": 20}


@pytest.mark.parametrize("form", ["{}\n{}\n", "0 {}\n1 {}\n"])
def test_a_list_of_classes_in_an_older_encoding_is_named_as_such(folder, form):
    images(folder, lambda n: f"images/x{n}.jpg")
    lines(folder / "all.txt", lambda n: f"x{n}.jpg {n % 2}")
    put(folder / "classes.txt", form.format("кошка", "пёс").encode("cp1251"))
    assert "classes.txt was read as windows-1252" in Read(folder).notes
    assert Read(folder, encoding="cp1251").classes == {"кошка": 20, "пёс": 20}


def test_a_class_before_a_box_labels_a_flat_split(folder):
    images(folder, lambda n: f"data/all/train/{pet(n)}/{n}.jpg", 30)
    images(folder, lambda n: f"data/all/val/v{n}.jpg", 10)
    table(folder / "val.csv", "id,answer", lambda n: (f"v{n}", f"{pet(n)} 1 2 {n} 9"), range(10))
    read = Read(folder)
    assert read.classes == HALVES
    assert read.overview.splits["validation"] == 10


@pytest.mark.parametrize("header", ["patient_id,diagnosis", "folder,label", ""])
def test_a_label_for_a_folder_is_that_of_its_images(folder, header):
    images(folder, lambda n: f"scans/P{n // 2:02}/{n % 2}.jpg")
    file = table(folder / "l.csv", header, lambda n: (f"P{n:02}", pet(n)), range(20))
    for source in (folder, file):
        read = Read(source, test=0.3)
        assert read.classes == HALVES
        assert {len(s) for s in read.splits_by(lambda path: path.split("/")[1]).values()} == {1}


@pytest.mark.parametrize(
    ("header", "row_of", "numbers", "classes"),
    [
        ("file,label", lambda n: pet(n or 1), range(39), {"cat": 19, "dog": 21}),
        ("file,label", lambda n: "dog", [0, 2], {"cat": 18, "dog": 22}),
        ("file,label", lambda n: pet(n + 1) if n < 30 else pet(n), range(40), HALVES),
        ("file,label", lambda n: (n or 1) % 2, range(40), {"cat": 19, "dog": 21}),
        ("file,breed", lambda n: "abcd"[n % 4], range(40), dict.fromkeys("abcd", 10)),
        ("file,mood", lambda n: "ab"[n < 10], range(40), {"a": 30, "b": 10}),
        ("file,dark,wet", lambda n: f"{n < 9:d},{n > 4:d}", range(40), {"dark": 9, "wet": 35}),
        ("", lambda n: "ab"[n < 10], range(40), {"a": 30, "b": 10}),
    ],
)
def test_a_table_that_disagrees_with_the_folders_stops_the_run_and_either_way_out_works(
    folder, root, header, row_of, numbers, classes
):
    images(folder, lambda n: f"{pet(n)}/{n}.jpg")
    table(folder / "about.csv", header, lambda n: (f"{n}.jpg", row_of(n)), numbers)
    chosen = after_following_the_advice(folder, root, r"about\.csv(.|\n)*data\.label_column=none")
    assert chosen.class_counts == classes
    assert Read(folder, label_column="none").classes == HALVES


@pytest.mark.parametrize("names", [("ok", "ng"), ("猫", "犬")])
def test_short_names_are_classes_too(folder, names):
    images(folder, lambda n: f"{names[n % 2]}/{n}.jpg")
    table(folder / "about.csv", "file,category", lambda n: (f"{n}.jpg", ("in", "out")[n < 10]))
    with pytest.raises(InputError, match="disagree"):
        Read(folder)


NAMES = [f"{pet(n)}/{n}.jpg" for n in range(40)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.pkl", pickle.dumps(dict.fromkeys(NAMES, "cat"))),
        ("labels.yaml", "".join(f"- file: {n}\n  label: cat\n" for n in NAMES).encode()),
        ("labels.json", json.dumps({"a": {"b": [{"c": n} for n in NAMES]}}).encode()),
        ("labels.json", json.dumps(dict.fromkeys(NAMES, "cat")).encode()[:-9]),
        ("labels.xml", f"<a>{''.join(f'<b>{n}</b>' for n in NAMES)}</a>".encode()),
    ],
)
def test_a_file_that_names_the_images_and_cannot_be_read_stops_the_run(folder, root, name, content):
    images(folder, NAMES.__getitem__)
    put(folder / name, content)
    assert after_following_the_advice(folder, root, name).class_counts == HALVES
    for image in folder.glob("*/*.jpg"):
        image.rename(folder / image.name)
    with pytest.raises(InputError, match=name):
        Read(folder)


def test_a_file_for_each_image_gives_its_label_or_is_named(folder):
    images(folder, lambda n: f"images/{n}.jpg")
    for number in range(40):
        put(folder / f"images/{number}.json", json.dumps({"flags": {pet(number): True}}).encode())
    assert Read(folder).classes == HALVES
    for number in range(40):
        put(folder / f"images/{number}.json", json.dumps({"verdict": pet(number)}).encode())
    with pytest.raises(InputError, match=r"named after an image, such as 'images/0\.json'"):
        Read(folder)


def test_files_about_other_things_change_nothing(folder):
    images(folder, NAMES.__getitem__)
    lines(folder / "losses.txt", lambda n: f"{n} {1 / (n + 3)}")
    lines(folder / "classes.txt", lambda n: f"{n} {pet(n)}", range(2))
    put(folder / "notes.txt", b"Taken in 2024, by Sam.\nSee cat/0.jpg for the light.\n")
    put(folder / "weights.bin", bytes(range(256)))
    read = Read(folder)
    assert read.classes == HALVES
    assert read.overview.layout == "class folders"


@pytest.mark.slow
def test_a_large_source_in_a_bucket_is_listed_once_and_few_files_are_opened(folder, root, gcs):
    images(folder, lambda n: f"{pet(n)}/{n}.jpg", 300)
    for number in range(300):
        put(folder / f"{pet(number)}/{number}.png", helpers.picture(number))
        put(folder / f"{pet(number)}/{number}.json", b"{}")
        put(folder / f"logs/run{number}.dat", b"nothing")
    uri = gcs.upload(folder, "photos")
    gcs.requests.clear()
    found = reading.read(uri, str(root), Data())
    assert len(found.examples) == 1200
    assert len(gcs.requests) < 40


@pytest.mark.parametrize("form", ["one cell", "columns", "no header"])
def test_pixels_in_a_table_are_images(folder, form):
    def pixels(number):
        return helpers.decode(helpers.picture(number, size=(16, 16)))[..., 0].ravel().tolist()

    header, separator = {
        "one cell": ("emotion,pixels", " "),
        "columns": (",".join(["label", *(f"pixel{n}" for n in range(256))]), ","),
        "no header": ("", ","),
    }[form]
    file = table(folder / "all.csv", header, lambda n: (n % 2, separator.join(map(str, pixels(n)))))
    for source in (file, folder):
        read = Read(source)
        assert read.classes == NUMBERS
    last = list(read.images.values())[-1]
    data = last.read(str(folder), str(folder.parent / ".root"))
    assert helpers.decode(data)[..., 0].ravel().tolist() in map(pixels, range(40))
    table(file, "label,pixels", lambda n: (n % 2, " ".join(map(str, pixels(n) * 3))))
    with pytest.raises(InputError, match="row 2: its 768 pixel values are no grey square"):
        Read(file)
