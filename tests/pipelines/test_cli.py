"""The command line, in processes of its own, through the real KFP."""

import csv
import json
import re
import subprocess
from pathlib import Path

import pytest
import typer
from PIL import Image

from tests import forked, helpers
from tests.fakes import vertex_rules
from tests.helpers import IMPORTS, SMALL, cli, cli_json, flags, imported


@pytest.mark.slow
def test_the_demo_promotes_a_good_model_and_then_has_nothing_to_do(tmp_path):
    done = cli("demo", cwd=tmp_path)
    assert len(done.stdout.splitlines()) < 10
    assert len(done.stderr.splitlines()) < 20  # A slow machine reports its progress more often.
    lines = dict(line.split(maxsplit=1) for line in done.stdout.splitlines() if line[:1].isalpha())
    assert " ".join(lines).replace(" Try", "") == "Read Score Promoted Report Next"
    assert lines["Read"].startswith("1,797 images in 10 classes")
    assert float(lines["Score"].partition("%")[0]) >= 95
    assert "test images are labelled correctly; the weakest class is" in done.stdout
    assert "Confusion matrix" in (tmp_path / lines["Report"]).read_text()
    assert "7 " in cli(*lines["Next"].split()[1:], cwd=tmp_path).stdout.splitlines()[1]

    again = cli_json("demo", cwd=tmp_path, env=IMPORTS)
    assert again["status"] == "unchanged"
    by_steps = imported(Path(again["log"]).read_text())
    assert "shardline.datasets.listing" in by_steps
    assert not by_steps & {"tensorflow", "apache_beam", "pandas.core", "scipy.optimize"}
    status = cli_json("status", "--root", tmp_path / "shardline-demo")
    assert [run["status"] for run in status["runs"]] == ["promoted", "unchanged"]
    assert status["champion"] == again["training"]["model"]


@pytest.mark.slow
def test_steps_run_one_at_a_time(source, root):
    dataset = cli_json("shard", source, "--root", root, *flags(SMALL), env=IMPORTS)
    assert dataset["counts"]["written"] == dataset["decoded"] == 120
    assert Path(dataset["manifest"]).is_file()
    while_sharding = imported(next(root.glob("runs/*/log.txt")).read_text())
    assert "simplejpeg" in while_sharding
    assert not while_sharding & {"tensorflow", "apache_beam", "pandas.core", "scipy.optimize"}

    training = cli_json("train", "--root", root, *flags(SMALL))
    assert training["steps"] == 4 * (dataset["splits"]["train"] // 8)
    assert training["resumed_from_step"] == 0
    assert training["replicas"] == 1
    assert training["images_per_second"] > 0

    evaluation = cli_json("evaluate", "--root", root)
    assert evaluation["count"] == dataset["splits"]["test"]
    assert evaluation["accuracy"] == 1
    assert "no champion" in cli("predict", source, "--root", root, status=2).stderr
    answers = cli_json("predict", source / "red", "--root", root, "--model", training["model"])
    assert [answer["label"] for answer in answers] == ["red"] * 40

    assert cli_json("promote", training["model"], "--root", root)["champion"] == training["model"]
    helpers.put(source / "=half.jpg", (source / "red/1.jpeg").read_bytes()[:300])
    helpers.put(source / "phone", helpers.picture(1, helpers.COLOURS["blue"], format="HEIF"))
    files = ["=half.jpg", "phone", "absent.png"]
    cli("predict", *files, "--root", root, "--top-k", 2, "--csv", "out.csv", cwd=source)
    half, phone, absent = csv.DictReader((source / "out.csv").read_text().splitlines())
    assert half["source"] == "'=half.jpg"
    assert half["label"] == ""
    assert absent["error"] == "No such file or directory"
    assert phone["label"] == "blue"
    assert phone["error"] == ""
    assert absent["probability_2"] == ""
    assert float(phone["probability"]) > float(phone["probability_2"]) > 0


def test_help_and_the_package_import_nothing_heavy():
    done = cli("run", "--help", env=IMPORTS)
    assert "SOURCE" in done.stdout
    assert "shardline.settings.schema" in imported(done.stderr)
    assert not imported(done.stderr) & {"tensorflow", "keras", "apache_beam", "kfp"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing"], "does not exist"),
        (["run", "source", "--set", "train.epoch=1"], "Did you mean 'train.epochs'?"),
        (["run", "source", "--set", "model.weights=missing"], "there is nothing at"),
        (["train"], "no dataset"),
        (["shard"], "Missing argument"),
    ],
)
def test_bad_input_exits_with_2_in_a_few_lines_and_one_json_document(source, arguments, message):
    done = cli(*arguments, "--json", status=2, cwd=source.parent)
    assert message in done.stderr
    assert 0 < len(done.stderr.partition("Error:")[2].splitlines()) <= 4
    assert message in json.loads(done.stdout)["error"]["message"]
    assert helpers.stored_files(source.parent / "shardline-root") == {}


@pytest.mark.slow
def test_with_no_way_to_the_hub_the_message_says_how_to_supply_the_weights(tmp_path, tiny_dinov2):
    command = [
        "run",
        helpers.make_source(tmp_path / "source", size=(40, 40)),
        "--set",
        "data.image_size=32",
    ]
    offline = {"env": {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}, "cwd": tmp_path}
    advice = "`hf download facebook/dinov2-small --local-dir DIR`"
    assert advice in cli(*command, status=1, **offline).stderr
    done = cli(*command, "--set", f"model.weights={tiny_dinov2['model.weights']}", "-v", **offline)
    assert "dinov2_small (frozen backbone), head solved" in done.stdout


@pytest.mark.slow
def test_the_compiled_spec_loads_and_runs_to_the_same_end(source, tmp_path):
    root, spec = tmp_path / 'the "root" [v2]', tmp_path / "pipeline.yaml"
    cli("compile", "-o", spec, "--components", tmp_path / "parts", "--root", root, *flags(SMALL))
    script = f"""
import kfp, kfp.local
kfp.components.load_component_from_file("parts/shard.yaml")
kfp.local.init(kfp.local.SubprocessRunner(use_venv=False), pipeline_root="outputs")
kfp.components.load_component_from_file("pipeline.yaml")(source={str(source)!r}, epochs=3)
"""
    subprocess.run([forked.python(), "-c", script], cwd=tmp_path, check=True, capture_output=True)
    (run,) = cli_json("status", "--root", root)["runs"]
    assert run["status"] == "promoted"
    assert run["training"]["epochs"] == 3

    written = next(tmp_path.glob("outputs/*/evaluate/executor_output.json")).read_text()
    outputs = {
        name: value["artifacts"][0] for name, value in json.loads(written)["artifacts"].items()
    }
    vertex_rules.check_outputs(written)
    assert outputs["metrics"]["metadata"]["accuracy"] == run["evaluation"]["accuracy"]
    assert outputs["metrics"]["metadata"]["recall/red"] == 1
    rows = outputs["confusion"]["metadata"]["confusionMatrix"]["rows"]
    assert sum(sum(row["row"]) for row in rows) == run["evaluation"]["count"]
    assert outputs["report"]["uri"] == run["evaluation"]["report"]


@pytest.mark.slow
@pytest.mark.downloads
def test_the_flowers_with_a_published_backbone(real_data, root, tmp_path):
    """A tenth of them. The benchmarks score them all, and the tutorial's test has the default."""
    counts = cli_json("shard", real_data / "flowers", "--root", tmp_path / "all")["counts"]
    assert counts == {"found": 1449, "written": 1444, "duplicate": 2, "rejected": 2, "ignored": 1}
    source = tmp_path / "some"
    for file in sorted(real_data.glob("flowers/*/*.jpg"))[::10]:
        helpers.put(source / file.parent.name / file.name, file.read_bytes())
    command = [
        "run",
        source,
        "--root",
        root,
        "--set=data.test=0.25",
        "--set=model.name=dinov2_small",
    ]
    ended = cli_json(*command)
    assert ended["status"] == "promoted"
    assert ended["evaluation"]["accuracy"] >= 0.85

    rows = list(csv.DictReader(Path(ended["evaluation"]["predictions"]).read_text().splitlines()))
    originals = [source / row["path"] for row in rows]
    surest = max(rows, key=lambda row: float(row["probability"]))
    photo = Image.open(source / surest["path"])
    turned = [helpers.put(root / f"{n}.jpg", helpers.oriented(photo, n)) for n in range(1, 9)]
    labels = helpers.serve(root, originals + turned)["label"]
    agreeing = sum(label == row["predicted"] for label, row in zip(labels, rows, strict=False))
    assert agreeing >= 0.99 * len(rows)
    assert labels[-8:] == [surest["predicted"]] * 8
    answers = cli_json("predict", *originals, "--root", root)
    assert [answer["label"] for answer in answers] == [row["predicted"] for row in rows]
    unmarked = sum(not answer["needs_review"] for answer in answers)
    assert unmarked == ended["evaluation"]["review"]["answered"]

    (backbone,) = (root / "backbones").iterdir()
    for file in sorted(real_data.glob("flowers/*/*.jpg"))[1::200]:
        helpers.put(source / file.parent.name / file.name, file.read_bytes())
    later = cli_json(*command)
    assert 0 < later["training"]["embedded"] <= 8
    assert later["evaluation"]["accuracy"] >= 0.85
    assert list((root / "backbones").iterdir()) == [backbone]
    assert cli_json("verify", "--root", root)["ok"]


def test_the_help_groups_every_command_and_starts_with_the_everyday_ones():
    from shardline.cli import commands

    first, *others = cli("--help").stdout.partition("Everyday commands:")[2].split("\n\n")
    listed = [re.findall(r"^  (\w+)", group, re.MULTILINE) for group in (first, *others)]
    assert listed[0] == ["demo", "run", "predict", "serve", "ui", "review", "status"]
    every = typer.main.get_command(commands.app).commands
    assert sorted(name for group in listed for name in group) == sorted(every)
