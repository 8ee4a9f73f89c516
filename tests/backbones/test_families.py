"""Each family of vision transformer gives the features that Transformers or timm gives."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from shardline import Classifier, InputError
from shardline.exports import converting
from shardline.inference import text
from shardline.inference.extractor import Interpreters
from shardline.nn import backbones, networks
from shardline.recipes import recipe as recipes
from shardline.records.models import Hardware
from shardline.settings import parsing
from shardline.steps import exporting
from tests import helpers

REFERENCES = Path(__file__).parent / "references"
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3)).astype(np.float32)


def build(folder, side=32, policy="float32"):
    model = parsing.build({"model.weights": str(folder)}).model
    return networks.build(model.named(recipes.named_model(model)), [folder], side, 2, policy)


@pytest.mark.parametrize("name", sorted(folder.name for folder in REFERENCES.iterdir()))
def test_the_features_are_those_of_the_library_that_saved_the_weights(name):
    expected = np.load(REFERENCES / name / "expected.npz")
    outputs = converting.with_inner_outputs(build(REFERENCES / name).backbone)(PIXELS)
    np.testing.assert_allclose(outputs["features"][:, :16], expected["summary"], atol=2e-4)
    patches = np.reshape(outputs["grid"][..., :16], (2, 16, 16))
    np.testing.assert_allclose(patches, expected["patches"], atol=2e-4)

    settings = parsing.build({"model.weights": str(REFERENCES / name), "data.image_size": 30})
    recipe = recipes.resolve(settings, Hardware(kind="gpu"), 100)
    assert (recipe.head, recipe.side, recipe.layer_decay) == ("chosen", 32, 0.85)


def test_the_text_embeddings_are_those_of_transformers():
    expected = np.load(REFERENCES / "siglip/expected.npz")["texts"]
    ours = text.embed(REFERENCES / "siglip", ["A photo of a RED bolt", "blue", "blue " * 50])
    unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(ours[:2], unit, atol=1e-5)
    assert np.linalg.norm(ours[2]) == pytest.approx(1)


@pytest.mark.parametrize(("name", "side"), [("timm_dinov3", 48), ("clip", 24)])
def test_at_another_size_it_is_saved_and_converted_with_the_same_features(name, side, tmp_path):
    network = build(REFERENCES / name, side)
    pixels = np.random.default_rng(1).uniform(0, 255, (1, side, side, 3)).astype(np.float32)
    expected = network.layout.pooled(np.asarray(network.backbone(pixels)))
    network.backbone.save(tmp_path / "saved.keras")
    loaded = keras.saving.load_model(tmp_path / "saved.keras")
    converted = Interpreters(converting.backbone_to_litert(loaded, network.layout))(pixels[0])
    np.testing.assert_allclose(network.layout.pooled(converted["features"]), expected[0], atol=1e-3)
    in_16_bits = build(REFERENCES / name, side, "mixed_bfloat16").backbone(pixels)
    np.testing.assert_allclose(network.layout.pooled(np.asarray(in_16_bits)), expected, atol=0.15)


def test_a_large_input_is_cut_into_tiles_and_lower_blocks_learn_more_slowly():
    network = build(REFERENCES / "siglip", 448)
    assert converting.with_inner_outputs(network.backbone).output["grid"].shape[1:3] == (56, 56)
    depths = backbones.depth_from_top(network.whole)
    by_layer = {v.path.split("/")[0]: depths.get(id(v)) for v in network.whole.weights}
    layers = ("token_embedding", "blocks_0_q", "blocks_1_down", "pool_v")
    assert [by_layer[name] for name in layers] == [2, 1, 0, None]


@pytest.mark.parametrize("config", [{"model_type": "beit"}, {"architecture": "vit_relpos_base"}])
def test_another_architecture_is_named_with_those_that_load(config, tmp_path):
    folder = shutil.copytree(REFERENCES / "vit", tmp_path / "other")
    (folder / "config.json").write_text(json.dumps(config))
    (name,) = config.values()
    with pytest.raises(InputError, match=f"{name}, cannot be loaded.*SigLIP 2, DINOv2, DINOv3"):
        build(folder)


def test_a_layer_that_would_be_left_out_is_refused(tmp_path):
    folder = shutil.copytree(REFERENCES / "timm_vit", tmp_path / "more")
    tensors = load_file(file := folder / "model.safetensors")
    save_file(tensors | {"blocks.0.attn.q_norm.weight": np.ones(8, np.float32)}, file)
    with pytest.raises(InputError, match=r"unknown layers, such as .*q_norm"):
        build(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["siglip", "timm_dinov3"])
def test_it_is_fine_tuned_explained_and_exported(name, source, root, tmp_path):
    settings = {"model.name": "auto", "model.weights": str(REFERENCES / name)}
    settings |= {"data.image_size": 32, "train.fine_tune": True, "train.epochs": 1}
    ended = helpers.run(source, root, settings)
    assert ended["training"]["steps"] > 0
    assert ended["training"]["fine_tuning"]["accuracy"] > 0.8
    (why,) = Classifier.load(root).explain(source / "red/0.png")
    assert (why.label, why.heat.max()) == ("red", 1)
    for format in ("onnx", "saved_model") if name == "siglip" else ("onnx",):
        assert exporting.export(str(root), str(tmp_path / format), format).agreement == 1
