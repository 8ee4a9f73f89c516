"""Inspection on the magnetic tiles: from good parts alone to all defects, and kinds never seen."""

import csv
import json
import random
import shutil
import statistics
import time
from pathlib import Path

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from benchmarks.accuracy import command_json, write_labels
from benchmarks.hard_images import GOOD, tile_rows
from benchmarks.harness import SHARDLINE, TRAINING_FLAGS, Setup, contender, measure
from shardline import Classifier
from shardline.datasets import dataset as datasets
from shardline.inference.out_of_distribution import DistanceModel
from shardline.records.datasets import SPLITS
from shardline.records.features import EARLIER_BLOCKS, POOLED
from shardline.registry import models
from shardline.registry.features import FeatureStore
from shardline.table import columnar
from shardline.table.images import fold_hashes

Rows = list[dict[str, str]]


def _tiles(setup: Setup) -> tuple[Rows, Rows, Rows]:
    """The test tiles, and the good and the defective training tiles in random order."""
    rows = tile_rows(setup)
    random.Random(0).shuffle(rows)
    trained = [row for row in rows if row["split"] != "test"]
    good, defects = ([r for r in trained if (r["label"] == GOOD) is side] for side in (True, False))
    return [row for row in rows if row["split"] == "test"], good, defects


def _table(setup: Setup, rows: Rows) -> Path:
    return write_labels(setup.work / "line.csv", tuple(rows[0]), map(dict.values, rows))


def _run(setup: Setup, title: str, rows: Rows, root: Path, afresh: bool = True) -> dict:
    """A whole run. A fresh root gets the features of the first, to spare the backbone."""
    if afresh:
        shutil.rmtree(root, ignore_errors=True)
        if (features := setup.work / "line-root/features").exists():
            shutil.copytree(features, root / "features")
    flags = ("--root", root, f"--set=review.normal={GOOD}", "--set=model.name=dinov2_small")
    measured = measure([*SHARDLINE, "run", _table(setup, rows), *flags, "--json"])
    ended = json.loads(measured.output)
    result = ended["evaluation"]
    rates = (
        "{} {count} of {total} ({interval[0]:.1%} to {interval[1]:.1%})".format(
            name, **result[name]
        )
        for name in ("escapes", "false_rejects")
    )
    auroc = result["inspection"]["auroc"]
    outcome = f"{ended['status']} in {measured.seconds:.0f} s"
    print(f"{title}: AUROC {auroc:.3f}, {', '.join(rates)}; {outcome}", flush=True)
    return result


def more_defects(setup: Setup) -> None:
    """One root, as the defects arrive."""
    (test, good, defects), root = _tiles(setup), setup.work / "line-root"
    for count in (0, 3, 10, 50, len(defects)):
        _run(setup, f"{count} defects", test + good + defects[:count], root, afresh=not count)
    for draw in range(3):
        few = good[16 * draw : 16 * (draw + 1)]
        _run(setup, "16 good tiles", test + few, setup.work / "line-other")


def _held_up(result: dict, kind: str) -> float:
    """The share of a kind's test tiles above the score that holds up 10% of the good ones."""
    rows = list(csv.DictReader(Path(result["predictions"]).read_text().splitlines()))
    good, theirs = (
        [float(r["anomaly_score"]) for r in rows if r["label"] == n] for n in (GOOD, kind)
    )
    return float(np.mean(theirs > np.quantile(good, 0.9)))


def unseen_defects(setup: Setup) -> None:
    (test, good, defects), shares = _tiles(setup), {}
    for kind in sorted({row["label"] for row in defects}):
        rows = test + good + [row for row in defects if row["label"] != kind]
        shares[kind] = _held_up(_run(setup, f"No {kind}", rows, setup.work / "line-other"), kind)
    print({kind: f"{share:.0%}" for kind, share in shares.items()})
    print(f"Held up: {statistics.mean(shares.values()):.0%}")


def unclean(setup: Setup) -> None:
    """Twelve defective tiles of one kind are filed among the good ones."""
    (test, good, defects), root = _tiles(setup), setup.work / "line-other"
    clean = _run(setup, "Clean", test + good, root)["inspection"]["escapes_by_class"]
    for kind in ("Blowhole", "Crack"):
        hidden = [row | {"label": GOOD} for row in defects if row["label"] == kind][:12]
        escapes = _run(setup, kind, test + good + hidden, root)["inspection"]["escapes_by_class"]
        shown = {Path(s["path"]).name for s in command_json("audit", "--root", root)["suspects"]}
        found = sum(Path(row["path"]).name in shown for row in hidden)
        print(
            f"{found} are among {len(shown)} suspects. Of that kind, {escapes[kind]['count']} of "
            f"{escapes[kind]['total']} escape, against {clean[kind]['count']}"
        )


def lighting(setup: Setup) -> None:
    """A flickering lamp leaves stripes on darker pictures. A person confirms 30 good tiles."""
    (test, good, _), root, folder = _tiles(setup), setup.work / "line-other", setup.work / "camera"
    shutil.rmtree(folder, ignore_errors=True)
    rng = np.random.default_rng(0)

    def shot(rows: Rows, name: str) -> list[Path]:
        (folder / name).mkdir(parents=True)
        files = [folder / name / f"{number}.png" for number in range(len(rows))]
        for row, file in zip(rows, files, strict=True):
            pixels = 0.7 * np.asarray(Image.open(row["path"]).convert("L"))
            phases = np.linspace(0, 12 * np.pi, len(pixels)) + rng.uniform(0, 2 * np.pi)
            Image.fromarray(np.uint8(pixels * (1 + 0.3 * np.sin(phases))[:, None])).save(file)
        return files

    files, is_good = shot(test[:200], "test"), np.array([r["label"] == GOOD for r in test[:200]])

    def report(title: str) -> None:
        answers = Classifier.load(root, models.load(str(root)).id).predict(files)
        passes = np.array([a.label == GOOD and not a.needs_review for a in answers])
        rejects, escapes = 1 - passes[is_good].mean(), passes[~is_good].mean()
        print(f"{title}: {rejects:.0%} false rejects, {escapes:.0%} escapes")

    groups = {row["group"]: row for row in good}
    later = list(groups.values())[:30]
    rows = test + [row for row in good if row["group"] not in {one["group"] for one in later}]
    _run(setup, "The old camera", rows, root)
    report("The new camera")
    reviewed = [(file, GOOD) for file in shot(later, "today")]
    print("Drifted:", command_json("drift", folder / "today", "--root", root)["drifted"])
    table = write_labels(setup.work / "reviewed.csv", ("path", "label"), reviewed)
    command_json("review", "--root", root, "--apply", table)
    _run(setup, "The old camera, after the review", rows, root, afresh=False)
    report("The new camera, after the review")


def _milliseconds(function, files: list) -> float:
    times = []
    for file in files:
        started = time.perf_counter()
        function(file)
        times.append(time.perf_counter() - started)
    return 1000 * statistics.mean(times[10:])


def anomalib(setup: Setup) -> None:
    """All learn from the good training tiles, and answer one test tile at a time."""
    (test, good, _), root = _tiles(setup), setup.work / "line-other"
    shutil.rmtree(root, ignore_errors=True)
    commands = (["shard", _table(setup, test + good)], ["train"])
    seconds = sum(measure([*SHARDLINE, *words, "--root", root]).seconds for words in commands)
    auroc = command_json("evaluate", "--root", root)["inspection"]["auroc"]
    model = Classifier.load(root, models.load(str(root)).id)
    files = [row["path"] for row in test[:200]]
    with_score = _milliseconds(model.predict, files)
    print(f"Shardline: AUROC {auroc:.3f}, {seconds:.0f} s to fit, {with_score:.1f} ms an answer")
    started = time.perf_counter()
    model.predict(files)
    print(f"In a batch: {1000 * (time.perf_counter() - started) / len(files):.1f} ms each")
    runtime = model.runtime
    rows = [model.one(runtime.features, file)[None] for file in files[:60]]
    with threadpool_limits(1):
        scoring = _milliseconds(lambda row: list(runtime.from_features(row)), rows)
    print(f"Of that, all but the backbone and the decoding: {scoring:.1f} ms")
    python = setup.peer("anomalib") / "python"
    for name in ("patchcore", "default_patchcore", "anomaly_dino"):
        command = contender("anomalib_model", setup.data / "tiles/labels.csv", name, python=python)
        print(f"{name}: {measure(command).output.splitlines()[-1]}", flush=True)


def new_kinds(setup: Setup) -> None:
    """Each class is left out in turn, and a third of the groups are for testing.

    It prints the share of the new class that is flagged at 5% false alarms.
    """
    clothing = csv.DictReader((setup.data / "clothing/images.csv").read_text().splitlines())
    sets = {
        "tiles": [
            (r["path"], r["label"], r["group"]) for r in tile_rows(setup) if r["label"] != GOOD
        ],
        "clothing": [
            (setup.data / f"clothing/images/{r['image']}.jpg", r["label"], r["sender_id"])
            for r in clothing
            if r["label"] not in ("Not sure", "Skip", "Other")
        ],
    }
    for name, rows in sets.items():
        named = [flag.rpartition("=")[2] for flag in TRAINING_FLAGS]
        for backbone in named or ("dinov2_small", "siglip2_base"):
            root, table = setup.work / f"{name}-{backbone}", setup.work / "kinds.csv"
            command_json(
                "shard", write_labels(table, ("path", "label", "group"), rows), "--root", root
            )
            card = models.read(
                str(root),
                command_json("train", "--root", root, f"--set=model.name={backbone}")["model"],
            ).card
            images = datasets.load(str(root)).images(*SPLITS[:2]).by_id()
            store = FeatureStore(str(root), card.trained_on_features[0], card.layout)
            vectors = store.get(images.digests("id"), [POOLED, EARLIER_BLOCKS]).vectors
            shares = _flagged(
                vectors, card.layout.shapes[POOLED][0], images.coded("label"), fold_hashes(images)
            )
            print(
                "{}, {}: one Gaussian {:.0%}, Shardline {:.0%}".format(name, backbone, *shares),
                flush=True,
            )


def _flagged(vectors, pooled: int, labels: columnar.Coded, folds) -> list[float]:
    is_test, shares = folds % 3 == 0, []
    for kind in np.unique(labels.codes):
        is_new = labels.codes == kind
        fitted, known = ~is_test & ~is_new, is_test & ~is_new
        ours = DistanceModel.fit(vectors[fitted], labels.codes[fitted])
        ours = ours.with_angle_scale(vectors[known])
        centred = vectors[:, :pooled] - vectors[fitted, :pooled].mean(0)
        covariance = np.cov(centred[fitted].T)
        covariance += 0.1 * covariance.diagonal().mean() * np.eye(pooled)
        one_gaussian = (centred @ np.linalg.inv(covariance) * centred).sum(1)
        scores = one_gaussian, ours.distances(vectors)
        shares.append([np.mean(s[is_new] > np.quantile(s[known], 0.95)) for s in scores])
    return np.mean(shares, 0).tolist()
