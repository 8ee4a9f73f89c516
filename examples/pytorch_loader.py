"""Trains a small PyTorch network from the shards, with no TensorFlow import.

python examples/pytorch_loader.py shardline-root
"""

import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import shardline


def as_tensors(batch):
    """Your own augmentation goes here: each image is a Pillow image."""
    pixels = np.stack([image.resize((32, 32)) for image, _ in batch])
    labels = torch.tensor([label for _, label in batch])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, labels


if __name__ == "__main__":
    train, test = (shardline.ImageDataset(sys.argv[1], split) for split in ("train", "test"))
    model = nn.Sequential(
        nn.Conv2d(3, 16, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 14 * 14, len(train.classes))
    )
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        for images, labels in DataLoader(
            train, 32, shuffle=True, num_workers=2, collate_fn=as_tensors
        ):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    batches = DataLoader(test, 256, collate_fn=as_tensors)
    right = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in batches)
    print(f"{right} of {len(test)} test images right")
