"""A start with no labels or few, and each backbone's features beside its own library's."""

import csv
import shutil
import statistics
from pathlib import Path

import numpy as np

from benchmarks.accuracy import command_json, labelled, write_labels
from benchmarks.harness import Setup, contender, measure
from shardline.exports import converting
from shardline.imaging import resizing
from shardline.inference import text
from shardline.nn import networks
from shardline.recipes import weights
from shardline.records.models import ResizeMode
from shardline.settings import Model

PUBLISHED = (
    "google/siglip2-base-patch16-224",
    "google/siglip-base-patch16-224",
    "facebook/dinov2-small",
    "facebook/dinov2-with-registers-small",
    "google/vit-base-patch16-224",
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
)
TEXTS = ["T-Shirt", "a rusty bolt, seen from above!", "Schraube mit Rost"]


def _photos(setup: Setup, name: str) -> list[tuple[Path, str]]:
    return [photo for photo in labelled(setup)[name] if photo[1] != "Other"]


def _new_root(setup: Setup, name: str) -> Path:
    """An empty root that shares the features of the five folds, so each photo is embedded once."""
    root, shared = setup.work / f"{name}-first-day", setup.work / f"{name}-folds/features"
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    shared.mkdir(parents=True, exist_ok=True)
    (root / "features").symlink_to(shared)
    return root


def _queue(
    setup: Setup, name: str, photos: list[tuple[Path, str]]
) -> tuple[Path, Path, list[dict]]:
    """Starts a project from the photos. Returns its folder, root and queue with true labels."""
    folder, root, table = (
        setup.work / "unlabelled",
        _new_root(setup, name),
        setup.work / "queue.csv",
    )
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    table.unlink(missing_ok=True)
    truth = {
        shutil.copy(file, f"{folder}/{n}.jpg"): label for n, (file, label) in enumerate(photos)
    }
    classes = ",".join(sorted(set(truth.values())))
    command_json("review", folder, "--classes", classes, "--root", root, "--export", table)
    rows = csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())
    return folder, root, [row | {"truth": truth[row["path"]]} for row in rows]


def names_alone(setup: Setup) -> None:
    """The first suggestions of `review`, which are the answers of `predict --classes`."""
    for name in labelled(setup):
        *_, rows = _queue(setup, name, _photos(setup, name))
        right = statistics.mean(row["suggestion"] == row["truth"] for row in rows)
        print(f"{name}: {right:.1%} of {len(rows):,} photos", flush=True)


def five_labels(setup: Setup) -> None:
    """Clothing, tested on the photos of every third sender."""
    rows = csv.DictReader((setup.data / "clothing/images.csv").read_text().splitlines())
    senders = {row["image"]: int(row["sender_id"]) for row in rows}
    photos, scores = _photos(setup, "clothing"), []
    tested = [(*photo, "test") for photo in photos if senders[photo[0].stem] % 3 == 0]
    others = [photo for photo in photos if senders[photo[0].stem] % 3]
    for seed in range(setup.rounds):
        shuffled = [others[at] for at in np.random.default_rng(seed).permutation(len(others))]
        classes = sorted({label for _, label in photos})
        learnt = [(*p, "train") for c in classes for p in [p for p in shuffled if p[1] == c][:5]]
        table = write_labels(setup.work / "few.csv", ("path", "label", "split"), learnt + tested)
        ended = command_json("run", table, "--root", _new_root(setup, "clothing"))
        scores.append(ended["evaluation"]["accuracy"])
        share = ended["training"]["solved_head"].get("names_share")
        print(f"{ended['training']['name']}, names {share}: {scores[-1]:.1%}", flush=True)
    print(f"Five labels a class: {statistics.mean(scores):.1%} of {len(tested)} photos")


def unlabelled(setup: Setup) -> None:
    """The true labels of the first 150 of 1,000 queued photos stand in for a person's."""
    for name in labelled(setup):
        photos = _photos(setup, name)
        photos = [photos[at] for at in np.random.default_rng(0).permutation(len(photos))[:1000]]
        folder, root, rows = _queue(setup, name, photos)
        confirmed = [(row["path"], row["truth"]) for row in rows[:150]]
        table = write_labels(setup.work / "confirmed.csv", ("path", "label"), confirmed)
        command_json("review", "--apply", table, "--root", root)
        ended = command_json("run", folder, "--root", root)
        score = ended["evaluation"]
        (table := setup.work / "queue.csv").unlink()
        command_json("review", "--root", root, "--export", table)
        truth = {row["path"]: row["truth"] for row in rows}
        rest = csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())
        right = [r["suggestion"] == truth[r["path"]] for r in rest if r["queue"] == "unlabelled"]
        low, high = score["accuracy_interval"]
        print(
            f"{name}: {ended['status']}, {ended['training']['name']}; {score['accuracy']:.1%} "
            f"({low:.1%} to {high:.1%}) of {score['count']} test photos, and "
            f"{statistics.mean(right):.1%} of the {len(right)} that have no label",
            flush=True,
        )


def parity(setup: Setup) -> None:
    """The least cosine to Transformers' or timm's features, with the published weights."""
    files = sorted(setup.data.glob("flowers/*/*.jpg"))[::400]
    resize_mode, theirs = ResizeMode(view="whole", side=224), setup.work / "theirs.npz"
    pixels = np.stack([resizing.model_input(file.read_bytes(), resize_mode) for file in files])
    np.save(given := setup.work / "pixels.npy", pixels)
    python = setup.peer("pytorch") / "python"
    measure(contender("reference_features", given, theirs, *PUBLISHED, python=python))

    def least_cosine(ours: np.ndarray, name: str) -> str:
        expected = np.load(theirs)[name]
        ours = np.reshape(ours[..., : expected.shape[-1]], expected.shape)
        norms = np.linalg.norm(ours, axis=-1) * np.linalg.norm(expected, axis=-1)
        return f"{((ours * expected).sum(-1) / norms).min():.5f}"

    for name in PUBLISHED:
        model = Model(name=f"hf://{name}")
        network = networks.pretrained(model, [weights.outside_root(model)], 224)
        ours = converting.with_inner_outputs(network.backbone)(np.float32(pixels))
        figures = {
            "pooled": least_cosine(ours["features"], f"{name} pooled"),
            "mean patch": least_cosine(np.mean(ours["grid"], (1, 2)), f"{name} mean"),
        }
        if "siglip" in name:
            embedded = text.embed(Path(weights.outside_root(model, "text")), TEXTS)
            figures["text"] = least_cosine(embedded, f"{name} text")
        print(name, figures, flush=True)
