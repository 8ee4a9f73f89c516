"""`model.size=small`: what distillation adds, what it costs, and the same network under timm."""

import csv
import json
import shutil
from pathlib import Path

from sklearn.model_selection import train_test_split

from benchmarks.accuracy import command_json, labelled, write_labels
from benchmarks.harness import SHARDLINE, Setup, contender, measure

SMALL, FROZEN = "--set=model.size=small", "--set=model.name=efficientnet_lite0"


def _table(setup: Setup, name: str, withheld: float = 0) -> tuple[Path, Path]:
    """A label file with a quarter for the test, and a folder with the images that it withholds."""
    images = labelled(setup)[name]

    def parted(some, share):
        labels = [label for _, label in some]
        return train_test_split(some, test_size=share, stratify=labels, random_state=0)

    train, test = parted(images, 0.25)
    train, others = parted(train, withheld) if withheld else (train, [])
    shutil.rmtree(folder := setup.work / f"{name}-withheld", ignore_errors=True)
    folder.mkdir()
    for number, (file, _) in enumerate(others):
        shutil.copy(file, folder / f"{number}.jpg")
    rows = [(*image, "train") for image in train] + [(*image, "test") for image in test]
    return write_labels(setup.work / f"{name}.csv", ("path", "label", "split"), rows), folder


def _new_root(setup: Setup, name: str, title: str) -> tuple[str, Path]:
    """It has no earlier student, but the features that `five_folds` may have left."""
    shutil.rmtree(root := setup.work / f"{name}-{title}", ignore_errors=True)
    if (known := setup.work / f"{name}-folds/features").exists():
        shutil.copytree(known, root / "features")
    return "--root", root


def _trained(title: str, root: tuple[str, Path], *flags: str) -> dict:
    seconds = measure([*SHARDLINE, "train", *root, *flags]).seconds
    score = command_json("evaluate", *root)
    review = 1 - score["review"]["answered"] / score["count"]
    print(
        f"{title}: {score['accuracy']:.1%} of {score['count']}, {review:.0%} to review, "
        f"{seconds:.0f} s to train",
        flush=True,
    )
    return score


def _gap(setup: Setup, name: str, teacher: dict, student: dict) -> None:
    """From the frozen network at the student's size, and at the teacher's."""
    for size in (160, 224):
        root = _new_root(setup, name, "frozen")
        command_json("shard", _table(setup, name)[0], *root, f"--set=data.image_size={size}")
        frozen = _trained(f"Frozen at {size} px", root, FROZEN)["accuracy"]
        closed = (student["accuracy"] - frozen) / (teacher["accuracy"] - frozen)
        print(f"Teacher: {teacher['accuracy']:.1%}; {closed:.0%} of the gap is closed", flush=True)


def _exports(root: tuple[str, Path], model: str) -> None:
    for kind in ([], ["--integer"]):
        file = root[1].with_suffix(".tflite")
        result = command_json("export", *root, "--model", model, "-o", file, *kind)
        print(
            f"export {' '.join(kind)}: {result['bits']} bits, {result['bytes'] / 1e6:.1f} MB, "
            f"agrees on {result['agreement']:.1%} of {result['count']}",
            flush=True,
        )


def small_flowers(setup: Setup) -> None:
    """From a folder to an export; and the run after 30 photos are added."""
    source, root = setup.work / "growing", ("--root", setup.work / "growing-root")
    for folder in (source, root[1]):
        shutil.rmtree(folder, ignore_errors=True)
    _, *rows = csv.reader(_table(setup, "flowers")[0].read_text().splitlines())
    runs = []
    for added in (rows[30:], rows[:30]):
        for file, label, split in added:
            (source / split / label).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, source / split / label)
        measured = measure([*SHARDLINE, "run", source, *root, SMALL, "--json"])
        ended = json.loads(measured.output)
        runs.append(both := ended["evaluation"]["teacher_and_student"])
        scores = " and ".join(f"{one['accuracy']:.1%}" for one in both)
        review = 1 - ended["evaluation"]["review"]["answered"] / ended["evaluation"]["count"]
        print(
            f"Run: {ended['status']}, {scores}, {review:.0%} to review, {measured.seconds:.0f} s",
            flush=True,
        )
    ids = [one["model"] for one in runs[0]]
    for precision in ("auto", "float32") * 3:
        timing = contender("file_to_answer", root[1], source / "test/daisy", precision, *ids)
        print(measure(["taskset", "-c", "0", *timing]).output)
    _exports(root, ids[1])
    _gap(setup, "flowers", *runs[0])


def small_clothing(setup: Setup) -> None:
    root = _new_root(setup, "clothing", "small")
    command_json("shard", _table(setup, "clothing")[0], *root)
    teacher, student = _trained("Distilled", root, SMALL)["teacher_and_student"]
    _exports(root, student["model"])
    _gap(setup, "clothing", teacher, student)


def small_timm(setup: Setup) -> None:
    python, table = setup.peer("anomalib") / "python", _table(setup, "flowers")[0]
    measured = measure(
        contender("timm_fine_tune", table, "efficientnet_lite0.ra_in1k", python=python)
    )
    print(f"timm: {measured.output.splitlines()[-1]}, {measured.seconds:.0f} s")


def small_unlabelled(setup: Setup) -> None:
    """Four fifths of the labels are withheld."""
    table, folder = _table(setup, "flowers", withheld=0.8)
    for title, flags in (("labelled", []), ("unlabelled", [f"--set=data.unlabelled={folder}"])):
        root = _new_root(setup, "flowers", title)
        command_json("shard", table, *root, *flags)
        teacher, _ = _trained(f"With the {title} images", root, SMALL)["teacher_and_student"]
    print(f"Teacher: {teacher['accuracy']:.1%}")
