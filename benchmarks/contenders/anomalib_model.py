"""Fits one of anomalib's models to the good tiles, and scores the test tiles.

Usage: python -m ... LABELS_CSV padim|patchcore, in the environment of peers/anomalib.txt.
"""

import csv
import json
import sys
from pathlib import Path

import torch
from anomalib.models import Padim, Patchcore
from PIL import Image
from sklearn.metrics import roc_auc_score
from torchvision.transforms.functional import to_tensor

ONE_PATCH_IN, CORESET = 11, 0.05
"""PatchCore's default, a tenth of all the patches, would take hours to choose on two cores."""

table, name = Path(sys.argv[1]), sys.argv[2]
rows = list(csv.DictReader(table.read_text().splitlines()))
torch.manual_seed(0)
peer = (
    Padim("resnet18") if name == "padim" else Patchcore("resnet18", coreset_sampling_ratio=CORESET)
)


def batches(chosen):
    for start in range(0, len(chosen), 32):
        files = (Image.open(table.parent / row["path"]) for row in chosen[start : start + 32])
        images = (to_tensor(image.convert("RGB")) for image in files)
        yield torch.stack([peer.pre_processor.transform(image) for image in images])


tested = [row for row in rows if row["split"] == "test"]
with torch.no_grad():
    for batch in batches(
        [row for row in rows if (row["split"], row["label"]) == ("train", "Free")]
    ):
        peer.model.train()(batch)
        if name == "patchcore":
            patches = peer.model.embedding_store
            patches[-1] = patches[-1][::ONE_PATCH_IN].clone()
    peer.fit()
    scores = torch.cat([peer.model.eval()(batch).pred_score.ravel() for batch in batches(tested)])
print(
    json.dumps({"auroc": round(roc_auc_score([r["label"] != "Free" for r in tested], scores), 3)})
)
