"""Class names as a model of their own, and as a prior for a head with few labels."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from shardline import Classifier, InputError, tasks
from shardline.heads import class_names, linear, names_prior
from shardline.heads.ensemble import Ensemble
from shardline.heads.loss import Loss
from shardline.records.features import FeatureLayout
from shardline.registry import models
from shardline.review.similarity import unit
from shardline.steps import exporting
from tests import helpers

SIGLIP = {"model.weights": str(Path(__file__).parent / "references/siglip"), "data.image_size": 32}
LAYOUT = FeatureLayout(shapes={"pooled": (64,), "text_aligned": (64,)})


def generated(seed, count, classes=6):
    """Noisy embeddings around each class's text embedding."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % classes
    texts = np.float32(unit(rng.normal(size=(classes, 64))))
    embeddings = np.float32(0.1 * unit(texts[labels] + rng.normal(0, 0.3, (count, 64))))
    return texts, embeddings, labels


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("do_names_fit", [True, False])
def test_with_five_labels_a_class_the_names_help_or_else_fade(seed, do_names_fit):
    texts, embeddings, labels = generated(seed, 1200)
    rows, loss = np.arange(30), Loss(tasks.SINGLE_LABEL)
    problem = linear.problem_for(embeddings, rows, labels[rows], rows // 6, 6)
    plain = linear.solve(problem, loss)
    texts = texts if do_names_fit else generated(seed + 10, 1)[0]
    mixed = names_prior.with_names(plain, problem, texts, embeddings.__getitem__, loss)
    stored = Ensemble.decode(mixed.head.encode(), LAYOUT)
    before, after = (
        np.mean(logits.argmax(1) == labels)
        for logits in (plain.head.logits(embeddings), stored.logits(np.tile(embeddings, 2)))
    )
    assert after > before + 0.05 if do_names_fit else mixed.summary.names_share == 0


@pytest.mark.parametrize("seed", range(3))
def test_a_word_that_fits_every_image_is_corrected_but_a_folder_of_one_class_is_not(seed):
    texts, embeddings, labels = generated(seed, 600)
    logits = class_names.NamesHead.from_texts(texts).logits(embeddings)

    def accuracies(logits, labels):
        both = logits, logits + class_names.offsets(logits)
        return [np.mean(one.argmax(1) == labels) for one in both]

    plain, corrected = accuracies(logits + 3 * np.eye(6)[0], labels)
    assert corrected > plain + 0.05
    plain, corrected = accuracies(logits[labels == 2], 2)
    assert corrected > plain - 0.05
    assert not class_names.offsets(logits[:1]).any()


def test_predict_needs_no_root_and_marks_every_answer_for_review(source, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    helpers.put(source / "red/broken.png", b"junk")
    command = ["predict", source / "red", "--classes", " Red , c3,=blue", *helpers.flags(SIGLIP)]
    answers = helpers.cli_json(*command, "--top-k", 3, "--csv", "../out.csv", cwd=empty)
    assert not any(empty.iterdir())
    assert ["error" in answer for answer in answers] == [False] * 40 + [True]
    assert all(answer["needs_review"] for answer in answers[:40])
    assert {guess["label"] for guess in answers[0]["top"]} == {"Red", "c3", "=blue"}
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["label"].lstrip("'") for row in rows[:40]] == [a["label"] for a in answers[:40]]

    renamed = ["predict", source / "red", "--classes", "1,2,3", *helpers.flags(SIGLIP)]
    assert "say nothing" in helpers.cli(*renamed, status=2).stderr
    described = helpers.cli_json(*renamed, "--set=data.descriptions={1: red, 2: c3, 3: =blue}")
    assert [a.get("probability") for a in described] == [a.get("probability") for a in answers]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--classes", "cat"], "two or more"),
        (["--classes", "cat,Cat,dog"], "'Cat' twice"),
        (["--classes", "cat,dog", "--set=data.descriptions={cats: x}"], "Did you mean 'cat'"),
        (["--classes", "cat,dog", "--pick", 3], "shardline review PATH --classes"),
        ([], "--classes A,B` needs no model"),
    ],
)
def test_predict_names_what_is_wrong(source, arguments, message):
    assert message in helpers.cli("predict", source, *arguments, status=2, cwd=source).stderr


def test_a_trained_model_keeps_the_names_and_serves_without_the_text_tower(tmp_path, root):
    """The names are the nonsense of a random model, so here its own answers make the labels."""
    names = ["red bolt", "green", "blue image"]
    rng, pool = np.random.default_rng(0), tmp_path / "pool"
    for number in range(150):
        helpers.put(
            pool / f"{number}.png", helpers.picture(number, rng.integers(0, 256, 3), (32, 32))
        )
    answers = helpers.cli_json(
        "predict", pool, "--classes", ",".join(names), *helpers.flags(SIGLIP)
    )
    for number, name in enumerate(names):
        for answer in [answer for answer in answers if answer["label"] == name][:8]:
            file = Path(answer["source"])
            helpers.put(tmp_path / f"own/c{number}" / file.name, file.read_bytes())
    settings = SIGLIP | {"model.name": "auto", "data.test": 0.1, "gate.min_images": 1}
    assert (
        "names_share"
        not in helpers.run(tmp_path / "own", root, settings)["training"]["solved_head"]
    )
    with pytest.raises(InputError, match="'c9', which is no class"):
        helpers.run(tmp_path / "own", root, settings | {"data.descriptions": {"c9": "a"}})

    described = {f"c{number}": name for number, name in enumerate(names)}
    ended = helpers.run(tmp_path / "own", root, settings | {"data.descriptions": described})
    assert ended["training"]["solved_head"]["names_share"] > 0
    model = models.load(str(root))
    path = str(tmp_path / "model.tflite")
    exporting.export(str(root), path, "litert", model.id, bits=32)
    ours, exported = (
        c.predict(pool) for c in (Classifier.from_model(model), Classifier.load(path))
    )
    assert [a.probability for a in exported] == pytest.approx(
        [a.probability for a in ours], abs=0.02
    )


def test_similar_finds_images_by_words_or_examples_with_no_model(source, root, tmp_path):
    flags = ["--in", source, "--root", root, *helpers.flags(SIGLIP)]
    found = helpers.cli_json("similar", "--text", "a red bolt", "--top-k", 200, *flags)
    assert len(found) == 120
    assert [one["score"] for one in found] == sorted((one["score"] for one in found), reverse=True)
    assert len({Path(one["source"]).parent.name for one in found[:10]}) == 1
    alike = helpers.cli_json("similar", source / "green/0.png", "--top-k", 5, *flags)
    assert {Path(one["source"]).parent.name for one in alike} == {"green"}
    refusal = helpers.cli("similar", "--in", source, "--json", status=2).stdout
    assert "either example images, or --text" in json.loads(refusal)["error"]["message"]
