"""A root that a release made opens whole, and its commands' JSON keeps its keys."""

import json

import pytest

import shardline
from shardline.datasets import dataset as datasets
from shardline.registry import models
from shardline.steps import drifting, exporting
from tests.erasing.test_forget import forget
from tests.erasing.traces import Traces
from tests.helpers import cli_json, contents, flags, picture, put, start
from tests.serving.server import PREDICT, serving

ROOT = ("--root", "root")
RENAMED = {"challenger_accuracy": "accuracy", "challenger_recall": "recall"}


def as_the_changelog_says(values):
    """Of one object of a release's JSON."""
    values.pop("head_steps", None)
    values.pop("shortfalls", None)
    for challengers, champions in RENAMED.items():
        if challengers in values:
            values |= {"score": values.pop(champions), "challenger_score": values.pop(challengers)}
    return values


@pytest.fixture
def printed(release):
    return json.loads(json.dumps(release["printed"]), object_hook=as_the_changelog_says)


def lost(before, now, compare=False, path=""):
    """Where `now` lacks a key of `before`; with `compare`, also where a value differs."""
    if isinstance(before, dict) and isinstance(now, dict):
        missing = [f"{path}/{key}" for key in before if key not in now]
        shared = (key for key in before if key in now)
        return missing + [
            p for k in shared for p in lost(before[k], now[k], compare, f"{path}/{k}")
        ]
    if isinstance(before, list) and isinstance(now, list):
        pairs = zip(before, now, strict=compare)
        return [p for n, pair in enumerate(pairs) for p in lost(*pair, compare, f"{path}/{n}")]
    if isinstance(before, dict | list):
        return [path]
    return [path] if compare and before != now else []


def moved_to(folder, printed):
    return json.loads(json.dumps(printed).replace('"/fixture/root', f'"{folder}/root'))


def run(release, settings=None):
    return cli_json("run", "photos", *ROOT, *flags(release["run_settings"] | (settings or {})))


def test_status_verify_and_load_say_what_they_said(release, printed, folder):
    printed = moved_to(folder, printed)
    status = cli_json("status", *ROOT, "--max-age", "9999d", status=1)  # Its last run failed.
    assert lost(printed["status"], status, compare=True) == []
    assert lost(printed["verify"], cli_json("verify", *ROOT), compare=True) == []
    assert lost(moved_to(folder, release["info"]), shardline.info("root"), compare=True) == []
    _, labels = next(iter(shardline.load("root", "test", 1000)))
    assert labels.numpy().tolist() == release["test_labels"]


def test_predict_gives_the_same_labels(release, folder):
    before, now = release["printed"]["predict"], cli_json("predict", "photos", *ROOT, "--top-k", 2)
    assert lost(before, now) == []
    for key in ("source", "label", "probability"):
        assert [a[key] for a in now] == pytest.approx([a[key] for a in before], abs=1e-5)


def test_rollback_promote_and_prune(release, printed, folder):
    first, second, third = (entry["model"] for entry in printed["status"]["champions"][:3])
    rolled_back = cli_json("rollback", *ROOT)
    assert rolled_back["champion"] == first
    assert rolled_back["previous"] == second
    assert lost(printed["rollback"], rolled_back) == []
    assert lost(printed["promote"], cli_json("promote", second, *ROOT)) == []

    pruned = cli_json("prune", *ROOT, *flags({"retention.days": 0, "retention.predecessors": 0}))
    assert lost(printed["prune"], pruned) == []
    assert set(pruned["removed"]["models"]) == {first, third}
    assert not list(folder.glob(f"root/models/{first}"))
    assert cli_json("verify", *ROOT)["ok"]
    assert run(release, {"train.learning_rate": 1e-9})["status"] == "unchanged"


@pytest.mark.slow
def test_an_unchanged_run_a_resumed_one_and_a_new_one(release, printed, folder):
    assert run(release, {"train.learning_rate": 1e-9})["status"] == "unchanged"

    resumed = run(release, {"train.seed": 2})
    assert resumed["training"]["resumed_from_step"] == 15
    assert resumed["dataset"]["decoded"] == 0
    card = json.loads(
        (folder / "root/models" / resumed["training"]["model"] / "model.json").read_text()
    )
    losses = [epoch["loss"] for epoch in card["history"]["model"]]
    assert losses == pytest.approx(release["unbroken_losses"], rel=1e-3, abs=1e-6)

    put(folder / "photos/red/new.png", picture("new", (200, 40, 40)))
    new = run(release)
    assert new["status"] == "promoted"
    assert new["dataset"]["decoded"] == 1
    assert lost(printed["run"], new) == []
    assert cli_json("verify", *ROOT)["ok"]


@pytest.mark.slow
def test_single_steps_reuse_its_work_and_keep_their_keys(release, printed, folder):
    settings = flags(release["run_settings"])
    now = {
        "shard": cli_json("shard", "photos", *ROOT, *settings),
        "train": cli_json("train", *ROOT, *settings, "--set", "train.seed=1"),
        "evaluate": cli_json("evaluate", *ROOT),
        "profile": cli_json("profile", *ROOT, "--seconds", 0.01, *settings),
        "failure": cli_json("run", "missing", *ROOT, status=2),
        "compile": cli_json("compile", "-o", "new.yaml", "--components", "new"),
    }
    assert now["shard"]["decoded"] == 0
    assert now["train"]["reused"]
    was_rolled_back = now["train"]["model"] == printed["status"]["champions"][3]["replaces"]
    assert ("It was rolled back" in now["evaluate"]["verdict"]["reason"]) == was_rolled_back
    now["profile"]["recommended"] = printed["profile"]["recommended"]  # It depends on timings.
    assert [path for name in now for path in lost(printed[name], now[name], path=name)] == []


def test_an_image_can_be_erased_from_it(folder):
    image = next(iter(datasets.load(str(folder / "root")).images("train")))
    traces = Traces(folder / "root", [image.read(str(folder / "photos"), str(folder / "root"))])
    assert traces.areas("id") >= {"shards", "datasets", "models"}
    assert forget(folder / "root", image.path).models
    assert traces.areas("id") == set()
    assert not any(image.path.encode() in data for data in contents(folder / "root").values())


def test_its_models_can_be_audited_compared_and_scored_on_new_images(release, folder):
    audit = cli_json("audit", *ROOT)
    assert audit["images"] == sum(release["info"]["splits"].values())
    board = cli_json("compare", *ROOT)["models"]
    assert sum(entry["champion"] for entry in board) == 1
    assert all(entry["validation_score"] is not None for entry in board)
    put(folder / "week" / release["info"]["classes"][0] / "new.png", picture("new"))
    scored = cli_json("evaluate", "week", *ROOT)
    assert scored["count"] == 1
    assert (scored["review"]["held_out"] > 0) == (release["name"] != "ba2deb9")


@pytest.mark.slow
def test_its_champion_goes_by_every_route(release, folder):
    expected = {a["source"]: a["label"] for a in release["printed"]["predict"] if a["label"]}
    files, labels, root = list(expected), list(expected.values()), str(folder / "root")
    for path, format in (("a.tflite", "litert"), ("a.onnx", "onnx"), ("saved", "saved_model")):
        exporting.export(root, str(folder / path), format)
        assert [a.label for a in shardline.Classifier.load(path).predict(files)] == labels
    classifier = shardline.Classifier.load("root")
    assert len(classifier.embed(files)) == len(files)
    assert drifting.drift(start(root, "drift"), ["photos"]).count == len(files)
    with serving(*ROOT, with_tensorflow=True) as client:
        reply = client.post(PREDICT, content=(folder / files[0]).read_bytes())
    assert reply.json()["predictions"][0]["label"] == labels[0]

    model = models.read(root, classifier.id)
    exporting.unpack(model)
    with serving(model.path("saved_model")) as client:
        reply = client.post(PREDICT, content=(folder / files[-1]).read_bytes())
    assert reply.json()["predictions"][0]["label"] == labels[-1]
    assert models.is_whole(root, model.id)
