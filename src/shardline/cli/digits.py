"""The demo's data: the UCI handwritten digits (Alpaydin and Kaynak), which scikit-learn bundles."""

import io

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from shardline import storage

SETTINGS = {
    "model.name": "convnet",
    "data.image_size": 8,
    "data.test": 0.2,
    "train.augment": "none",
    "train.epochs": 15,
}


def write(folder: str) -> None:
    """Writes the 1,797 images as PNG files in class folders, unless they are there."""
    digits = load_digits()
    present = {file.name for file in storage.walk(folder)}
    for number, (ink, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        if (name := f"{label}/{number:04}.png") not in present:
            encoded = io.BytesIO()
            Image.fromarray(np.uint8(255 - ink * 255 / 16)).save(encoded, "PNG")
            storage.write(storage.join(folder, name), encoded.getvalue())
