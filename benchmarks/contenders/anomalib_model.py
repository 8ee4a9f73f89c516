"""Fits one of anomalib's models to the good tiles, and answers the test tiles one at a time.

Usage: python -m ... LABELS_CSV NAME, in the environment of peers/anomalib.txt.

NAME is anomaly_dino, patchcore or default_patchcore. The last is only timed, with random weights
and a random memory of the default size.
"""

import csv
import json
import sys
import time
from pathlib import Path

import torch
from anomalib.models import AnomalyDINO, Patchcore
from PIL import Image
from sklearn.metrics import roc_auc_score
from torchvision.transforms.functional import to_tensor

ONE_PATCH_IN, CORESET = 11, 0.05
"""PatchCore's default, a tenth of all the patches, would take hours to choose on two cores."""
TIMED = 60

table, name = Path(sys.argv[1]), sys.argv[2]
rows = list(csv.DictReader(table.read_text().splitlines()))
torch.manual_seed(0)
torch.set_grad_enabled(False)
peer = {
    "anomaly_dino": AnomalyDINO,
    "patchcore": lambda: Patchcore("resnet18", coreset_sampling_ratio=CORESET),
    "default_patchcore": lambda: Patchcore(pre_trained=False),
}[name]()
good = [row for row in rows if row["split"] != "test" and row["label"] == "Free"]


def batches(chosen, size):
    for start in range(0, len(chosen), size):
        files = (Image.open(table.parent / row["path"]) for row in chosen[start : start + size])
        images = (to_tensor(image.convert("RGB")) for image in files)
        yield torch.stack([peer.pre_processor.transform(image) for image in images])


def scores(chosen):
    return [float(peer.model(batch).pred_score) for batch in batches(chosen, 1)]


if name == "default_patchcore":
    patches, width = peer.model.train()(next(batches(good, 1))).shape
    peer.model.memory_bank = torch.rand(
        int(len(good) * patches * peer.coreset_sampling_ratio), width
    )
    peer.model.eval()
    scores(good[:1])
    started = time.perf_counter()
    scores(good[:5])
    print(json.dumps({"ms_an_answer": round(1000 * (time.perf_counter() - started) / 5)}))
    sys.exit()

started = time.perf_counter()
for batch in batches(good, 32):
    peer.model.train()(batch)
    if name == "patchcore":
        patches = peer.model.embedding_store
        patches[-1] = patches[-1][::ONE_PATCH_IN].clone()
peer.fit()
peer.model.eval()
fitted = time.perf_counter()

tested = [row for row in rows if row["split"] == "test"]
found = scores(tested[:-TIMED])
warm = time.perf_counter()
found += scores(tested[-TIMED:])
result = {
    "auroc": round(roc_auc_score([row["label"] != "Free" for row in tested], found), 3),
    "seconds_to_fit": round(fitted - started),
    "ms_an_answer": round(1000 * (time.perf_counter() - warm) / TIMED),
}
print(json.dumps(result))
