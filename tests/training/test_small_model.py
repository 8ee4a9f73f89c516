"""`model.size=small`: a student with random weights, distilled from a small model of the user's."""

import dataclasses
import json
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import shardline
from shardline.datasets import dataset as datasets
from shardline.evaluation import costs
from shardline.exports import converting, keras_model
from shardline.imaging import resizing
from shardline.inference import eight_bits, runtimes
from shardline.registry import models
from shardline.serving import loading
from shardline.settings import parsing
from shardline.steps import comparing, exporting, maintaining
from shardline.training import model_files, tensorflow_engine
from tests import helpers
from tests.erasing.test_forget import forget
from tests.erasing.traces import NAME, Traces, planted
from tests.helpers import COLOURS, put

pytestmark = pytest.mark.slow

SIZE = {"size": (48, 40)}


@dataclasses.dataclass
class FirstRun:
    source: Path
    root: Path
    settings: dict
    ended: dict


@pytest.fixture(scope="module")
def first(tmp_path_factory, small):
    """Among its unlabelled images are a bad file, labelled ones, and copies of test images."""
    folder = tmp_path_factory.mktemp("run")
    source, more = folder / "source", helpers.make_source(folder / "more", 10, **SIZE)
    helpers.make_source(source / "train", 30, **SIZE)
    helpers.make_source(source / "test", 10, **SIZE)
    put(more / "bad.jpg", b"\xff\xd8\xff no image")
    shutil.copy(source / "test/red/0.png", more / "same.png")
    Image.open(source / "test/red/2.png").save(more / "again.jpg", quality=95)
    Image.open(source / "test/blue/0.png").resize((96, 80)).save(more / "larger.png")
    settings = small | {"data.unlabelled": str(more), "data.validation": 0.2}
    return FirstRun(
        source, folder / "root", settings, helpers.run(source, folder / "root", settings)
    )


def test_the_student_is_promoted_and_both_models_are_measured(first):
    assert first.ended["status"] == "promoted"
    full, student = first.ended["evaluation"]["teacher_and_student"]
    assert (full["name"], student["name"]) == ("user_models:linear", "efficientnet_lite0")
    assert full["model"] == first.ended["training"]["lesson"]["teacher"]
    assert min(full["accuracy"], student["accuracy"]) > 0.9
    assert full["size_bytes"] < 1e6 < student["size_bytes"] < 16e6

    (why,) = shardline.Classifier.load(first.root).explain(first.source / "test/red/0.png")
    assert (why.label, why.heat.max()) == ("red", 1)
    assert models.load(str(first.root)).card.review.held_out
    assert not maintaining.verify(str(first.root)).damaged
    assert not helpers.matching(first.root, "**/views.tfrecord"), "its views are gone"


def test_an_erased_image_is_in_no_file_and_no_student_starts_from_one_that_saw_it(first, tmp_path):
    source = shutil.copytree(first.source, tmp_path / "source")
    more = shutil.copytree(first.settings["data.unlabelled"], tmp_path / "more")
    root = shutil.copytree(first.root, tmp_path / "root")
    files = [
        put(more / f"{NAME}.png", planted(0)),
        put(source / f"train/red/{NAME}.png", planted(1)),
    ]
    settings = first.settings | {"data.unlabelled": str(more)}
    assert helpers.run(source, root, settings)["training"]["parent"]
    traces = Traces(root, [file.read_bytes() for file in files])
    assert traces.areas("features") == {"features"}
    assert len(erased := forget(root, *files).models) == 2
    assert traces.find() == set()
    assert (
        helpers.run(source, root, settings | {"train.seed": 1})["training"]["parent"] not in erased
    )


def test_every_unlabelled_file_is_accounted_for_and_no_copy_of_a_test_image_is_used(first):
    counts = {"found": 34, "written": 32, "duplicate": 0, "rejected": 1, "ignored": 1}
    assert first.ended["dataset"]["unlabelled"] == counts
    assert "bad.jpg" in (first.root / first.ended["dataset"]["findings"]).read_text()
    more = datasets.read(str(first.root), datasets.load(str(first.root)).manifest.unlabelled)
    seen = set(models.load(str(first.root)).seen()["id"].to_pylist())
    unused = {image.path for image in more.images("train") if image.id not in seen}
    assert unused >= {"again.jpg", "larger.png"}
    assert len(unused) == first.ended["training"]["lesson"]["look_alikes"] < 6


def test_the_feed_yields_only_the_wanted_images_with_their_places(first):
    from shardline.training import feed

    dataset = datasets.load(str(first.root))
    wanted = list(dataset.images("train"))[::7]
    options = feed.Options(only=[image.id for image in wanted])
    ((pixels, places),) = feed.image_feed(dataset, dataset.shards("train"), options).in_order(99)
    assert sorted(places.numpy()) == list(range(len(wanted)))
    colours = [("red", "green", "blue")[n] for n in pixels.numpy().mean((1, 2)).argmax(1)]
    assert colours == [wanted[place].label for place in places.numpy()]


def test_a_later_run_starts_from_the_student_and_decodes_only_what_is_new(first, tmp_path):
    root = shutil.copytree(first.root, tmp_path / "root")
    more = shutil.copytree(first.settings["data.unlabelled"], tmp_path / "more")
    settings = first.settings | {"data.unlabelled": str(more), "retention.days": 0}
    assert helpers.run(first.source, root, settings)["status"] == "unchanged"
    helpers.make_source(more, 2, start=50, **SIZE)
    later = helpers.run(first.source, root, settings)
    assert later["dataset"]["decoded"] == 6
    before, now = first.ended["training"], later["training"]
    assert (now["parent"], now["epochs"]) == (before["model"], 1)
    assert now["lesson"]["teacher"] == before["lesson"]["teacher"]

    helpers.age(root)
    maintaining.prune(str(root), parsing.build(settings).retention, dry_run=False)
    assert helpers.train(root, settings)["reused"]
    assert maintaining.verify(str(root)).ok


def test_compare_adds_the_champion_with_its_share_to_review(first):
    teacher = first.ended["training"]["lesson"]["teacher"]
    board = comparing.rank_stored(str(first.root), [teacher])
    assert {(entry.mode, entry.champion) for entry in board.models} == {
        ("scratch", False),
        ("taught", True),
    }
    assert [entry.review_share for entry in board.models] == [1, 1]  # Too few to promise 95%.


def test_a_model_is_timed_though_its_shards_are_lost(first, tmp_path):
    root = shutil.copytree(first.root, tmp_path / "root")
    for shard in helpers.matching(root, "shards/*/train-*.tfrecord"):
        shard.unlink()
    assert costs.latency_ms(models.load(str(root))) > 0


def test_integers_answer_where_they_are_quick_but_are_not_kept_if_they_move_answers(first):
    """On flat colours they move the distance from the training images by a quarter."""
    model = models.load(str(first.root))
    assert not model.find(models.INTEGERS_FILE)
    photos = [file.read_bytes() for file in sorted(first.source.glob("test/*/*.png"))]
    pixels = [resizing.model_input(photo, model.card.resize_mode) for photo in photos]
    exact, backbone = loading.for_model(model), keras_model.network(model).backbone
    files = exact.files | {models.INTEGERS_FILE: converting.backbone_to_integers(backbone, pixels)}
    quick = runtimes.LiteModel(model.description, exact.extractor, files)
    ours, theirs = (np.log([r.answer(p).probabilities for p in photos]) for r in (quick, exact))
    assert (ours.argmax(1) == theirs.argmax(1)).all()
    assert np.any(ours != theirs) == ("LiteRT" in eight_bits.fast_runtimes())


def test_its_exports_are_small_and_one_computes_in_integers(first, tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    plain = exporting.export(str(first.root), str(tmp_path / "a.tflite"), "litert")
    assert (plain.bits, plain.agreement) == (8, 1)
    assert plain.bytes < 5e6
    command = "export", "--root", first.root, "--integer", "-o", tmp_path / "b.tflite"
    assert helpers.cli_json(*command)["is_integer"]
    interpreter = Interpreter(str(tmp_path / "b.tflite"))
    (given,), tensors = interpreter.get_input_details(), interpreter.get_tensor_details()
    assert (given["dtype"], given["quantization"]) == (np.uint8, (1, 0))
    in_float = [t for t in tensors if len(t["shape"]) == 4 and t["dtype"] == np.float32]
    assert [t["shape"][3] for t in in_float] == [1280], "only the grid that the head averages"
    photos = [first.source / f"test/{name}/0.png" for name in COLOURS]
    answers = shardline.Classifier.load(tmp_path / "b.tflite").predict(photos)
    assert [answer.label for answer in answers] == list(COLOURS)


def test_on_an_accelerator_the_teacher_sees_each_view_of_several_labels(
    first, root, tmp_path, monkeypatch
):
    class InFloat32(tensorflow_engine.StrategyDevices):
        """A CPU that is declared to be a GPU. It would take minutes in float16."""

        policy = "float32"

    as_gpu = InFloat32.of(tf.distribute.get_strategy(), "gpu")
    monkeypatch.setattr(tensorflow_engine, "connect", lambda _: as_gpu)
    siglip = Path(__file__).parents[1] / "backbones/references/siglip"
    teacher = {"model.name": "auto", "model.weights": str(siglip)}
    settings = first.settings | teacher | {"train.fine_tune": False, "data.unlabelled": ""}
    ended = helpers.run(first.source, root, settings | {"data.multi_label": True})
    card = models.load(str(root)).card
    assert (card.training.accelerator, card.task) == ("gpu", "multi_label")
    assert ended["evaluation"]["accuracy"] > 0.8


def test_unlabelled_images_within_the_source_are_refused_with_advice_that_works(source, root):
    helpers.make_source(source / "new", 4, {"": (9, 99, 99)})
    flags = helpers.flags(helpers.SMALL | {"data.unlabelled": str(source / "new")})
    refusal = helpers.cli("shard", source, "--root", root, *flags, status=2).stderr
    advised = refusal.splitlines()[-1].split()[1:]
    result = json.loads(helpers.cli(*(word.strip("'") for word in advised), "--json").stdout)
    assert (result["classes"], result["unlabelled"]["written"]) == (list(COLOURS), 4)


def _has_checkpoint(root):
    teacher = models.load(str(root)).card.key
    return any(
        teacher not in file.parts for file in helpers.matching(root, "checkpoints/*/*/*/0*.json")
    )


def test_on_two_replicas_a_stopped_distillation_is_resumed(first, tmp_path):
    root = shutil.copytree(first.root, tmp_path / "root")
    settings = helpers.SMALL | first.settings | {"train.replicas": 2, "train.epochs": 3}
    command = ["train", "--root", root, *helpers.flags(settings)]
    with subprocess.Popen(
        helpers.command_line(*command), stderr=subprocess.PIPE, text=True
    ) as process:
        # Once the new teacher is committed, any checkpoint is the student's.
        while not ((root / "log/models/00000003.json").exists() and _has_checkpoint(root)):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.terminate()
    result = helpers.cli_json(*command)
    assert (result["mode"], result["replicas"], result["reused"]) == ("taught", 2, False)
    assert 0 < result["resumed_from_step"] <= result["steps"]
    assert result["validation_accuracy"] > 0.8


def test_a_lost_teacher_means_a_new_student_whose_copy_keeps_its_integers(
    first, tmp_path, monkeypatch
):
    monkeypatch.setattr(model_files, "_MARGIN_SHARE", np.inf)  # Or flat colours get none.
    root = shutil.copytree(first.root, tmp_path / "root")
    (root / "models" / first.ended["training"]["lesson"]["teacher"] / "model.keras").unlink()
    ended = helpers.run(first.source, root, first.settings | {"gate.margin": 0.02})
    assert ended["status"] in ("promoted", "kept")
    student = models.load(str(root))
    assert student.teacher()

    helpers.train(root, first.settings | {"review.precision": 0.8})
    copy = models.load(str(root))
    assert (copy.card.key, copy.card.review.precision) == (student.card.key, 0.8)
    assert copy.card.crc32c[models.INTEGERS_FILE] == student.card.crc32c[models.INTEGERS_FILE]
