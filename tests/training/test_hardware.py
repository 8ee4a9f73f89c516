"""Which engine takes which chip, on machines that are described by their files."""

import os

import pytest

from shardline import InputError
from shardline.recipes import hardware
from shardline.settings import Train
from tests.helpers import put

CHIPS = {
    "tpu": {
        "sys/bus/pci/devices/a/vendor": b"0x1ae0\n",
        "sys/bus/pci/devices/a/device": b"0x0063\n",
    },
    "gpu": {"proc/driver/nvidia/gpus/a/information": b""},
    "gpu in WSL2": {"usr/lib/wsl/lib/libcuda.so.1": b""},
    "none": {},
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a machine that has a chip, and some packages besides TensorFlow and JAX."""
    if hardware.tensorflow_has_cuda() or hardware.jax_has_cuda():
        pytest.skip("This machine's own CUDA libraries cannot be hidden")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def make(chip, *packages):
        for path, content in CHIPS[chip].items():
            put(tmp_path / path, content)
        for name in packages:
            folder = f"{name.replace('-', '_')}-1.dist-info"
            put(tmp_path / "site" / folder / "METADATA", f"Name: {name}".encode())
            put(tmp_path / "site/libtpu/__init__.py", b"")
        monkeypatch.syspath_prepend(tmp_path / "site")
        return str(tmp_path)

    return make


@pytest.mark.parametrize(
    ("chip", "packages", "settings", "kind", "engine"),
    [
        ("tpu", ["libtpu"], {}, "tpu", "jax"),  # As on Colab and Kaggle.
        ("tpu", ["libtpu", "tensorflow-tpu"], {}, "tpu", "tensorflow"),
        ("tpu", ["libtpu", "tensorflow-tpu"], {"accelerator": "v6e-1"}, "tpu", "jax"),
        ("tpu", ["libtpu"], {"accelerator": "v5e-1"}, "tpu", "jax"),
        ("tpu", ["libtpu"], {"accelerator": "cpu"}, "cpu", "tensorflow"),
        ("none", ["libtpu"], {}, "cpu", "tensorflow"),
        ("gpu", ["nvidia-cudnn-cu12", "jax-cuda12-plugin"], {}, "gpu", "tensorflow"),
        ("gpu", ["jax-cuda13-plugin"], {}, "gpu", "jax"),
        ("gpu in WSL2", ["nvidia-cudnn-cu12"], {}, "gpu", "tensorflow"),
    ],
)
def test_auto_takes_jax_where_tensorflow_cannot_drive_the_chip(
    machine, chip, packages, settings, kind, engine
):
    system, train = machine(chip, *packages), Train(**settings)
    assert (hardware.expected(train, system).kind, hardware.engine(train, system)) == (kind, engine)


@pytest.mark.parametrize(
    ("chip", "settings", "advice"),
    [
        ("tpu", {}, "pip install '.[tpu]'"),
        ("tpu", {"engine": "tensorflow"}, "tensorflow-tpu"),
        ("gpu", {}, "pip install '.[gpu]'"),
        ("gpu in WSL2", {"engine": "jax"}, "pip install 'jax[cuda12]'"),
    ],
)
def test_a_chip_that_cannot_be_used_comes_with_what_to_install(machine, chip, settings, advice):
    system, train = machine(chip), Train(**settings)
    assert hardware.expected(train, system).kind == "cpu"
    assert advice in hardware.unused_chip(train, system)
    assert not hardware.unused_chip(Train(accelerator="cpu"), system)
    assert not hardware.unused_chip(train, f"{system}/nowhere")


def test_tensorflow_starts_a_tpu_with_the_variables_of_keras_rs(machine, monkeypatch):
    machine("tpu", "libtpu", "tensorflow-tpu")
    monkeypatch.setattr(os, "environ", {"TF_XLA_FLAGS": "--mine"})
    hardware.prepare_environment(Train(accelerator="v5e-4"))
    assert os.environ.pop("TF_PLUGGABLE_DEVICE_LIBRARY_PATH").endswith("libtpu/libtpu.so")
    assert os.environ == {
        "TF_XLA_FLAGS": "--mine --tf_mlir_enable_mlir_bridge=true",
        "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true",
        "PJRT_DEVICE": "TPU",
        "TPU_NAME": "local",
    }


def test_jax_refuses_another_machine_s_tpu():
    with pytest.raises(InputError, match="this machine's own TPU"):
        hardware.engine(Train(engine="jax", tpu="grpc://127.0.0.1:1"))
