"""The audit beside cleanlab, what it costs, and whether `review.precision` holds."""

import json
import statistics
from pathlib import Path

import numpy as np

from benchmarks import photos
from benchmarks.accuracy import command_json, fold_scores, labelled, write_labels
from benchmarks.harness import SHARDLINE, Setup, contender, measure, race
from shardline.datasets import dataset as datasets
from shardline.evaluation import embeddings
from shardline.records.datasets import SPLITS
from shardline.registry import models
from shardline.registry.features import FeatureStore


def with_features(setup: Setup, name: str) -> Path:
    root = setup.work / f"{name}-folds"
    if not (root / "log/models").exists():
        next(fold_scores(setup, name))
    return root


def features_in(root: Path) -> embeddings.Embeddings:
    dataset = datasets.load(str(root))
    return embeddings.compute_pooled(models.load(str(root)), dataset, dataset.images(*SPLITS), 0)


def wrong_labels(setup: Setup) -> None:
    """5% of the labels are changed at random; then as many top suspects are looked at."""
    python = setup.peer("cleanlab") / "python"
    for name, images in labelled(setup).items():
        root, classes, found = with_features(setup, name), sorted({c for _, c in images}), {}
        for seed in range(100, 100 + setup.rounds):
            rng, given = np.random.default_rng(seed), dict(images)
            for at in rng.choice(len(images), len(images) // 20, replace=False):
                file, label = images[at]
                given[file] = rng.choice([other for other in classes if other != label])
            table = write_labels(setup.work / f"{name}.csv", ("path", "label"), given.items())
            command_json("shard", table, "--root", root)
            ranked = {
                "Shardline": [s["path"] for s in command_json("audit", "--root", root)["suspects"]]
            }

            known = features_in(root)
            paths, labels = known.images.values("path"), known.dataset.targets(known.images)
            np.savez(file := setup.work / "features.npz", features=known.vectors, labels=labels)
            theirs = json.loads(measure(contender("cleanlab_ranks", file, python=python)).output)
            ranked |= {method: [paths[at] for at in order] for method, order in theirs.items()}
            stems = {file.stem for file, label in images if given[file] != label}
            changed = {path for path in paths if Path(path).stem in stems}
            for method, order in ranked.items():
                hits = len(changed.intersection(order[: len(changed)])) / len(changed)
                found.setdefault(method, []).append(hits)
        print(f"\n| {name} | Changed among the top suspects | Range |\n|---|--:|--:|")
        for method, shares in found.items():
            middle, low, high = statistics.mean(shares), min(shares), max(shares)
            print(f"| {method} | {middle:.1%} | {low:.1%} to {high:.1%} |", flush=True)


def trained_on_tiles(setup: Setup, count: int) -> Path:
    source = photos.tiles(setup.data, setup.work / f"tiles-{count}", count)
    root = setup.sharded(source, "--set=data.image_size=32")
    command_json("train", "--root", root, "--set=model.name=convnet", "--set=train.epochs=1")
    return root


def audit_cost(setup: Setup) -> None:
    """The whole command. The larger sets are tiles of photos, with a convnet's features."""
    roots = {"1,448 flower photos": with_features(setup, "flowers")}
    for count in (10_000, 100_000):
        root = roots[f"{count:,} tiles"] = trained_on_tiles(setup, count)
        dataset = datasets.load(str(root))
        embeddings.compute_pooled(models.load(str(root)), dataset, dataset.images("test"), 0)
    commands = {name: [*SHARDLINE, "audit", "--root", root] for name, root in roots.items()}
    contenders = {
        name: lambda command=command: measure(command) for name, command in commands.items()
    }
    _, small, large = race("audit", "s", setup.rounds, contenders).values()
    print(f"Ten times the images take {large / small:.1f}× as long.")


def audit_scale(setup: Setup) -> None:
    """On generated features, which have no pixels to compare."""
    totals = []
    for count in (100_000, 1_000_000):
        measured = measure(contender("auditing", count))
        found = json.loads(measured.output)
        totals.append(found["labels and outliers"] + found["neighbours"])
        print(f"{count:,} rows: {found}, {measured.peak_bytes / 1e6:,.0f} MB", flush=True)
    print(f"Ten times the rows take {totals[1] / totals[0]:.1f}× as long.")


def review(setup: Setup) -> None:
    """Five folds of the clothing photos; the flowers go to each fold's SavedModel as features."""
    flowers = setup.work / "flowers.npy"
    root = with_features(setup, "flowers")
    model, ids = models.load(str(root)), features_in(root).images.digests("id")
    store = FeatureStore(str(root), model.card.features, model.card.layout)
    np.save(flowers, store.get(ids, store.layout.names).vectors)
    print("\n| Answered | Right | Flowers marked |\n|--:|--:|--:|")
    rows = []
    for score in fold_scores(setup, "clothing", "--set=review.precision=0.95", "--force"):
        root = setup.work / "clothing-folds"
        model = command_json("export", "--root", root, "--model", score["model"])["saved_model"]
        marked = float(measure(contender("marked_share", model, flowers)).output)
        rows.append(
            (score["review"]["answered"] / score["count"], score["review"]["precision"], marked)
        )
    for row in (*rows, np.mean(rows, 0)):
        print("| " + " | ".join(f"{share:.1%}" for share in row) + " |")
