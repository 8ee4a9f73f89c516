import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from shardline.nn import efficientnet_lite
from tests import helpers
from tests.sharing import built_once


@pytest.fixture(scope="session")
def sharded(tmp_path_factory):
    """84 training images, so ten batches of 8, and 15 for validation, which need padding."""

    def build(folder):
        for split, each in (("train", 28), ("validation", 5), ("test", 4)):
            helpers.make_source(folder / "source" / split, each)
        helpers.shard(folder / "source", folder / "root")
        return folder / "root"

    return built_once(tmp_path_factory, "sharded", build)


@pytest.fixture
def root(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "root")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Settings, with random weights in the names and shapes of timm's file, but fewer blocks."""
    folder, rng, tensors = tmp_path_factory.mktemp("lite"), np.random.default_rng(0), {}

    def add(name, norm, outputs, inputs, kernel=1, gain=1.0):
        std = gain * (2 / (inputs * kernel**2)) ** 0.5
        tensors[f"{name}.weight"] = rng.normal(0, std, (outputs, inputs, kernel, kernel))
        for part, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            tensors[f"{norm}.{part}"] = np.full(outputs, value)

    add("conv_stem", "bn1", 32, 3, 3)
    add("blocks.0.0.conv_dw", "blocks.0.0.bn1", 32, 1, 3)
    add("blocks.0.0.conv_pw", "blocks.0.0.bn2", width := 16, 32)
    for stage, (_, kernel, _, channels) in enumerate(efficientnet_lite.STAGES[1:], 1):
        for block in range(2 if stage == 3 else 1):
            at = f"blocks.{stage}.{block}"
            add(f"{at}.conv_pw", f"{at}.bn1", 6 * width, width)
            add(f"{at}.conv_dw", f"{at}.bn2", 6 * width, 1, kernel)
            add(f"{at}.conv_pwl", f"{at}.bn3", channels, 6 * width, gain=0.2 if block else 1)
            width = channels
    add("conv_head", "bn2", 1280, width)
    save_file({name: np.float32(v) for name, v in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    settings = {"model.size": "small", "model.small_weights": str(folder), "data.image_size": 40}
    return helpers.LINEAR | settings | {"train.epochs": 2, "train.batch_size": 32}
