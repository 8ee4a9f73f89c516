"""fastai's usual recipe: `fine_tune` of ResNet-18, for one frozen epoch and four more.

Usage: python -m ... SOURCE SPLITS_JSON, in the environment of peers/pytorch.txt.
"""

import json
import sys
from pathlib import Path

import pandas as pd
import torch

# fastai imports this, which PyTorch has dropped, for activations that a ResNet does not have.
torch.jit.script = lambda function: function

from fastai.vision.all import ImageDataLoaders, Resize, set_seed, vision_learner  # noqa: E402

source, splits = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
set_seed(0)
rows = [
    (path, Path(path).parent.name, split == "validation")
    for split in ("train", "validation")
    for path in splits[split]
]
loaders = ImageDataLoaders.from_df(
    pd.DataFrame(rows), source, valid_col=2, item_tfms=Resize(224), bs=32, num_workers=0
)
learner = vision_learner(loaders, "resnet18.a1_in1k")
with learner.no_bar():
    learner.fine_tune(4)
    probabilities, _ = learner.get_preds(dl=loaders.test_dl([source / p for p in splits["test"]]))
answers = [loaders.vocab[number] for number in probabilities.argmax(1).tolist()]
right = [answer == Path(p).parent.name for answer, p in zip(answers, splits["test"], strict=True)]
print(json.dumps({"accuracy": sum(right) / len(right)}))
