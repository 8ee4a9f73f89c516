"""`model.name=auto` tries two backbones and both, downloads little, and stores two forms."""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load, load_file, save

from shardline import Classifier
from shardline.recipes import hub as hub_files
from shardline.registry import models
from shardline.steps import exporting
from tests import helpers

AUTO = {"model.name": "auto", "data.image_size": 32, "data.test": 0.2, "gate.min_images": 5}
RED, BLUE = 0, 2
"""The class names are digits, which mean nothing to a text tower."""


def make_source(folder, channels, each=30, start=0):
    """A class for each combination of dark and bright in these channels."""
    rng = np.random.default_rng(start)
    for label in range(2 ** len(channels)):
        for number in range(start, start + each):
            pixels = rng.integers(100, 140, (4, 4, 3))
            for bit, channel in enumerate(channels):
                pixels[..., channel] += 90 if label >> bit & 1 else -90
            enlarged = np.uint8(pixels.repeat(8, 0).repeat(8, 1))
            helpers.put(folder / f"{label}/{number}.png", helpers.encode(enlarged))
    return folder


@pytest.fixture
def blinded(hub, monkeypatch):
    """DINOv2 sees only the red channel, and SigLIP 2 only the blue one."""
    from shardline.heads import patches

    monkeypatch.setattr(patches, "_MOST_EPOCHS", 1)  # The patch heads do not matter here.
    for files, channel in ((hub.files, RED), (hub.by_owner["google"], BLUE)):
        tensors = load(files["model.safetensors"])
        (name,) = (name for name, array in tensors.items() if array.ndim == 4)
        tensors[name] = tensors[name] * (np.arange(3) == channel)[:, None, None]
        files["model.safetensors"] = save(tensors)
    return hub


@pytest.mark.parametrize(
    ("channels", "best"),
    [
        ([RED], "dinov2_small"),
        ([BLUE], "siglip2_base"),
        ([RED, BLUE], "dinov2_small + siglip2_base"),
    ],
)
def test_the_better_one_is_taken_or_both_and_a_later_run_keeps_it_without_the_hub(
    blinded, tmp_path, root, capsys, channels, best
):
    ended = helpers.run(source := make_source(tmp_path / "source", channels), root, AUTO)
    assert (ended["training"]["name"], ended["evaluation"]["accuracy"]) == (best, 1)
    assert ended["training"]["embedded"] == 0, "the trial's features serve"
    said = capsys.readouterr().err
    assert said.count("Trying dinov2_small and siglip2_base") == 1
    assert re.search(f"Model: {re.escape(best)}, because .*on \\d+ held-out images it got", said)

    shutil.rmtree(tmp_path / "cache")
    blinded.requests.clear()
    assert helpers.run(source, root, AUTO)["status"] == "unchanged"
    later = helpers.run(make_source(source, channels, 2, start=100), root, AUTO)
    assert (later["training"]["name"], later["evaluation"]["accuracy"]) == (best, 1)
    assert [file.name for file in root.glob("backbones/*/*")] == ["backbone.tflite"]
    assert exporting.export(str(root), str(tmp_path / "m.tflite"), "litert", bits=32).agreement == 1
    assert blinded.requests == []


def test_a_failed_download_is_said_and_forcing_tries_again(blinded, tmp_path, root, capsys):
    siglip, blinded.by_owner["google"] = blinded.by_owner["google"], None
    first = helpers.run(source := make_source(tmp_path / "source", [BLUE]), root, AUTO)
    assert first["training"]["name"] == "dinov2_small"
    assert "because siglip2_base could not be downloaded (404" in capsys.readouterr().err
    blinded.by_owner["google"] = siglip
    later = helpers.run(make_source(source, [BLUE], 1, start=100), root, AUTO)
    assert later["training"]["name"] == "dinov2_small"
    assert helpers.run(source, root, AUTO, force=True)["training"]["name"] == "siglip2_base"


def test_an_existing_root_keeps_its_backbone_and_is_told_once(blinded, tmp_path, root, capsys):
    source = make_source(tmp_path / "source", [BLUE])
    helpers.run(source, root, AUTO | {"model.name": "dinov2_small"})
    assert not any("google" in str(request) for request in blinded.requests)
    for start in (100, 200):
        ended = helpers.run(make_source(source, [BLUE], 1, start), root, AUTO)
        assert ended["training"]["name"] == "dinov2_small"
    said = capsys.readouterr().err
    assert said.count("This root keeps dinov2_small, but siglip2_base would be clearly better") == 1
    assert "add --set model.name=siglip2_base" in said
    followed = helpers.run(source, root, AUTO | {"model.name": "siglip2_base"})
    assert (followed["status"], followed["evaluation"]["accuracy"]) == ("promoted", 1)


def test_roots_share_a_published_backbone_and_each_stands_alone(hub, tmp_path):
    source, settings = (
        make_source(tmp_path / "source", [RED]),
        AUTO | {"model.name": "dinov2_small"},
    )
    first, second, third = (tmp_path / name for name in ("first", "second", "third"))

    def large_files(root):
        helpers.run(source, root, settings)
        return [*root.glob("backbones/*/*"), *root.glob("weights/*/model.safetensors")]

    ours = large_files(first)
    source.chmod(0o700)
    assert [a.samefile(b) for a, b in zip(ours, large_files(second), strict=True)] == [True, True]
    assert all(file.stat().st_mode & 0o004 for file in ours), "a private root closes only its own"
    copy = shutil.copytree(second, tmp_path / "copy")
    ours[0].write_bytes(b"damaged in place")
    assert not large_files(third)[0].samefile(ours[0])
    for folder in (first, second, tmp_path / "cache"):
        shutil.rmtree(folder)
    for root in (copy, third):
        assert Classifier.load(root).predict(source / "1/0.png")[0].label == "1"


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_each_tower_is_downloaded_alone(hub, takes_ranges):
    hub.takes_ranges, whole = takes_ranges, load(hub.by_owner["google"]["model.safetensors"])
    for tower in ("vision", "text"):
        _, (file, *_) = hub_files.download("google/siglip2-base-patch16-224", tower)
        tensors = load_file(file)
        assert tensors.keys() == {name for name in whole if name.startswith(f"{tower}_model")}
        assert all(np.array_equal(array, whole[name]) for name, array in tensors.items())
    assert ("model.safetensors" in hub.sent_whole) != takes_ranges


def test_any_transformer_on_the_hub_gets_patch_heads_and_is_built_again_from_its_commit(
    hub, tmp_path, root
):
    source, settings = (
        make_source(tmp_path / "source", [RED], 12),
        AUTO | {"model.name": "hf://a/b"},
    )
    helpers.shard(source, root, settings)
    model = models.load(str(root), helpers.train(root, settings)["model"])
    assert model.card.layout.names == ("pooled", "earlier_blocks", "patches")
    (why,) = Classifier.from_model(model).explain(source / "1/0.png")
    assert (why.label, why.heat.max()) == ("1", 1)

    shutil.rmtree(root / "weights")
    shutil.rmtree(tmp_path / "cache")
    hub.requests.clear()
    assert helpers.keras_model(root).output_shape == (None, 2)
    assert set(re.findall(r"/resolve/(\w+)/", str(hub.requests))) == {
        model.card.backbones[0].revision
    }
