import collections
import contextlib
import os
import secrets
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest

TESTS = Path(__file__).parent

# Set before any Google library is imported, and inherited by the processes that tests start.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its threads spin while another test has their core.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Compiling takes longer than a test's steps.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(TESTS.parent), str(TESTS / "own_code"), os.environ.get("PYTHONPATH")])
)
for variable in ("GOOGLE_APPLICATION_CREDENTIALS", "TF_CONFIG", "STORAGE_EMULATOR_HOST"):
    os.environ.pop(variable, None)

from shardline.base import machine  # noqa: E402
from tests import forked, helpers  # noqa: E402
from tests.sharing import built_once  # noqa: E402
from tests.tiny_dinov2 import write_tiny_dinov2  # noqa: E402

machine.collect_garbage_rarely()
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # pytest's workers share them.
        stack = contextlib.ExitStack()
        compiled = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ["JAX_COMPILATION_CACHE_DIR"] = compiled
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        stack.enter_context(forked.servers())
        config.add_cleanup(stack.close)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Starts with the files that take longest, so that no worker is left alone with one at the end.

    Those are the files that run published models, and then those with the most tests.
    """
    counts = collections.Counter(item.path for item in items)
    longest = {item.path for item in items if item.get_closest_marker("downloads")}
    items.sort(key=lambda item: (item.path not in longest, -counts[item.path]))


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


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("minio is not on the PATH; conda-forge has it as minio-server")
    from tests.fakes import minio

    with minio.running(tmp_path_factory.mktemp("minio")) as url:
        yield url


@pytest.fixture
def s3(minio, monkeypatch):
    """The URI of a new bucket, for this process's client and for the processes it starts."""
    from tests.fakes.minio import client, environment

    for name, value in environment(minio).items():
        monkeypatch.setenv(name, value)
    client(minio).create_bucket(Bucket=(name := secrets.token_hex(8)))
    return f"s3://{name}"


@pytest.fixture
def kubeflow():
    from tests.fakes.kubeflow import FakeKubeflow

    with FakeKubeflow() as fake:
        yield fake
    assert fake.violations == []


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

    def build(folder):
        import keras
        import keras_hub

        keras.utils.set_random_seed(1)
        models, layers = keras_hub.models, keras_hub.layers
        backbone = models.ResNetBackbone([64], [3], [64, 16], [1, 1], [1, 2], "basic_block")
        backbone.save_to_preset(str(folder))
        layers.ResNetImageConverter(scale=1 / 127.5, offset=-1.0).save_to_preset(str(folder))
        return {"model.name": "preset:tiny", "model.weights": str(folder)}

    return built_once(tmp_path_factory, "preset", build)


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    """Settings for a two-block DINOv2 with random weights, in the files that the hub serves."""

    def build(folder):
        write_tiny_dinov2(folder)
        return {"model.name": "auto", "model.weights": str(folder)}

    return built_once(tmp_path_factory, "dinov2", build)
