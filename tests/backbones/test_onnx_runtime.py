"""A backbone that is translated to ONNX in 8 bits gives the features that it gives under LiteRT."""

import os
import subprocess
import sys

import keras
import numpy as np
import onnx
import pytest

from shardline.exports import converting
from shardline.inference import litert_to_onnx
from shardline.inference.extractor import Interpreters
from shardline.inference.onnx_sessions import Session
from tests.backbones.test_families import REFERENCES, build
from tests.tiny_dinov2 import write_tiny_dinov2

WIDTH = 256


def in_both(backbone, *layout):
    content = converting.backbone_to_litert(backbone, *layout)
    return Interpreters(content), Session(litert_to_onnx.translate(content))


def photo(side):
    return np.random.default_rng(0).uniform(0, 255, (side, side, 3))


@pytest.mark.parametrize(
    ("name", "side"), [("siglip", 32), ("siglip", 448), ("clip", 30), ("timm_dinov3", 32)]
)
def test_each_output_is_litert_s_where_no_layer_is_large_enough_for_8_bits(name, side):
    network = build(REFERENCES / name, side)
    expected, found = (run(photo(side)) for run in in_both(network.backbone, network.layout))
    assert found.keys() == expected.keys() == {"features", "grid", "places"}
    for output, values in expected.items():
        np.testing.assert_allclose(found[output], values, atol=1e-3, strict=True)


def test_dinov2_is_close_in_8_bits(tmp_path):
    write_tiny_dinov2(tmp_path, width=192)
    network = build(tmp_path, 56)
    expected, found = (run(photo(56))["grid"] for run in in_both(network.backbone, network.layout))
    assert 1e-4 < np.abs(found - expected).mean() / expected.std() < 0.05


def layer_norm(axis):
    tokens, norm = keras.Input((5, 8)), keras.layers.LayerNormalization(axis, epsilon=0.5)
    network = keras.Model(tokens, keras.layers.Flatten()(norm(tokens)))
    rng = np.random.default_rng(0)
    norm.set_weights([rng.normal(1, 1, weight.shape) for weight in norm.weights])
    return converting.backbone_to_litert(network)


def test_a_layer_norm_over_the_channels_becomes_one_operator():
    translated = litert_to_onnx.translate(content := layer_norm(axis=-1))
    kinds = {node.op_type for node in onnx.load_from_string(translated).graph.node}
    assert kinds == {"LayerNormalization", "Reshape", "Identity"}
    given = np.random.default_rng(0).normal(3, 1, (5, 8))
    expected, found = Interpreters(content)(given), Session(translated)(given)
    np.testing.assert_allclose(found["features"], expected["features"], atol=1e-5)


def test_a_layer_norm_over_the_tokens_is_not_taken_for_one_over_the_channels():
    assert litert_to_onnx.translate(layer_norm(axis=1)) is None


def two_layers(kernel):
    """A network whose first layer passes its tokens on as they are, and whose second has 8 bits."""
    tokens, first, second = keras.Input((5, WIDTH)), *map(keras.layers.Dense, [WIDTH] * 2)
    hidden = keras.ops.minimum(first(tokens), 1e9)  # This keeps the converter from joining the two.
    network = keras.Model(tokens, keras.layers.Flatten()(second(hidden)))
    first.set_weights([np.eye(WIDTH), np.zeros(WIDTH)])
    second.set_weights([kernel, np.linspace(-1, 1, WIDTH)])
    return in_both(network)


def test_each_token_keeps_its_precision_beside_huge_empty_and_one_signed_ones():
    rng = np.random.default_rng(0)
    runs = two_layers(rng.normal(0, 1, (WIDTH, WIDTH)))
    tokens = rng.normal([[0], [0], [0], [-9], [9]], [[1e4], [1], [0], [1], [1]], (5, WIDTH))
    expected, found = (run(tokens)["features"].reshape(5, -1) for run in runs)
    errors = np.abs(found - expected).mean(1) / np.abs(expected).mean(1)
    assert 1e-4 < errors.max() < 0.03


def test_the_largest_weights_and_inputs_do_not_overflow():
    runs = two_layers(np.ones((WIDTH, WIDTH)) * np.resize([1, -1], WIDTH))
    expected, found = (run(np.ones((5, WIDTH)))["features"] for run in runs)
    np.testing.assert_allclose(found, expected, rtol=0.01)


def test_a_convnet_is_not_translated():
    pixels = keras.Input((8, 8, 3))
    network = keras.Model(pixels, keras.layers.Flatten()(keras.layers.Conv2D(4, 3)(pixels)))
    assert litert_to_onnx.translate(converting.backbone_to_litert(network)) is None


def test_onnx_runtime_keeps_no_telemetry(tmp_path):
    """With telemetry, its import stores an id and a queue of events in the user's cache."""
    unset = ("ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME", "CI")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    command = [sys.executable, "-c", "import shardline.inference.onnx_sessions"]
    subprocess.run(command, env=environment | {"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.iterdir())
