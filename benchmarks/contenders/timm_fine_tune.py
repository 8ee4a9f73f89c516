"""Fine-tunes one of timm's networks for eight epochs, drawing each class equally often.

Usage: python -m ... LABELS_CSV NETWORK, in the environment of peers/anomalib.txt.
"""

import csv
import json
import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from torchvision.transforms import v2

EPOCHS, BATCH = 8, 32

table = Path(sys.argv[1])
rows = list(csv.DictReader(table.read_text().splitlines()))
classes = sorted({row["label"] for row in rows})
torch.manual_seed(0)
model = timm.create_model(sys.argv[2], True, num_classes=len(classes))
model = model.to(memory_format=torch.channels_last)
config = model.pretrained_cfg
scale = v2.Compose([v2.ToDtype(torch.float32, True), v2.Normalize(config["mean"], config["std"])])
augment = v2.Compose(
    [v2.RandomResizedCrop(224, (0.88, 1), (0.94, 1.06)), v2.RandomHorizontalFlip()]
)


def split(name):
    chosen = [row for row in rows if row["split"] == name]
    images = (Image.open(table.parent / row["path"]).convert("RGB") for row in chosen)
    pixels = [v2.functional.pil_to_tensor(image.resize((224, 224))) for image in images]
    return torch.stack(pixels), torch.tensor([classes.index(row["label"]) for row in chosen])


pixels, labels = split("train")
steps = EPOCHS * (len(labels) // BATCH)
optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, steps, pct_start=0.1)
for _ in range(steps):
    batch = torch.multinomial(1 / labels.bincount()[labels], BATCH, replacement=True)
    views = scale(torch.stack([augment(image) for image in pixels[batch]]))
    logits = model(views.contiguous(memory_format=torch.channels_last))
    torch.nn.functional.cross_entropy(logits, labels[batch]).backward()
    optimiser.step()
    optimiser.zero_grad()
    schedule.step()

pixels, labels = split("test")
with torch.no_grad():
    answers = torch.cat([model.eval()(scale(part)).argmax(1) for part in pixels.split(BATCH)])
is_right = (answers == labels).float()
recall = torch.stack([is_right[labels == number].mean() for number in range(len(classes))]).mean()
print(
    json.dumps(
        {"mean_recall": round(recall.item(), 3), "accuracy": round(is_right.mean().item(), 3)}
    )
)
