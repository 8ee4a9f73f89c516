"""The review loop: how many labels its queue needs, how well `similar` ranks, and its speed."""

import shutil
import subprocess
import time
from unittest import mock

import httpx
import numpy as np
import psutil
from sklearn.metrics import average_precision_score
from threadpoolctl import threadpool_limits

from benchmarks.accuracy import command_json, labelled, write_labels
from benchmarks.hard_images import GOOD, tile_rows
from benchmarks.harness import SHARDLINE, Setup
from shardline.datasets import dataset as datasets
from shardline.heads import linear
from shardline.heads.loss import Loss
from shardline.recipes import recipe as recipes
from shardline.records import store
from shardline.records.base import now
from shardline.records.datasets import SPLITS
from shardline.records.reviews import CAPTURED, Captured
from shardline.records.thresholds import UNSURE
from shardline.registry import models
from shardline.registry.features import FeatureStore
from shardline.review.similarity import Baseline, Similarity, unit
from shardline.table.examples import content_id
from shardline.table.images import fold_hashes

FIRST, EACH, ROUNDS, SEEDS = 100, 100, 5, 4
WAITING = 100_000


def _features(setup: Setup, name: str):
    """A default model's, for all images of the set. Other sections may have left them."""
    if name == "tiles":
        root, rows = setup.work / "tiles-root", tile_rows(setup)
        table = write_labels(setup.work / "tiles.csv", tuple(rows[0]), map(dict.values, rows))
    else:
        root, images = setup.work / f"{name}-folds", labelled(setup)[name]
        rows = [(*image, "train" if n % 4 else "test") for n, image in enumerate(images)]
        table = write_labels(setup.work / f"{name}.csv", ("path", "label", "split"), rows)
    command_json("shard", table, "--root", root)
    model = models.load(str(root), command_json("train", "--root", root)["model"])
    command_json("evaluate", "--root", root)
    dataset = datasets.load(str(root))
    images = dataset.images(*SPLITS).by_id()
    store = FeatureStore(str(root), model.card.features, model.card.layout)
    table = store.get(images.digests("id"), store.layout.names)
    return model, dataset, images, np.array(table.vectors)


@threadpool_limits.wrap(limits=1)
def queue(setup: Setup) -> None:
    """The true labels stand in for the person. Each round solves the linear head anew."""
    for name in ("clothing", "tiles"):
        model, dataset, images, features = _features(setup, name)
        vectors, labels = features[:, model.description.summary], dataset.targets(images)
        is_test, task = images.where("split", "test"), dataset.task
        loss = Loss(task, recipes.class_weights(dataset, "auto"), is_halfway=True)
        for order in ("queue", "random"):
            scores = np.empty((SEEDS, ROUNDS + 1))
            for seed in range(SEEDS):
                pool = np.random.default_rng(seed).permutation(np.flatnonzero(~is_test))
                for number in range(ROUNDS + 1):
                    known = np.sort(pool[: (count := FIRST + number * EACH)])
                    problem = linear.problem_for(
                        vectors,
                        known,
                        labels[known],
                        fold_hashes(images)[known],
                        len(dataset.classes),
                    )
                    chances = task.probabilities(linear.solve(problem, loss).head.logits(vectors))
                    is_right = (chances.argmax(1) == labels)[is_test]
                    tested = labels[is_test]
                    scores[seed, number] = np.mean(
                        [is_right[tested == c].mean() for c in {*tested}]
                    )
                    if order == "queue":
                        pool[count:] = pool[count:][
                            np.argsort(task.confidence(chances[pool[count:]]))
                        ]
            shown = " | ".join(f"{score:.1%}" for score in scores.mean(0))
            print(f"| {name}, {order} | {shown} |", flush=True)


def similar(setup: Setup) -> None:
    """Up to four test images of each class are the example in turn, among those of other groups."""
    for name in ("clothing", "tiles"):
        model, _, images, features = _features(setup, name)
        is_test = images.where("split", "test")
        usual, pool = features[~is_test][:400], features[is_test]
        labels, groups = np.array(images.values("label"))[is_test], fold_hashes(images)[is_test]
        summaries = unit(pool[:, model.description.summary])
        precisions = {"a plain cosine": [], "similar": []}
        for label in sorted(set(labels) - {GOOD}):
            members = np.flatnonzero(labels == label)
            for row in members[:: -(-len(members) // 4)]:
                others = groups != groups[row]
                if (is_wanted := labels[others] == label).any():
                    ours = Similarity(pool[[row]], Baseline(usual, model.card.layout)).scores(
                        pool[others]
                    )
                    both = summaries[others] @ summaries[row], ours
                    for found, scores in zip(precisions.values(), both, strict=True):
                        found.append(average_precision_score(is_wanted, scores))
        print(name, {title: round(float(np.mean(p)), 2) for title, p in precisions.items()})


def long_queue(setup: Setup) -> None:
    """100,000 captured images wait in the demo's root. All their records name one file."""
    shutil.rmtree(root := setup.work / "long-queue", ignore_errors=True)
    model = command_json("demo", "--root", root)["training"]["model"]
    (root / CAPTURED).mkdir(parents=True)
    for number in range(WAITING):
        image = content_id(b"%d" % number)
        record = Captured(
            request=image,
            image=image,
            file="digits/7/0007.png",
            name="",
            time=now(),
            model=model,
            answer=[str(number % 10)],
            confidence=number / WAITING,
            reason=UNSURE,
            is_sample=False,
        )
        with mock.patch("os.fsync"):
            store.write(str(root), f"{CAPTURED}/{image}.json", record)
    started, command = time.perf_counter(), [*SHARDLINE, "review", "--root", root, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        client = httpx.Client(
            base_url=server.stderr.readline().split()[-1], trust_env=False, timeout=60
        )

        def view() -> dict:
            return client.post("/view", json={"queue": "captured"}).json()

        for count in (1, WAITING):
            while view()["count"] < count:
                time.sleep(1)
            print(f"{count:,} shown after {time.perf_counter() - started:.0f} s")
        seconds, items = [], view()["items"]
        for _ in range(20):
            started = time.perf_counter()
            client.post("/decide", json={"labels": {items[0]["id"]: None}}).raise_for_status()
            items = view()["items"]
            seconds.append(time.perf_counter() - started)
        memory = psutil.Process(server.pid).memory_info().rss / 1e6
        print(f"A decision and the next view: {1000 * np.median(seconds):.0f} ms; {memory:.0f} MB")
        server.kill()
