import os
from pathlib import Path

import hypothesis
import pytest

# Set before any Google library is imported, and inherited by the processes that tests start.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
)
for variable in ("GOOGLE_APPLICATION_CREDENTIALS", "TF_CONFIG", "STORAGE_EMULATOR_HOST"):
    os.environ.pop(variable, None)

from tests import helpers  # noqa: E402

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture
def source(tmp_path):
    """120 pictures in three classes that a model tells apart at once."""
    return helpers.make_source(tmp_path / "source")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def gcs(tmp_path, monkeypatch):
    """Cloud Storage on loopback, for this process's client and for the processes it starts."""
    from tests.fakes.gcs import FakeStorage

    with FakeStorage(tmp_path) as fake:
        for name, value in fake.environment.items():
            monkeypatch.setenv(name, value)
        yield fake


@pytest.fixture
def vertex(monkeypatch):
    from tests.fakes.vertex import FakeVertex

    with FakeVertex() as fake:
        monkeypatch.setenv("SHARDLINE_VERTEX_ENDPOINT", fake.url)
        yield fake
    assert fake.violations == []


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("SHARDLINE_TEST_DATA")
    if not folder:
        pytest.skip("SHARDLINE_TEST_DATA does not name a folder of real images")
    return Path(folder).resolve()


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
