"""Choosing among the ways to read a source, asking once, and remembering the answer."""

import collections
import functools
import json
import os
import pty
import random
import shlex
import shutil
import subprocess

import pytest

from shardline import InputError
from shardline.base.errors import NeedsChoice
from shardline.datasets import dataset as datasets
from shardline.settings import parsing
from shardline.steps import scanning
from tests import helpers
from tests.datasets.downloads import HALVES, Read, images, pet, table
from tests.helpers import picture, put


def split(number):
    return ("train", "test")[number < 12]


@pytest.mark.parametrize(
    "path_of",
    [
        lambda n: f"photos/{pet(n)}/{n}.jpg",
        lambda n: f"a/b/c/{pet(n)}/{n}.jpg",
        lambda n: f"site{n % 3}/{pet(n)}/{n}.jpg",
        lambda n: f"v1/{split(n)}/{pet(n)}/{n}.jpg",
        lambda n: f"a/b/{split(n)}/{pet(n)}/{n}.jpg",
        lambda n: f"{pet(n)}/{split(n)}/{n}.jpg",
        lambda n: f"{pet(n)}/{split(n)}/p{n}/{n}.jpg",
        lambda n: f"pets_{split(n)}/pets_{split(n)}/{pet(n)}/{n}.jpg",
        lambda n: f"{split(n)}_{pet(n)}/{n}.jpg",
        lambda n: f"{split(n)}/{'pets/' * (n >= 12)}{pet(n)}/{n}.jpg",
    ],
)
def test_a_clear_winner_goes_ahead(folder, path_of):
    images(folder, path_of)
    read = Read(folder)
    assert read.classes == HALVES
    assert sum(image.given_split == "test" for image in read.images.values()) == 12 * (
        "test" in path_of(0)
    )


@pytest.mark.parametrize(
    "extra",
    ["#recycle/{pet}", "{pet}/@Recycle", "#snapshot/2025/{pet}", "$RECYCLE.BIN/S-1", "unlabeled"],
)
def test_bins_snapshots_and_unlabelled_images_are_no_classes(folder, extra):
    images(folder, lambda n: f"{pet(n)}/{n}.jpg")
    images(folder, lambda n: f"{extra.format(pet=pet(n))}/x{n}.jpg", 12)
    assert Read(folder).classes == HALVES


@pytest.mark.parametrize(
    "copy", ["whole_dataset/{pet}", "again/{pet}", "Photos from 202{year}", "all", "{pet} - Copy"]
)
def test_a_folder_that_repeats_the_classes_images_is_no_class(folder, copy):
    images(folder, lambda n: f"{pet(n)}/{n}.jpg")
    for n in range(40):
        there = folder / copy.format(pet=pet(n), year=n // 20) / f"{n}.jpg"
        put(there, (folder / f"{pet(n)}/{n}.jpg").read_bytes())
    assert Read(folder).classes == HALVES


@pytest.mark.parametrize(
    "names", [("all", "hem"), ("photo", "sketch"), ("trash", "glass", "unknown")]
)
def test_classes_with_generic_names_stay(folder, names):
    images(folder, lambda n: f"{names[n % len(names)]}/{n}.jpg")
    assert Read(folder).classes.keys() == set(names)


def test_raw_files_videos_and_later_pages_are_named(folder, root):
    images(folder, lambda n: f"{pet(n)}/{n}.jpg")
    put(folder / "cat/0.NEF", picture("thumbnail", format="TIFF"))
    put(folder / "cat/clip.MP4", b"a video")
    page = helpers.Image.new("L", (40, 40), 9)
    page.save(folder / "cat/stack.tif", save_all=True, append_images=[page])
    found = scanning.preview(str(folder), str(root), parsing.build({}))
    assert found.left_out == {"a camera RAW file": 1, "a video": 1}
    assert "only the first of each is read" in found.notes[-1]


def test_a_nested_copy_of_the_whole_source_is_read_once(folder):
    images(folder, lambda n: f"{split(n)}/{pet(n)}/{n}.jpg")
    shutil.copytree(folder, folder.with_name("copy"))
    folder.with_name("copy").rename(folder / "pets")
    read = Read(folder)
    assert read.classes == HALVES
    assert not any(path.startswith("pets/") for path in read.images)


@pytest.mark.parametrize(
    "path_of",
    [
        lambda n: f"{1 + n % 4}/{('left', 'right')[n < 20]}/{n}.jpg",
        lambda n: f"{pet(n)[0]}/{pet(n)}/{n}.jpg",
        lambda n: f"DCIM/{100 + n % 2}CANON/IMG_{n}.jpg",
        lambda n: f"{pet(n) if n > 5 else 'New folder (2)'}/{n}.jpg",
        lambda n: f"{pet(n) if n > 5 else 'to_sort'}/{n}.jpg",
    ],
)
def test_folders_that_may_be_no_classes_are_asked_about(folder, path_of):
    images(folder, path_of)
    with pytest.raises(NeedsChoice, match=r"several ways|do not sound like classes"):
        Read(folder)


@pytest.fixture
def crossed(folder):
    images(folder, lambda n: f"{pet(n)}/{('indoors', 'outdoors')[n < 10]}/{n // 2}.jpg")
    return folder


def test_a_doubt_is_asked_with_each_reading_s_classes_and_a_command_that_works(crossed, root):
    printed = helpers.cli("shard", crossed, "--root", root, status=2).stderr.splitlines()
    shown = [line for line in printed if line[:2] in ("1.", "2.")]
    assert shown == [
        "1. Classes 2: cat (20), dog (20)",
        "2. Classes 2: indoors (30), outdoors (10)",
    ]
    commands = [shlex.split(line) for line in printed if line.startswith("  shardline shard")]
    assert helpers.cli_json(*commands[1][1:])["classes"] == ["indoors", "outdoors"]


def test_on_a_terminal_one_is_picked_and_the_root_remembers_it(crossed, root):
    ours, theirs = pty.openpty()
    words = helpers.command_line("shard", crossed, "--root", root)
    with subprocess.Popen(words, stdin=theirs, stdout=subprocess.DEVNULL, stderr=theirs) as process:
        seen = b""
        while b"Which one?" not in seen:
            seen += os.read(ours, 4096)
        os.write(ours, b"2\n")
        os.close(theirs)
        with pytest.raises(OSError, match="Input/output"):  # The terminal's end of file.
            list(iter(lambda: os.read(ours, 4096), None))
    assert process.returncode == 0
    images(crossed, lambda n: f"{pet(n)}/indoors/new{n}.jpg", 4)
    assert helpers.shard(crossed, root)["classes"] == ["indoors", "outdoors"]


def test_an_answer_about_a_table_is_remembered_too(folder, root):
    images(folder, lambda n: f"{pet(n)}/{n}.jpg")
    table(folder / "about.csv", "file,category", lambda n: (f"{n}.jpg", ("in", "out")[n < 10]))
    helpers.shard(folder, root, {"data.label_column": "category"})
    again = helpers.shard(folder, root)
    assert again["classes"] == ["in", "out"]
    assert "chosen before: --set data.label_column=category" in " ".join(again["notes"])


def test_new_folders_do_not_change_what_a_source_means(folder, root):
    images(folder, lambda n: f"site{n % 2}/{n}.jpg")
    assert helpers.shard(folder, root)["classes"] == ["site0", "site1"]
    images(folder, lambda n: f"site{n % 2}/{('near', 'far')[n % 4 < 2]}/x{n}.jpg", 200)
    with pytest.raises(NeedsChoice, match="several ways"):  # As a new root would find.
        Read(folder)
    assert helpers.shard(folder, root)["classes"] == ["site0", "site1"]
    assert datasets.load(str(root)).manifest.reading.level == 0


def test_a_command_that_would_fail_is_not_printed(folder, root):
    images(folder, lambda n: f"{n}.jpg")
    table(folder / "l.csv", "file,animal", lambda n: (f"{n}.jpg", pet(n)))
    with pytest.raises(
        InputError, match=r"would still stop: review\.normal names 'fine'"
    ) as refusal:
        scanning.preview(str(folder), str(root), parsing.build({"review.normal": "fine"}))
    assert "shardline run" not in str(refusal.value)


@pytest.mark.parametrize(
    "record",
    [
        lambda n: {"id": f"x{n}", "tags": [{"tagId": n % 2, "tagName": pet(n)}]},
        lambda n: {"id": n + 99, "image": {"file_name": f"x{n}.jpg"}, "class": {"name": pet(n)}},
        lambda n: {"file": f"x{n}.jpg", "prediction": {"label": "cat"}, "truth": {"label": pet(n)}},
    ],
)
def test_nested_records_are_flattened(folder, record):
    images(folder, lambda n: f"img/x{n}.jpg")
    put(folder / "export.json", json.dumps(list(map(record, range(40)))).encode())
    assert Read(folder).classes == Read(folder / "export.json").classes == HALVES


@pytest.mark.parametrize("nothing", [{}, None, [], [{}]])
def test_a_record_without_the_object_has_no_label(folder, nothing):
    images(folder, lambda n: f"x{n}.jpg")
    rows = [{"file": f"x{n}.jpg", "class": {"name": pet(n)} if n else nothing} for n in range(40)]
    read = Read(put(folder / "export.json", json.dumps(rows).encode()))
    assert read.classes == {"cat": 19, "dog": 20}


def test_an_object_never_becomes_a_label(folder):
    images(folder, lambda n: f"x{n}.jpg")
    rows = [{"file": f"x{n}.jpg", "labels": [{"name": pet(n), "bbox": [1, n]}]} for n in range(40)]
    with pytest.raises(InputError, match="objects under 'labels'"):
        Read(put(folder / "export.json", json.dumps(rows).encode()))


def test_tables_are_joined_on_a_shared_key(folder):
    images(folder, lambda n: f"media/{n}.jpg")
    table(folder / "media.csv", "mediaID,filePath", lambda n: (f"m{n * 7}", f"media/{n}.jpg"))
    table(folder / "seen.csv", "sightingID,mediaID,species", lambda n: (n, f"m{n * 7}", pet(n)))
    assert Read(folder).images["media/3.jpg"].label == "dog"


def test_two_facts_with_no_header_are_not_two_labels_and_a_setting_must_name_one(folder):
    images(folder, lambda n: f"{n}.jpg")
    file = table(folder / "l.csv", "", lambda n: (f"{n}.jpg", pet(n), f"grade {n % 3}"))
    with pytest.raises(NeedsChoice, match="'column 2', 'column 3'"):
        Read(file)
    assert Read(file, label_column="column 2").classes == HALVES
    table(file, "", lambda n: (f"{n}.jpg", pet(n)))
    with pytest.raises(InputError, match="no label column; found 'path', 'column 2'"):
        Read(file, label_column="nonsense")


CLASSES = [
    ("ant", "bee", "fly"),
    ("0", "1", "2"),
    ("n0144", "n0145", "n0212"),
    ("good", "dent", "cut"),
]
PARTS = {
    "classes": CLASSES,
    "wrapper": ["", "data", "insects-v2", "archive/insects", "images/Images"],
    "splits": [
        ("", ""),
        ("train", "test"),
        ("seg_train", "seg_test"),
        ("Training Set", "Test Set"),
    ],
    "above": ["", "", "fold_{}", "site{}", "2025-0{}-01", "{w}"],
    "below": ["", "", "images", "202{}", "{w}", "patient_{n}"],
    "junk": ["", "#recycle", "docs", "__MACOSX/ant", "samples", ".thumbnails"],
    "labels_in": ["folders", "folders", "names", "table", "both"],
    "is_copied": [False, False, True],
}
photo = functools.cache(lambda number: picture(number, format="JPEG"))


def test_no_combination_is_misread_and_nine_in_ten_take_one_choice_at_most(tmp_path):
    rng, outcomes = random.Random(int(os.environ.get("SEED", 0))), collections.defaultdict(list)
    for _ in range(120):
        parts = {name: rng.choice(options) for name, options in PARTS.items()}
        outcomes[outcome_of(tmp_path / "tree/source", **parts)].append(parts)
        shutil.rmtree(tmp_path / "tree")
    assert outcomes["misread"] == []
    assert len(outcomes["right"] + outcomes["right after one choice"]) >= 108, outcomes["stuck"]


def outcome_of(folder, classes, wrapper, splits, above, below, junk, labels_in, is_copied):
    """Builds a source from these parts, and says how well it is read."""
    truth = {}
    in_folders = labels_in in ("folders", "both")
    if labels_in == "names":
        classes, above = CLASSES[0], above.replace("{w}", "")
    for n in range(48):
        label, words = classes[n % 3], {"w": ("north", "south")[n // 3 % 2], "n": n // 6}
        inner, outer = (form.format(1 + n // 3 % 2, **words) for form in (below, above))
        name = f"{label}.{n}.jpg" if labels_in == "names" else f"IMG_{n:04}.jpg"
        parts = wrapper, splits[n >= 36], outer, label * in_folders, inner * in_folders, name
        path, data = "/".join(filter(None, parts)), photo(n)
        truth[put(folder / path, data).name] = label, splits[0] and ("train", "test")[n >= 36]
        if is_copied:
            put(folder / "backup" / path, data)
    if labels_in in ("table", "both"):
        rows = "".join(f"{name},{label}\n" for name, (label, _) in truth.items())
        put(folder / wrapper / "labels.csv", f"image,label\n{rows}".encode())
    if junk:
        put(folder / junk / "figure.png", picture("figure"))

    def is_right(read):
        found = {
            path.rpartition("/")[2]: (e.label, e.given_split) for path, e in read.images.items()
        }
        return found == truth

    def works(way):
        try:
            return is_right(Read(folder, **{key.partition(".")[2]: way[key] for key in way}))
        except InputError:
            return False

    try:
        return "right" if is_right(Read(folder)) else "misread"
    except NeedsChoice as choice:
        return "right after one choice" if any(map(works, choice.ways)) else "stuck"
    except InputError:
        return "stuck"
