"""A backbone and a head that only this file knows train, evaluate, serve, explain and export.

It is also the example to copy for a backbone or a head of your own.
"""

from dataclasses import dataclass

import numpy as np
import pytest

from shardline import Classifier
from shardline.heads.head import Head
from shardline.registry import models
from shardline.settings.catalog import INCLUDED, Backbone
from shardline.steps import exporting
from tests import helpers
from tests.serving.server import serving

CELLS, CELL = 4, 8

TOY = Backbone(
    name="toy",
    builder=f"{__name__}:build_toy",
    weights=INCLUDED,
    outputs=("pooled", "vivid"),
    heads=(f"{__name__}:NearestMean",),
)


def build_toy(_description, _weights, images):
    """Gives the mean colour as `pooled`, and the colour of the most saturated cell as `vivid`."""
    from keras import layers, ops

    from shardline.nn.pooling import Outputs, expose

    grid = expose(layers.AveragePooling2D(images.shape[1] // CELLS)(images / 255))
    cells = ops.reshape(grid, (-1, CELLS**2, 3))
    places = expose(ops.top_k(ops.max(cells, 2) - ops.min(cells, 2), 1)[1])
    vivid = ops.matmul(ops.one_hot(places, CELLS**2), cells)
    features = {"pooled": ops.mean(cells, 1), "vivid": vivid}
    return Outputs(features, grid, [("pooled", 0, 3)], places)


@dataclass(frozen=True)
class NearestMean(Head):
    """Answers the class whose mean `vivid` colour is nearest."""

    name = "nearest_mean"
    needs = ("vivid",)

    def forward(self, features, dense, ops):
        return ops.sum(dense("means", features["vivid"]), 1)

    @classmethod
    def fit(cls, data, weights, seed):
        colours = data.features["vivid"][data.rows, 0]
        means = np.float32(
            [np.average(colours, 0, weights * (data.labels == n)) for n in range(data.classes)]
        )
        return cls({"means": (20 * means.T,)}), -10 * np.square(means).sum(1)

    def patch_contributions(self, features):
        return self.dense("means", features["vivid"] - 0.5)[0]


def spotted(seed, label):
    """A picture of any pale tint with one vivid cell, and the middle of that cell."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(100, 150, 3) + rng.integers(-20, 20, (CELLS * CELL, CELLS * CELL, 3))
    x, y = rng.integers(CELLS, size=2) * CELL
    pixels[y : y + CELL, x : x + CELL] = helpers.COLOURS[label]
    return helpers.encode(np.uint8(pixels)), (x + CELL / 2, y + CELL / 2)


SETTINGS = {"model.name": f"backbone:{__name__}:TOY", "data.image_size": CELLS * CELL}
LABELS = [*helpers.COLOURS] * 4
FRESH, PLACES = zip(*(spotted(1000 + n, label) for n, label in enumerate(LABELS)), strict=True)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    for number, label in enumerate([*helpers.COLOURS] * 40):
        helpers.put(folder / f"source/{label}/{number}.png", spotted(number, label)[0])
    return folder, helpers.run(folder / "source", folder / "root", SETTINGS)


@pytest.fixture
def root(trained):
    return trained[0] / "root"


def test_the_toy_head_is_chosen_and_the_model_is_promoted(trained, root):
    _, ended = trained
    assert (ended["status"], ended["evaluation"]["accuracy"]) == ("promoted", 1)
    tried = {head["name"]: head for head in ended["training"]["solved_head"]["tried"]}
    assert tried["nearest_mean"]["is_used"]
    assert tried["linear"]["accuracy"] < 0.8
    assert models.load(str(root)).card.backbones == [TOY]


def test_it_is_served(root):
    with serving("--root", root) as client:
        answers = [client.post("/predict", files={"file": image}).json() for image in FRESH]
    assert [answer["predictions"][0]["label"] for answer in answers] == LABELS


def test_its_heat_maps_show_the_cell(root):
    peaks = [explained.peak for explained in Classifier.load(root).explain(list(FRESH))]
    np.testing.assert_allclose(peaks, PLACES, atol=CELL / 2)


@pytest.mark.parametrize("format", ["litert", "onnx", "saved_model"])
def test_each_export_gives_the_same_labels(root, tmp_path, format):
    path = str(tmp_path / f"toy.{format}")
    assert exporting.export(str(root), path, format).agreement == 1
    assert [answer.label for answer in Classifier.load(path).predict(list(FRESH))] == LABELS


def test_in_a_list_its_features_are_joined_to_another_backbone_s(trained, tmp_path):
    other = f"backbone:{__name__}:PLAIN"
    settings = SETTINGS | {"model.name": [other, SETTINGS["model.name"]]}
    ended = helpers.run(trained[0] / "source", root := tmp_path / "root", settings)
    card = models.load(str(root)).card
    assert [backbone.name for backbone in card.backbones] == ["plain", "toy"]
    assert card.layout.shapes == {"pooled": (2 + 3,), "vivid": (1, 3)}
    assert ended["evaluation"]["accuracy"] == 1
    assert Classifier.load(root).embed(FRESH[0]).shape == (1, 5)


PLAIN = Backbone(name="plain", builder=f"{__name__}:build_plain", weights=INCLUDED)


def build_plain(_description, _weights, images):
    from keras import ops

    from shardline.nn.pooling import Outputs

    return Outputs({"pooled": ops.mean(images[..., :2] / 255, (1, 2))})
