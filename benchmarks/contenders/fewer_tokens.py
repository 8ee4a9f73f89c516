"""A linear head's cross-validated score with token merging, and with a smaller input.

Usage: python -m ... ROWS_JSON, in the environment of peers/pytorch.txt. The file has, for each
set's name, rows of a path, a label and a group. Merging is that of Bolya et al. (2023).
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import Dinov2Model, SiglipVisionModel

BATCH = 16
siglip = SiglipVisionModel.from_pretrained("google/siglip2-base-patch16-224", dtype=torch.bfloat16)
siglip = getattr(siglip, "vision_model", siglip)
dino = Dinov2Model.from_pretrained("facebook/dinov2-small", dtype=torch.bfloat16)


def merged(tokens, sizes, count):
    """Adds each of the `count` most redundant odd tokens to the even token that is most like it."""
    unit = torch.nn.functional.normalize(tokens, dim=2)
    likeness, partner = (unit[:, 1::2] @ unit[:, 2::2].transpose(1, 2)).max(2)
    order = likeness.argsort(1, descending=True)
    going, staying = order[:, :count, None], order[:, count:, None]

    def summed(values):
        odd, width = values[:, 1::2], values.shape[2]
        targets = partner[..., None].gather(1, going).expand(-1, -1, width)
        even = values[:, 2::2].scatter_add(1, targets, odd.gather(1, going.expand(-1, -1, width)))
        return torch.cat([values[:, :1], odd.gather(1, staying.expand(-1, -1, width)), even], 1)

    return summed(tokens * sizes) / summed(sizes), summed(sizes)


def through(layers, tokens, count, *more):
    sizes = torch.ones_like(tokens[..., :1])
    for layer in layers:
        tokens = layer(tokens, *more)
        tokens, sizes = merged(tokens, sizes, count) if count else (tokens, sizes)
    return tokens, sizes / sizes.sum(1, keepdim=True)


def with_siglip(pixels, count):
    tokens = siglip.embeddings((pixels * 2 - 1).bfloat16(), interpolate_pos_encoding=True)
    tokens, shares = through(siglip.encoder.layers, tokens, count, None)
    tokens = siglip.post_layernorm(tokens)
    return torch.cat([siglip.head(tokens), (tokens * shares).sum(1)], 1)


def with_dino(pixels, count):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    tokens = dino.embeddings(((pixels - mean) / std).bfloat16())
    tokens, shares = through(dino.encoder.layer, tokens, count)
    tokens = dino.layernorm(tokens)
    return torch.cat([tokens[:, 0], (tokens * shares).sum(1)], 1)


def features(network, paths, side, count):
    rows, seconds = [], 0
    for start in range(0, len(paths), BATCH):
        images = [Image.open(p).convert("RGB").resize((side, side)) for p in paths[start:][:BATCH]]
        pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255
        began = time.process_time()
        with torch.inference_mode():
            rows.append(network(pixels, count).float().numpy())
        seconds += time.process_time() - began
    return np.concatenate(rows), seconds


def score(vectors, labels, groups):
    head = make_pipeline(StandardScaler(), LogisticRegression(C=0.02, max_iter=300))
    recalls, losses = [], []
    for seed in range(3):
        folds = StratifiedGroupKFold(5, shuffle=True, random_state=seed)
        found = cross_val_predict(
            head, vectors, labels, groups=groups, cv=folds, method="predict_proba"
        )
        recalls.append(balanced_accuracy_score(labels, np.unique(labels)[found.argmax(1)]))
        losses.append(log_loss(labels, found))
    return f"{np.mean(recalls):.1%}, {np.mean(losses):.3f}"


sets = json.loads(Path(sys.argv[1]).read_text())
print(f"| Mean recall, log loss | {' | '.join(sets)} | Speed |")
for name, network, smaller, count in (
    ("SigLIP 2", with_siglip, 192, 10),
    ("DINOv2", with_dino, 196, 13),
):
    usual = 0
    ways = {
        "": (224, 0),
        f", merging {count} tokens a block": (224, count),
        f", at {smaller} px": (smaller, 0),
    }
    for title, way in ways.items():
        scores, total = [], 0
        for paths, labels, groups in (zip(*rows, strict=True) for rows in sets.values()):
            vectors, seconds = features(network, paths, *way)
            scores.append(score(vectors, labels, groups))
            total += seconds
        usual = usual or total
        print(f"| {name}{title} | {' | '.join(scores)} | {usual / total:.2f}× |", flush=True)
