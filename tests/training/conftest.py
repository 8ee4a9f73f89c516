import shutil

import pytest

from tests import helpers


@pytest.fixture(scope="session")
def sharded(tmp_path_factory):
    """84 training images, so ten batches of 8, and 15 for validation, which need padding."""
    folder = tmp_path_factory.mktemp("sharded")
    for split, each in (("train", 28), ("validation", 5), ("test", 4)):
        helpers.make_source(folder / "source" / split, each)
    helpers.shard(folder / "source", folder / "root")
    return folder / "root"


@pytest.fixture
def root(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "root")


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """Settings for a real keras-hub preset in a local folder, with random weights."""
    import keras
    import keras_hub

    keras.utils.set_random_seed(1)
    folder = str(tmp_path_factory.mktemp("preset"))
    keras_hub.models.ResNetBackbone(
        [64], [3], [64, 16], [1, 1], [1, 2], "basic_block"
    ).save_to_preset(folder)
    keras_hub.layers.ResNetImageConverter(scale=1 / 127.5, offset=-1.0).save_to_preset(folder)
    return {"model.name": "preset:tiny", "model.weights": folder}
