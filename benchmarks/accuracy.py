"""The default model: how accurate it is, how its answers agree, and what it costs beside peers."""

import csv
import itertools
import json
import shutil
import statistics
from pathlib import Path

import pyarrow.parquet as pq
from sklearn.model_selection import StratifiedKFold

from benchmarks import photos
from benchmarks.harness import SHARDLINE, Command, Measured, Setup, contender, measure, race, ratio

NO_CLASS = ("Not sure", "Skip")
_LATER_RUNS = 5


def _run(source: Path, root: Path, afresh: bool = True, program: Command = SHARDLINE) -> Measured:
    if afresh:
        shutil.rmtree(root, ignore_errors=True)
    return measure([*program, "run", source, "--root", root, "--json"])


def command_json(*arguments: object):
    return json.loads(measure([*SHARDLINE, *arguments, "--json"]).output)


def labelled(setup: Setup) -> dict[str, list[tuple[Path, str]]]:
    rows = csv.DictReader((setup.data / "clothing/images.csv").read_text().splitlines())
    return {
        "flowers": [
            (file, file.parent.name) for file in sorted(setup.data.glob("flowers/*/*.jpg"))
        ],
        "clothing": [
            (setup.data / "clothing/images" / f"{row['image']}.jpg", row["label"])
            for row in rows
            if row["label"] not in NO_CLASS
        ],
    }


def write_labels(file: Path, header: tuple[str, ...], rows) -> Path:
    with file.open("w", newline="") as opened:
        csv.writer(opened).writerows([header, *rows])
    return file


def fold_scores(setup: Setup, name: str, *flags: str):
    """The folds share a root, so each photo goes through the backbone once."""
    images, root = labelled(setup)[name], setup.work / f"{name}-folds"
    labels = [label for _, label in images]
    for _, tested in StratifiedKFold(5, shuffle=True, random_state=0).split(labels, labels):
        rows = [(*image, "test" if n in tested else "train") for n, image in enumerate(images)]
        table = write_labels(setup.work / f"{name}.csv", ("path", "label", "split"), rows)
        command_json("shard", table, "--root", root)
        command_json("train", "--root", root, *flags)
        yield command_json("evaluate", "--root", root)


def five_folds(setup: Setup) -> None:
    """With default settings."""
    for name in labelled(setup):
        scores = list(fold_scores(setup, name))
        accuracies = [score["accuracy"] for score in scores]
        error = statistics.mean(score["calibration_error"] for score in scores)
        print(
            f"{name}: {statistics.mean(accuracies):.1%} over five folds ({min(accuracies):.1%} to "
            f"{max(accuracies):.1%}), calibration error {error:.1%}",
            flush=True,
        )


def peers(setup: Setup) -> None:
    """First runs against a script, and then later runs on the last one's root.

    The first round converts the backbones, unless this machine has done so before.
    """
    source = _first_photos(setup)
    first = _against(setup, "transformers_script", source)
    _later_runs(setup, source, setup.work / "against", first)


def fastai(setup: Setup) -> None:
    _against(setup, "fastai_fine_tune", setup.data / "flowers")


def _against(setup: Setup, name: str, source: Path) -> float:
    """Returns Shardline's seconds from a folder to a scored model. The peer gets its splits."""
    root, splits = setup.work / "against", setup.work / "splits.json"
    python, accuracies = setup.peer("pytorch") / "python", {}

    def shardline() -> Measured:
        ended = json.loads((measured := _run(source, root)).output)
        rows = pq.read_table(ended["dataset"]["index"]).to_pylist()
        written = [row for row in rows if row["outcome"] == "written"]
        paths = {
            s: [r["path"] for r in written if r["split"] == s] for s in ended["dataset"]["splits"]
        }
        splits.write_text(json.dumps(paths))
        accuracies["Shardline"] = ended["evaluation"]["accuracy"]
        return measured

    def peer() -> Measured:
        measured = measure(contender(name, source, splits, python=python))
        accuracies[name] = json.loads(measured.output.splitlines()[-1])["accuracy"]
        return measured

    contenders = {"Shardline": shardline, name: peer}
    seconds = race(
        f"{len(list(source.glob('*/*.jpg'))):,} flower photos", "s", setup.rounds, contenders
    )
    print({name: f"{accuracy:.1%}" for name, accuracy in accuracies.items()})
    print(f"Against {name}: {seconds[name] / seconds['Shardline']:.2f}×")
    return seconds["Shardline"]


def _first_photos(setup: Setup) -> Path:
    """Returns a new folder of 3,000 photos, to which more may be added."""
    shutil.rmtree(source := setup.work / "topped-up", ignore_errors=True)
    return shutil.copytree(photos.flowers(setup.data, setup.work / "flowers-from-0", 3000), source)


def _later_runs(
    setup: Setup, source: Path, root: Path, first_seconds: float, program: Command = SHARDLINE
) -> None:
    starts = itertools.count(3000, 30)

    def after_adding() -> Measured:
        start = next(starts)
        extra = photos.flowers(setup.data, setup.work / f"flowers-from-{start}", 30, start)
        return _run(shutil.copytree(extra, source, dirs_exist_ok=True), root, False, program)

    (later,) = race("Later runs", "s", _LATER_RUNS, {"After adding 30": after_adding}).values()
    ratio("Against the first run", first_seconds / later)


def top_up(setup: Setup, program: Command = SHARDLINE) -> None:
    """Whole runs, evaluation included: a first one, and then several with 30 more photos each."""
    source, root = _first_photos(setup), setup.work / "scored-top-up"
    contenders = {"First run": lambda: _run(source, root, True, program)}
    (first,) = race("3,000 photos", "s", 1, contenders).values()
    _later_runs(setup, source, root, first, program)


def top_up_of_last_release(setup: Setup) -> None:
    top_up(setup, setup.last_release())


def backbone(setup: Setup) -> None:
    """Each runtime in turn within one process, three times."""
    command_json("run", setup.data / "flowers", "--root", root := setup.work / "scored")
    files = [file for file, _ in labelled(setup)["flowers"][::75]]
    print(measure(contender("backbone", root, setup.work, *files)).output)


def solver(setup: Setup) -> None:
    """On generated features, 768 to an image."""
    measured = measure(contender("solving", 1_000_000, 1000))
    print(f"A million images in 1,000 classes: {measured.output.strip()}")
    print(f"Resident at the peak, with the file of features: {measured.peak_bytes / 1e6:,.0f} MB")


def agreement(setup: Setup) -> None:
    """Of the evaluation, `predict` and the SavedModel, for a strong model and an unsure one."""
    unsure = ["--set=model.name=convnet", "--set=train.epochs=1", "--set=data.image_size=128"]
    for name, flags in (("the default model", []), ("a convnet after one epoch", unsure)):
        source, root = setup.data / "flowers", setup.work / "agreement"
        ended = command_json("run", source, "--root", root, "--set=data.test=0.25", *flags)
        rows = list(
            csv.DictReader(Path(ended["evaluation"]["predictions"]).read_text().splitlines())
        )
        files, model = [source / row["path"] for row in rows], ended["training"]
        predicted = [
            a["label"]
            for a in command_json("predict", *files, "--root", root, "--model", model["model"])
        ]
        saved = command_json("export", "--root", root, "--model", model["model"])["saved_model"]
        served = json.loads(measure(contender("served_labels", saved, *files)).output)
        alike = sum(
            row["predicted"] == p == s for row, p, s in zip(rows, predicted, served, strict=True)
        )
        print(
            f"{name}: {alike} of {len(rows)} labels alike; "
            f"{ended['evaluation']['accuracy']:.1%} right",
            flush=True,
        )
