"""What a careful user would write: frozen SigLIP 2 in bfloat16, and a logistic regression.

A CPU without bfloat16 instructions gets float32, which is several times faster there.

Usage: python -m ... SOURCE SPLITS_JSON, in the environment of peers/pytorch.txt.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoImageProcessor, SiglipVisionModel

NAME, BATCH = "google/siglip2-base-patch16-224", 16
DTYPE = torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32

processor = AutoImageProcessor.from_pretrained(NAME)
model = SiglipVisionModel.from_pretrained(NAME, dtype=DTYPE).eval()


def embed(images):
    pixels = processor([image.convert("RGB") for image in images], return_tensors="pt")
    with torch.inference_mode():
        result = model(pixels["pixel_values"].to(DTYPE))
    return torch.cat([result.pooler_output, result.last_hidden_state.mean(1)], 1).float().numpy()


def labelled(source, paths):
    batches = (paths[start : start + BATCH] for start in range(0, len(paths), BATCH))
    rows = [embed([Image.open(source / path) for path in batch]) for batch in batches]
    return np.concatenate(rows), [Path(path).parent.name for path in paths]


if __name__ == "__main__":
    source, splits = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
    head = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
    head.fit(*labelled(source, splits["train"] + splits["validation"]))
    print(json.dumps({"accuracy": head.score(*labelled(source, splits["test"]))}))
