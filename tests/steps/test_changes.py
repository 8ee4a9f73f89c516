"""What counts as a change, and what each change costs."""

import csv
import json
import re
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from shardline import InputError
from shardline.recipes import hardware
from shardline.recipes import recipe as recipes
from shardline.records import keys
from shardline.records.datasets import Preprocessing
from shardline.records.logs import Basis
from shardline.records.models import Hardware
from shardline.settings import Affects, Settings, parsing, schema
from shardline.steps import predicting, scanning
from tests import forked, helpers
from tests.helpers import QUICK, TRAINED, put

BASE = {"model.name": "resnet18", "train.fine_tune": True}
OTHER_VALUES = {
    "data.image_size": 160,
    "data.bit_depth": 12,
    "data.slices": ["camera"],
    "data.descriptions": {"a": "a rusty bolt"},
    "gate.slices": True,
    "kubeflow.volume": "claim:/mnt",
    **{f"kubeflow.{name}node_selector": {"a": "b"} for name in ("", "train_")},
    **{key: {"cpu": 3} for key in parsing.KEYS if key.startswith("resources.")},
    "data.background": "black",
    "model.name": "xception",
    "model.weights": "none",
    "model.size": "small",
    "train.engine": "jax",
    "review.recall": {"a": 0.9},
    "review.false_rejects": 0.1,
    "tracking.mlflow": "http://localhost:5000",
    "model.view": "centre",
    "train.augment": "crop",
    "train.cache": "none",
    "train.accelerator": "gpu",
    "train.class_weights": "balanced",
    "vertex.labels": {"a": "b"},
    "vertex.emails": ["a@b.example"],
    "beam.options": ["--a"],
}
THROUGH_THE_IMAGES = re.compile(
    r"data\.(validation|test|image_folder|encoding|pattern|exclude|multi_label|ignore_splits"
    r"|unlabelled"
    r"|\w+_(column|labels))"
)
"""They change an image's split or label, or which images there are; other tests show that."""


def test_every_setting_declares_what_it_affects_and_the_manual_says_the_same():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    marked = {
        key: cells[2].strip()
        for cells in (line.split("|") for line in page.splitlines() if line.startswith("| `"))
        for key in re.findall(r"`(\w+\.\w+)`", cells[1])
    }
    declared = {key: schema.affects(key) for key in parsing.KEYS}
    assert [key for key, affects in declared.items() if affects is None] == []
    assert marked == declared


def decided_by(settings):
    planned = recipes.resolve(settings, hardware.expected(settings.train, "/nowhere"), 10_000)
    preprocessing = Preprocessing.from_settings(settings.data)
    student = settings.model.size, settings.model.small_weights
    return planned, {
        Affects.SHARDS: (keys.of_pixels(preprocessing), settings.data.decode_memory_mb),
        Affects.FEATURES: keys.of_features(planned, "", preprocessing, "float32"),
        Affects.MODEL: (
            keys.of_training("", preprocessing, planned, None, ""),
            student,
            settings.review,
        ),
        Affects.VERDICT: (settings.gate, settings.data.slices),
        Affects.DEPLOYMENT: keys.of_deployment(settings, "champion"),
    }


@pytest.mark.parametrize("key", [k for k in parsing.KEYS if not THROUGH_THE_IMAGES.fullmatch(k)])
def test_a_setting_changes_first_what_it_declares_and_a_run_then_names_it(key):
    base = BASE | ({"model.name": "siglip2_base"} if key == "data.descriptions" else {})
    before = parsing.build(base)
    old = before.by_key()[key]
    by_type = {bool: not old, int: 17, float: 0.37, str: 2 if old == "auto" else "other"}
    after = parsing.build(base, {key: OTHER_VALUES.get(key) or by_type[type(old)]})
    (old_recipe, old_keys), (new_recipe, new_keys) = decided_by(before), decided_by(after)
    differing = [affects for affects in old_keys if old_keys[affects] != new_keys[affects]]
    assert [*differing, Affects.NOTHING][0] == schema.affects(key)

    basis = Basis(
        settings=before.by_key(),
        preprocessing=Preprocessing.from_settings(before.data),
        recipe=old_recipe,
        train_images=10_000,
        trained_on=Hardware(),
        expected_hardware=Hardware(),
    )
    named = [
        text.split()[0]
        for text in keys.changes(basis, after, new_recipe, Preprocessing.from_settings(after.data))
    ]
    assert named == ([] if schema.affects(key) in ("deployment", "nothing") else [key])


def scan(source, root, settings):
    return scanning.scan(helpers.start(root, "run", source, settings))


def test_the_reason_names_the_settings_old_and_new_and_a_spelt_out_default_is_no_change(
    source, root
):
    helpers.run(source, root, TRAINED)
    reason = scan(source, root, TRAINED | {"train.epochs": 9, "gate.margin": 0.2}).reason
    assert reason.endswith(": train.epochs from 8 to 9; gate.margin from 0.01 to 0.2.")
    assert not scan(source, root, TRAINED | {"train.learning_rate": 1e-3}).changed


@pytest.mark.slow
def test_defaults_are_resolved_for_the_hardware_that_trained_and_not_for_the_scan_s(
    tmp_path, root, tiny_weights
):
    source = helpers.make_source(tmp_path / "source", each=60)
    automatic = tiny_weights | {"train.epochs": "auto", "train.batch_size": "auto"}
    script = "import sys, json; from tests.training import probe; probe.run_as_gpus(*sys.argv[1:])"
    command = [forked.python(), "-c", script, source, root, json.dumps(automatic)]
    subprocess.run(command, check=True, capture_output=True)
    assert not scan(source, root, automatic).changed
    for key, value in {
        "train.fine_tune": False,
        "train.epochs": 30,
    }.items():
        result = scan(source, root, automatic | {key: value})
        assert result.changed
        assert f"{key} from" in result.reason
    assert not scan(source, root, automatic | {"train.epochs": 8}).changed, "a GPU's default"


def test_a_gpu_that_the_machine_has_is_expected_to_train(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for slot in "ab":
        put(tmp_path / f"proc/driver/nvidia/gpus/{slot}/information", b"")
    put(tmp_path / "nvidia_cudnn_cu12-9.dist-info/METADATA", b"Name: nvidia-cudnn-cu12")
    monkeypatch.syspath_prepend(tmp_path)
    assert hardware.expected(Settings().train, str(tmp_path)) == Hardware(kind="gpu", replicas=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert hardware.expected(Settings().train, str(tmp_path)) == Hardware()


def test_files_that_cannot_be_used_fail_a_run_that_has_nothing_else_new(source, root):
    rows = ["path,label", *(f"{f.relative_to(source)},{f.parent.name}" for f in source.glob("*/*"))]
    put(source / "bad.jpg", b"junk")
    table = put(source / "labels.csv", "\n".join([*rows, "bad.jpg,red"]).encode())
    helpers.run(table, root, QUICK)
    for added in ([f"gone{n}.jpg,red" for n in range(400)], ["bad.jpg,red"] * 400):
        table.write_text("\n".join([*rows, "bad.jpg,red", *added]))
        with pytest.raises(InputError, match=r"40[01] of 521 images .* data\.max_rejected"):
            helpers.run(table, root, QUICK)


def test_an_edit_to_a_module_that_the_user_s_model_imports_is_a_change(
    source, root, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    put(tmp_path / "net_widths.py", b"HIDDEN = 4")
    put(tmp_path / "net_blocks.py", b"from net_widths import HIDDEN")
    put(tmp_path / "net_notes.py", b"")
    code = """
import keras, net_blocks
def build(classes, size):
    hidden = keras.layers.Dense(net_blocks.HIDDEN)
    return keras.Sequential([keras.layers.Flatten(), hidden, keras.layers.Dense(classes)])
"""
    put(tmp_path / "net_main.py", code.encode())
    settings = {"model.name": "net_main:build"}
    helpers.run(source, root, settings)
    put(tmp_path / "net_notes.py", b"# Nothing imports this.")
    assert helpers.run(source, root, settings)["status"] == "unchanged"
    put(tmp_path / "net_widths.py", b"HIDDEN = 5")
    assert scan(source, root, settings).reason.endswith(": the code of net_main:build.")
    assert not helpers.run(source, root, settings)["training"]["reused"]


def test_after_relabelling_or_adding_a_class_no_old_image_is_decoded_or_embedded(
    source, root, tiny_weights
):
    def stored_features():
        return sum(len(pq.read_table(file)) for file in root.glob("features/*/*"))

    first = helpers.run(source, root, tiny_weights)
    assert first["training"]["embedded"] == 120 - first["evaluation"]["count"]
    assert stored_features() == 120
    for file in sorted(source.glob("red/*"))[:2]:
        file.rename(source / "blue" / f"was red {file.name}")
    second = helpers.run(source, root, tiny_weights)
    assert second["dataset"]["decoded"] == 0
    assert second["training"]["embedded"] == 0
    assert second["training"]["reused"] is False
    assert stored_features() == 120

    helpers.make_source(source, 20, {"amber": (220, 160, 20)})
    third = helpers.run(source, root, tiny_weights | {"data.test": 0.2})
    new = [record for record in helpers.records(root) if record.texts[0] == "amber"]
    tested = sum(record.texts[0] == "amber" for record in helpers.records(root, "test"))
    assert third["dataset"]["decoded"] == 20
    assert third["training"]["embedded"] == len(new) - tested
    assert stored_features() == 140

    rows = csv.DictReader(Path(third["evaluation"]["predictions"]).read_text().splitlines())
    scored = {source / row["path"]: float(row["probability"]) for row in rows}
    served = predicting.predict(str(root), list(map(str, scored)), third["training"]["model"])
    assert [answer.probability for answer in served] == pytest.approx([*scored.values()], abs=1e-4)
