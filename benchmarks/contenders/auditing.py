"""Audits generated features on two runs: python -m ... IMAGES"""

import dataclasses
import json
import sys
import tempfile
import time

import numpy as np

from benchmarks.contenders import generated
from shardline.datasets.dataset import Dataset
from shardline.evaluation import audit, copies
from shardline.evaluation.embeddings import Embeddings
from shardline.evaluation.neighbours import Neighbours
from shardline.records.datasets import Manifest
from shardline.table.examples import Example, Examples

CLASSES, ASKED = [f"{number:03}" for number in range(100)], 1000
SPLITS = ["test", *["train"] * 8, "validation"]


def seconds(function, *arguments):
    started = time.monotonic()
    function(*arguments)
    return round(time.monotonic() - started, 1)


ids = generated.ids(int(sys.argv[1]))
vectors, labels = generated.features(ids, len(CLASSES))
images = Examples.collect(
    Example(f"{n}.png", id.hex().ljust(32, "0"), CLASSES[label], "", SPLITS[n % 10])
    for n, (id, label) in enumerate(zip(ids.tolist(), labels, strict=True))
)
with tempfile.TemporaryDirectory() as root:
    dataset = Dataset(root, Manifest.model_construct(task="single_label", classes=CLASSES))
    # Images with no perceptual hash are not searched for copies, which would need their pixels.
    unhashed = Embeddings(dataset, images, vectors, "unhashed")
    known = dataclasses.replace(
        unhashed, images=images.with_column("phash", np.ones(len(ids), np.int64)), key="hashed"
    )
    earlier = len(ids) * 99 // 100
    last_run = dataclasses.replace(
        known, images=known.images.take(np.arange(earlier)), vectors=vectors[:earlier]
    )
    found = {
        "labels and outliers": seconds(audit.examine, unhashed, True),
        "neighbours": seconds(copies.proposed_across_splits, last_run),
        "after adding 1%": seconds(copies.proposed_across_splits, known),
    }
    among, queries = Neighbours(known), known.rows("test")[:ASKED]
    asked = (known, queries, known.rows("train", "validation"), 8)
    ours, exact = among.nearest(*asked).rows, among.exactly(*asked).rows
has_duplicate = queries % 100 == 0
found["recall of 8"] = float((ours[:, :, None] == exact[:, None]).any(2).mean())
found["recall of near-duplicates"] = float(
    (ours[has_duplicate, 0] == exact[has_duplicate, 0]).mean()
)
print(json.dumps(found))
