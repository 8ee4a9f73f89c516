"""What `model.name=auto` chooses."""

import numpy as np
import pytest

from shardline.datasets import dataset as datasets
from shardline.recipes import recipe as recipes
from shardline.records.models import Hardware
from shardline.settings import parsing
from tests import helpers

CPU, TPU = Hardware(), Hardware(kind="tpu", replicas=4)
GREYS = {"dark": (60, 60, 60), "light": (190, 190, 190)}


def sharded(tmp_path, image_size=224, colours=helpers.COLOURS, side=300):
    source = helpers.make_source(tmp_path / "source", 8, colours, size=(side, side))
    helpers.shard(source, tmp_path / "new", {"data.image_size": image_size})
    return datasets.load(str(tmp_path / "new"))


@pytest.mark.parametrize(
    ("options", "model", "side"),
    [
        ({}, "dinov2_small", 224),
        ({"colours": GREYS}, "dinov2_small", 224),
        ({"image_size": 160}, "dinov2_small", 154),
        ({"image_size": 48}, "dinov2_small", 112),
        ({"side": 32}, "dinov2_small", 112),
        ({"image_size": 16}, "convnet", 16),
        ({"colours": GREYS, "side": 28}, "convnet", 28),
        ({"colours": GREYS, "side": 48}, "convnet", 48),
    ],
)
def test_the_model_and_its_input_suit_the_images(tmp_path, options, model, side):
    dataset, settings = sharded(tmp_path, **options), parsing.build({"train.batch_size": 4})
    planned = recipes.for_dataset(
        dataset, settings, CPU, recipes.choose_model(dataset, settings, CPU, False)
    )
    assert planned.model == model
    assert planned.resize_mode(dataset.preprocessing).side == side
    expected = ("none", "trained") if model == "convnet" else ("crop_flip", "chosen")
    assert (planned.view, planned.augment, planned.head) == ("whole", *expected)


def test_very_many_photos_get_a_faster_backbone_on_a_cpu_only(tmp_path):
    dataset = sharded(tmp_path)
    counts = dataset.manifest.counts.replace(written=10**8)
    huge = datasets.Dataset(dataset.root, dataset.manifest.replace(counts=counts))
    distributed = recipes.choose_model(
        huge, parsing.build({"beam.runner": "DaskRunner"}), CPU, False
    )
    assert distributed.model == "dinov2_small"
    on_cpu, on_tpu = (recipes.choose_model(huge, parsing.build(), on, False) for on in (CPU, TPU))
    assert on_cpu.model == "resnet18"
    assert on_tpu.model == "dinov2_small"
    assert "hours for 100,000,000 images" in on_cpu.reason


@pytest.mark.slow
def test_the_choice_is_said_and_kept_from_run_to_run(tmp_path, capsys):
    source, root = (
        helpers.make_source(tmp_path / "source", 30, GREYS, size=(20, 20)),
        tmp_path / "new",
    )
    settings = {"model.name": "auto", "data.image_size": 40}
    first = helpers.run(source, root, settings)["training"]
    assert "convnet, because grey images of 20 px are too small" in capsys.readouterr().err
    assert helpers.run(source, root, settings)["status"] == "unchanged"
    helpers.make_source(source, 40, size=(60, 60))
    assert helpers.run(source, root, settings)["training"]["choice"] == first["choice"]
    assert helpers.run(source, root, settings)["status"] == "unchanged"
    afresh = recipes.choose_model(datasets.load(str(root)), parsing.build(), CPU, afresh=True)
    assert afresh.model == "dinov2_small"


@pytest.mark.parametrize("options", [{}, {"side": 32}, {"colours": GREYS, "side": 28}])
def test_naming_the_model_that_would_be_chosen_changes_nothing(tmp_path, options):
    dataset = sharded(tmp_path, **options)

    def planned(name):
        settings = parsing.build({"train.batch_size": 4, "model.name": name})
        choice = recipes.choose_model(dataset, settings, CPU, False)
        return recipes.for_dataset(dataset, settings, CPU, choice)

    assert planned(planned("auto").model) == planned("auto")


@pytest.mark.parametrize("name", ["resnet18", "xception", "hf://facebook/dinov2-small"])
def test_every_backbone_sees_the_whole_picture_and_gets_a_head(name):
    planned = recipes.resolve(parsing.build({"model.name": name}), TPU, 10_000)
    assert planned.view == "whole"
    assert planned.head == ("chosen" if "dinov2" in name else "solved")


def test_weights_without_a_name_are_named_for_what_they_are(tiny_dinov2, tiny_weights, tmp_path):
    helpers.put(tmp_path / "timm/config.json", b'{"architecture": "resnet18"}')
    helpers.put(tmp_path / "vit/config.json", b'{"model_type": "vit"}')
    expected = {
        tiny_dinov2["model.weights"]: "dinov2_small",
        "hf://facebook/dinov2-base": "dinov2_base",
        "hf://timm/resnet18.a1_in1k": "resnet18",
        "hf://timm/resnet50.a1_in1k": "hf://timm/resnet50.a1_in1k",
        tiny_weights["model.weights"]: "preset:ResNetBackbone",
        str(tmp_path / "timm"): "resnet18",
        str(tmp_path / "vit"): "preset:vit",
        "none": "resnet18",
    }
    names = {w: recipes.named_model(parsing.build({"model.weights": w}).model) for w in expected}
    assert names == expected


@pytest.mark.slow
def test_a_mark_at_the_edge_is_seen_in_the_whole_view_and_not_in_the_centre(tmp_path):
    for number in range(120):
        pixels = np.uint8(helpers.decode(helpers.picture(number, size=(96, 32))))
        pixels[:, :10] = 255 if number % 2 else pixels[:, :10]
        helpers.put(tmp_path / f"source/{number % 2}/{number}.png", helpers.encode(pixels))
    settings = {"model.name": "auto", "train.epochs": 12}  # Enough for batch norm to settle.
    whole, centre = (
        helpers.run(tmp_path / "source", tmp_path / view, settings | {"model.view": view})
        for view in ("auto", "centre")
    )
    assert whole["evaluation"]["accuracy"] > 0.9
    assert centre["evaluation"]["accuracy"] < 0.75
    files = sorted(tmp_path.glob("source/*/1?.png"))
    served = helpers.serve(tmp_path / "auto", files)["label"]
    assert (
        np.mean([label == file.parent.name for label, file in zip(served, files, strict=True)])
        > 0.8
    )
