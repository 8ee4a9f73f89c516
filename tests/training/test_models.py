import subprocess
import sys

import keras
import numpy as np
import pytest

from shardline import InputError, tasks
from shardline.nn import backbones, networks
from shardline.recipes import recipe as recipes
from shardline.recipes import user_code, weights
from shardline.records.models import Hardware
from shardline.settings import Model, catalog, parsing
from shardline.training import lowering, tensorflow_engine
from tests import helpers


# The base DINOv2 is the small one, wider.
@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in catalog.BUILT_IN if n != "dinov2_base"])
def test_every_built_in_model_s_step_lowers_to_xla(name, monkeypatch):
    config = catalog.BUILT_IN[name].config
    if "num_hidden_layers" in (tower := config.get("vision_config", config)):
        monkeypatch.setitem(tower, "num_hidden_layers", 2)  # A transformer's blocks are all alike.
    settings = parsing.build({"model.name": name})
    planned = recipes.resolve_and_check(settings, Hardware(kind="tpu", replicas=1), 1000)
    network = lowering.Planned(settings.model, (), planned)
    cpu = tensorflow_engine.connect(settings.train)
    text = lowering.training_step(cpu, network, 72, 3, tasks.SINGLE_LABEL).stablehlo(8)
    assert "stablehlo.convolution" in text or "stablehlo.dot_general" in text
    assert "xbf16>" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "module", "constructor"),
    [
        ("mobilenet_v2", "mobilenet_v2", "MobileNetV2"),
        ("xception", "xception", "Xception"),
        ("efficientnet_b0", "efficientnet", "EfficientNetB0"),
    ],
)
def test_an_application_s_input_is_scaled_once_as_its_makers_do(
    name, module, constructor, tmp_path
):
    makers = getattr(keras.applications, module)
    pixels = np.random.default_rng(0).uniform(0, 255, (4, 72, 72, 3)).astype("float32")
    scaled = makers.preprocess_input(pixels.copy())
    published = getattr(makers, constructor)(
        include_top=False, weights=None, input_shape=(72, 72, 3)
    )
    for (
        layer
    ) in published.layers:  # Settled statistics keep a random network's output from vanishing.
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    published(scaled, training=True)
    published.save_weights(file := tmp_path / "published.weights.h5")

    backbone = networks.build(Model(name=name), [file], 72, 3, "float32").backbone
    expected = np.mean(published(scaled), (1, 2))
    assert expected.std(0).mean() > 0.01
    np.testing.assert_allclose(backbone(pixels), expected, atol=0.01)


@pytest.mark.slow
@pytest.mark.downloads
@pytest.mark.enable_socket
def test_resnet18_scales_as_its_preset_says_and_needs_the_hub_only_once(root, monkeypatch):
    import keras_hub

    folder = weights.fetch_without_keras(str(root), Model(name="resnet18"))
    pixels = np.random.default_rng(0).uniform(0, 255, (2, 224, 224, 3)).astype("float32")
    converted = keras_hub.layers.ImageConverter.from_preset(folder)(pixels)
    expected = np.mean(keras_hub.models.Backbone.from_preset(folder)(converted), (1, 2))
    backbone = networks.build(Model(name="resnet18"), [folder], 224, 3, "float32").backbone
    np.testing.assert_allclose(backbone(pixels), expected, atol=1e-3)

    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(root / "empty")}
    settings = {**helpers.SMALL, "model.name": "resnet18"}
    assert (
        helpers.cli_json("train", "--root", root, *helpers.flags(settings), env=offline)["embedded"]
        == 99
    )


def test_a_transformers_backbone_scales_as_its_preprocessor_says(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    assert backbones._scaling(str(tmp_path), pretrained=True) is None
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_mean": [0.5, 0.4, 0], "image_std": [0.5, 0.2, 1]}'
    )
    scale, offset = backbones._scaling(str(tmp_path), pretrained=True)
    assert np.array([0, 255, 51]) * scale + offset == pytest.approx([-1, 3, 0.2])


def test_a_frozen_backbone_stays_and_its_features_are_reused(root, tiny_weights):
    def first_kernel(result):
        return helpers.keras_model(root, result["model"]).get_layer("backbone").get_weights()[0]

    import keras_hub

    published = keras_hub.models.Backbone.from_preset(tiny_weights["model.weights"]).get_weights()[
        0
    ]
    frozen = helpers.train(root, tiny_weights)
    assert frozen["mode"] == "frozen"
    assert frozen["steps"] == 0
    np.testing.assert_array_equal(first_kernel(frozen), published)

    features = {path: path.stat().st_mtime_ns for path in root.glob("features/*/*")}
    tuned = helpers.train(root, {**tiny_weights, "train.fine_tune": True})
    assert tuned["steps"] == 40, "nothing beats 100%"
    assert tuned["fine_tuning"]["kept"] is False, "nothing beats 100%"
    np.testing.assert_array_equal(first_kernel(tuned), published)
    assert bool(features)
    assert tuned["embedded"] == 0
    assert features == {path: path.stat().st_mtime_ns for path in root.glob("features/*/*")}


@pytest.mark.slow
def test_squeezenet_learns(root):
    assert (
        helpers.train(root, {"model.name": "squeezenet", "train.epochs": 8})["validation_accuracy"]
        > 0.9
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("with_softmax", "ends in a softmax"),
        ("wrong_width", r"shape \(None, 4\)"),
        ("absent", "cannot be loaded"),
        ("WithoutConfig", r"(?s)could not be saved.*WithoutConfig.*get_config"),
        ("with_closure", r"(?s)could not be saved.*SimpleNamespace.*get_config"),
    ],
)
def test_a_user_model_that_breaks_the_contract_is_explained(function, message):
    with pytest.raises(InputError, match=message):
        networks.build(Model(name=f"user_models:{function}"), (), 16, 3, "float32")


def test_any_file_of_the_user_s_package_counts_as_model_code(tmp_path, monkeypatch):
    helpers.put(
        tmp_path / "my_nets/__init__.py", b"raise ImportError('a scan must not import this')"
    )
    helpers.put(tmp_path / "my_nets/blocks.py", b"WIDTH = 1")
    monkeypatch.syspath_prepend(tmp_path)
    before = user_code.identity("my_nets.main:build")
    helpers.put(tmp_path / "my_nets/blocks.py", b"WIDTH = 2")
    assert user_code.identity("my_nets.main:build") != before


@pytest.mark.slow
def test_training_spares_keras_the_import_of_scikit_learn_and_leaves_it_importable(source, root):
    script = f"""
import sys
from tests import helpers
helpers.shard({str(source)!r}, {str(root)!r})
helpers.train({str(root)!r}, helpers.LINEAR)
assert "keras" in sys.modules and "sklearn" not in sys.modules
import sklearn.cluster
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_at_every_image_size_dinov2_gets_whole_patches_in_whole_tiles():
    for size in range(8, 2049):
        settings = parsing.build({"model.name": "dinov2_small", "data.image_size": size})
        side = recipes.resolve(settings, Hardware(), 1000).side or size
        assert side % (14 * catalog.BUILT_IN["dinov2_small"].tiles_each_way(side)) == 0
        assert abs(side - size) <= max(14, 0.05 * size)


def test_a_transformer_without_a_class_token_sees_the_whole_image(tmp_path):
    import keras_hub

    keras_hub.models.SwinTransformerBackbone((32, 32, 3), 8, (1,), (2,), 2).save_to_preset(tmp_path)
    keras_hub.layers.ImageConverter(scale=1 / 255).save_to_preset(tmp_path)
    model = Model(name="preset:swin", weights=str(tmp_path))
    backbone = networks.build(model, [tmp_path], 32, 2, "float32").backbone
    images = np.zeros((2, 32, 32, 3), np.float32)
    images[1, 24:, 24:] = 255
    plain, with_far_corner = backbone(images).numpy()
    assert np.abs(plain - with_far_corner).max() > 0.01
