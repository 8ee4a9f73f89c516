"""What a careful user would write: frozen SigLIP 2 and a logistic regression.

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

source, splits = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
processor = AutoImageProcessor.from_pretrained(NAME)
model = SiglipVisionModel.from_pretrained(NAME).eval()


def features(paths):
    for start in range(0, len(paths), BATCH):
        images = [Image.open(source / path).convert("RGB") for path in paths[start : start + BATCH]]
        with torch.inference_mode():
            result = model(**processor(images, return_tensors="pt"))
        yield torch.cat([result.pooler_output, result.last_hidden_state.mean(1)], 1).numpy()


def labelled(paths):
    return np.concatenate(list(features(paths))), [Path(path).parent.name for path in paths]


head = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
head.fit(*labelled(splits["train"] + splits["validation"]))
print(json.dumps({"accuracy": head.score(*labelled(splits["test"]))}))
