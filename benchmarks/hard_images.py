"""Images whose evidence is small: the score, the heat maps and the input size, and two peers."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from benchmarks import photos
from benchmarks.accuracy import command_json, write_labels
from benchmarks.harness import SHARDLINE, Setup, contender, measure
from shardline import Classifier
from shardline.registry import models

GOOD = "Free"


def tile_rows(setup: Setup) -> list[dict[str, str]]:
    rows = csv.DictReader((setup.data / "tiles/labels.csv").read_text().splitlines())
    return [row | {"path": str(setup.data / "tiles" / row["path"])} for row in rows]


def _scored(setup: Setup, title: str, rows: list[dict[str, str]], *flags: str) -> dict:
    """All share a root, so each tile goes through the frozen backbone once."""
    table = write_labels(setup.work / "tiles.csv", tuple(rows[0]), map(dict.values, rows))
    root = ("--root", setup.work / "tiles-root")
    command_json("shard", table, *root)
    trained = measure([*SHARDLINE, "train", *root, *flags, "--json"])
    score = command_json("evaluate", *root)
    print(
        f"{title}: mean recall {score['mean_recall']:.1%}, accuracy {score['accuracy']:.1%}, "
        f"{trained.seconds:.0f} s to train",
        flush=True,
    )
    return score


def tiles(setup: Setup) -> None:
    _scored(setup, "Shardline", tile_rows(setup))


def tiles_fine_tuned(setup: Setup) -> None:
    _scored(setup, "Shardline, fine-tuned", tile_rows(setup), "--set=train.fine_tune=true")


def engines(setup: Setup) -> None:
    """Each engine fine-tunes on the tiles at half the usual side, and JAX also learns MNIST."""
    digits = photos.mnist(setup.data, setup.work / "mnist1", 1)
    shutil.rmtree(root := setup.work / "engines-root", ignore_errors=True)
    flags = "--root", root, "--json"
    measured = measure([*SHARDLINE, "run", digits, *flags, "--set=train.engine=jax"])
    accuracy = json.loads(measured.output)["evaluation"]["accuracy"]
    print(f"MNIST with JAX: {accuracy:.2%} in {measured.seconds:.0f} s", flush=True)
    table = setup.data / "tiles/labels.csv"
    settings = ("model.name=dinov2_small", "data.image_size=112", "train.epochs=3")
    settings += ("train.fine_tune=true", "review.normal=none")
    for engine in ("jax", "tensorflow"):
        shutil.rmtree(root)
        given = (f"--set={setting}" for setting in (*settings, f"train.engine={engine}"))
        ended = json.loads(measure([*SHARDLINE, "run", table, *flags, *given]).output)
        training, tested = ended["training"], ended["evaluation"]
        last = models.load(str(root)).card.history["model"][-1]
        print(
            f"{engine}: loss {last.loss:.3f}, validation loss {last.validation_loss:.3f}, "
            f"{training['fine_tuning']}, {training['images_per_second']} images/s; on the test "
            f"tiles, accuracy {tested['accuracy']:.1%} and mean recall {tested['mean_recall']:.1%}",
            flush=True,
        )


def tiles_timm(setup: Setup) -> None:
    python = setup.peer("anomalib") / "python"
    table, network = setup.data / "tiles/labels.csv", "mobilenetv3_large_100.ra_in1k"
    measured = measure(contender("timm_fine_tune", table, network, python=python))
    print(f"timm: {measured.output.splitlines()[-1]}, {measured.seconds:.0f} s")


def on_the_defect(setup: Setup, model: Classifier, rows: list[dict[str, str]]) -> list[bool]:
    """For each tile, whether the peak is within a sixteenth of each side of the mask."""
    hits = []
    for row, why in zip(rows, model.explain([row["path"] for row in rows]), strict=True):
        mask = Image.open(setup.data / "tile_masks" / f"{Path(row['path']).stem}.png")
        ys, xs = np.nonzero(np.asarray(mask.convert("L")) > 127)
        apart = np.hypot((xs - why.peak[0]) / mask.width, (ys - why.peak[1]) / mask.height)
        hits.append(bool((apart <= 1 / 16).any()))
    return hits


def heat_maps(setup: Setup) -> None:
    """On the defective test tiles that the default model labels rightly."""
    rows, root = tile_rows(setup), setup.work / "tiles-root"
    model = Classifier.load(root, _scored(setup, "True labels", rows)["model"])
    tested = [row for row in rows if row["split"] == "test" and row["label"] != GOOD]
    answers = model.predict([row["path"] for row in tested])
    right = [row for row, said in zip(tested, answers, strict=True) if said.label == row["label"]]
    print(f"On the defect: {sum(on_the_defect(setup, model, right))} of {len(right)}")

    labels = np.random.default_rng(0).permutation([row["label"] for row in rows])
    shuffled = [row | {"label": label} for row, label in zip(rows, labels, strict=True)]
    copy = Setup(setup.data, setup.work / "shuffled", setup.rounds)
    shutil.rmtree(copy.work, ignore_errors=True)
    shutil.copytree(root / "features", copy.work / "tiles-root/features")
    blind = Classifier.load(copy.work / "tiles-root", _scored(copy, "Shuffled", shuffled)["model"])
    print(f"On the defect: {sum(on_the_defect(setup, blind, right))} of {len(right)}")


def _plate(number: int, is_scratched: bool) -> tuple[Image.Image, tuple[float, float]]:
    """Mottled metal of 2,000 px, and the middle of its scratch, which is 60 levels darker."""
    rng = np.random.default_rng(number)
    layers = (
        Image.fromarray(np.float32(rng.normal(0, 10, (cells, cells)))).resize((2000, 2000))
        for cells in (6, 60, 250, 1000)
    )
    middle, angle = rng.uniform(100, 1900, 2), rng.uniform(0, np.pi)
    reach, scratch = 20 * np.array([np.cos(angle), np.sin(angle)]), Image.new("L", (2000, 2000))
    ImageDraw.Draw(scratch).line([*(middle - reach), *(middle + reach)], 60 * is_scratched, 3)
    pixels = 140 + sum(map(np.asarray, layers)) - np.asarray(scratch)
    return Image.fromarray(np.uint8(pixels.clip(0, 255))), tuple(middle)


def scratch(setup: Setup) -> None:
    """A whole run with no settings, on 120 plates to learn from and 30 to test."""
    source, root, middles = setup.work / "plates", setup.work / "plates-root", {}
    for number in range(150):
        split, label = "train" if number < 120 else "test", ("good", "scratched")[number % 2]
        file = source / split / label / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        image, middle = _plate(number, label == "scratched")
        image.save(file, quality=95)
        if (split, label) == ("test", "scratched"):
            middles[file] = middle
    shutil.rmtree(root, ignore_errors=True)
    measured = measure([*SHARDLINE, "run", source, "--root", root, "--json"])
    ended = json.loads(measured.output)
    model = Classifier.load(root, ended["training"]["model"])
    apart = [
        np.hypot(*np.subtract(w.peak, middles[Path(w.source)]))
        for w in model.explain(list(middles))
    ]
    print(
        f"At {model.runtime.description.resize_mode.side} px: "
        f"{ended['evaluation']['accuracy']:.1%} right, in {measured.seconds:.0f} s; "
        "the peak is within 60 px of "
        f"{sum(distance < 60 for distance in apart)} of {len(apart)} scratches"
    )
