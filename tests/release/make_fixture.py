"""Records what a release stores and offers, for the tests beside this file.

Run it with that release installed, as a user who may create /fixture:

    python -m tests.release.make_fixture tests/release/COMMIT.tar.xz

A root stores its source's path, so the fixture is made in a folder that names no machine.
"""

import inspect
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import typer
from PIL import Image

import shardline
from shardline import components
from shardline.cli.commands import app
from shardline.settings import Settings
from tests.serving.server import serving
from tests.tiny_dinov2 import write_tiny_dinov2

FOLDER = Path("/fixture")
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
SETTINGS = {
    "data.image_size": 8,
    "data.test": 0.25,
    "model.name": "tiny_model:build",
    "train.epochs": 4,
    "train.batch_size": 8,
    "train.learning_rate": 0.02,
    "train.steps_per_execution": 3,
}
REVIEWED_SETTINGS = {"data.image_size": 28, "data.test": 0.3, "model.weights": "backbone"}
CLOUD = {
    "vertex.project": "my-project",
    "vertex.region": "us-central1",
    "images.cpu": "registry.example/images/shardline-cpu:v1",
}
MODEL = '''"""A small model that stops its own process at the step that STOP_AT names."""

import os
import signal

import keras
import tensorflow as tf
from keras import layers


def build(num_classes, image_size):
    dropout, steps = layers.Dropout(0.2), []
    call = dropout.call

    def count():
        steps.append(1)
        if len(steps) == int(os.environ["STOP_AT"]):
            os.kill(os.getpid(), signal.SIGTERM)

    def counting(inputs, training=False):
        if training and "STOP_AT" in os.environ:
            tf.py_function(count, [], [])
        return call(inputs, training=training)

    dropout.call = counting
    front = [keras.Input((image_size, image_size, 3)), layers.Rescaling(1 / 255), layers.Flatten()]
    norm = layers.BatchNormalization(momentum=0.5)
    return keras.Sequential([*front, norm, dropout, layers.Dense(8), layers.Dense(num_classes)])
'''


def add_photos(numbers):
    for name, colour in COLOURS.items():
        (FOLDER / "photos" / name).mkdir(parents=True, exist_ok=True)
        for number in numbers:
            noise = np.random.default_rng([number, *colour]).integers(-40, 40, (10, 12, 1))
            Image.fromarray(np.uint8(noise + colour)).save(FOLDER / f"photos/{name}/{number}.png")


def command(*arguments, settings=None, **environment):
    flags = [f"--set={key}={value}" for key, value in (settings or {}).items()]
    done = subprocess.run(
        [sys.executable, "-m", "shardline.cli", *arguments, *flags, "--json"],
        cwd=FOLDER,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        check=False,
    )
    return json.loads(done.stdout)


def run(settings=None, root="root", **environment):
    return command(
        "run", "photos", "--root", root, settings=SETTINGS | (settings or {}), **environment
    )


def flags_of(group, prefix=""):
    found = {}
    for name, member in group.commands.items():
        if hasattr(member, "commands"):
            found |= flags_of(member, f"{name} ")
        else:
            found[prefix + name] = [[*p.opts, *p.secondary_opts] for p in member.params]
    return found


def make_root():
    add_photos(range(20))
    (FOLDER / "photos/red/broken.jpg").write_bytes(b"no picture")
    (FOLDER / "tiny_model.py").write_text(MODEL)
    first = run()
    add_photos(range(20, 24))
    second, third = run(), run({"train.seed": 1})
    printed = {"rollback": command("rollback", "--root", "root")}
    kept = run({"train.learning_rate": 1e-9})
    shutil.copytree(FOLDER / "root", FOLDER / "scratch")
    printed["failure"] = run({"train.seed": 2}, STOP_AT="14")
    statuses = [ended["status"] for ended in (first, second, third, kept, printed["failure"])]
    assert statuses == ["promoted"] * 3 + ["kept", "failed"], statuses
    return printed | {
        "run": second,
        "status": command("status", "--root", "root", "--max-age", "9999d"),
        "verify": command("verify", "--root", "root"),
        "prune": command("prune", "--root", "root", "--dry-run"),
        "predict": command("predict", "photos", "--root", "root", "--top-k", "2"),
    }


def part(number, name):
    """A picture whose class shows only faintly, so that models differ on some of them."""
    rng = np.random.default_rng([number, *COLOURS[name]])
    colour = 128 + (np.array(COLOURS[name]) - 128) // 5 + rng.integers(-20, 20, 3)
    Image.fromarray(np.uint8(colour + rng.integers(-9, 9, (4, 4, 1)))).save(
        file := io.BytesIO(), "PNG"
    )
    return file.getvalue()


def make_reviewed_root():
    """A root with a frozen backbone, stored features, captures, feedback and a person's labels."""
    for folder in ("parts", "backbone", "new"):
        (FOLDER / folder).mkdir()
    write_tiny_dinov2(FOLDER / "backbone", width=8)
    root = ("--root", "reviewed")

    def run_on(numbers):
        rows = ["path,label,camera"]
        for number in numbers:
            for name in COLOURS:
                (FOLDER / f"parts/{name}{number}.png").write_bytes(part(number, name))
                rows.append(f"{name}{number}.png,{name},{'ab'[number % 2]}")
        (FOLDER / "parts/labels.csv").write_text("\n".join(rows))
        return command("run", "parts/labels.csv", *root, settings=REVIEWED_SETTINGS)

    runs = [run_on(range(24))]
    with serving("--root", FOLDER / "reviewed", "--capture") as client:
        sent = [part(n, "red") for n in range(100, 108)] + [part(0, "blue")]
        ids = [client.post("/predict", content=d).json()["predictions"][0]["id"] for d in sent]
        for id in ids[:4] + ids[-1:]:
            client.post("/feedback", json={"id": id, "label": "red", "who": "line 3"})
        (FOLDER / "new/a.png").write_bytes(part(200, "green"))
        (FOLDER / "new/b.png").write_bytes(sent[4])
        (FOLDER / "decided.csv").write_text(
            "path,label\nnew/a.png,green\nnew/b.png,(leave out)\nred1.png,green\n"
        )
        command("review", "--apply", "decided.csv", *root)
        client.post("/feedback", json={"id": ids[4], "label": "red", "who": "line 3"})
        time.sleep(1)
    runs.append(run_on(range(32)))
    assert [ended["status"] for ended in runs] == ["promoted"] * 2, runs
    return {
        "settings": REVIEWED_SETTINGS,
        "answer_ids": ids,
        "run": runs[-1],
        "status": command("status", *root),
        "predict": command("predict", "parts", *root),
    }


def main(output):
    FOLDER.mkdir()
    printed, scratch = make_root(), ("--root", "scratch")
    printed |= {
        "shard": command("shard", "photos", *scratch, settings=SETTINGS),
        "train": command("train", *scratch, settings=SETTINGS | {"train.seed": 2}),
        "evaluate": command("evaluate", *scratch),
        "profile": command("profile", *scratch, "--seconds", "0.01", settings=SETTINGS),
        "compile": command(
            "compile", "-o", "pipeline.yaml", "--components", "components", settings=SETTINGS
        ),
    }
    printed["promote"] = command("promote", printed["train"]["model"], *scratch)
    command("compile", "-o", "vertex.yaml", "--on", "vertex", settings=CLOUD)
    card = json.loads(
        Path(FOLDER, "scratch/models", printed["train"]["model"], "model.json").read_text()
    )
    batches = shardline.load(FOLDER / "root", "test", 1000)
    release = {
        "run_settings": SETTINGS,
        "printed": printed,
        "reviewed": make_reviewed_root(),
        "unbroken_losses": [epoch["loss"] for epoch in card["history"]["model"]],
        "test_labels": next(iter(batches))[1].numpy().tolist(),
        "info": shardline.info(FOLDER / "root"),
        "commands": flags_of(typer.main.get_command(app)),
        "settings": Settings().model_dump(mode="json"),
        "python": {
            "shardline": shardline.__all__,
            "shardline.components": components.__all__,
        },
        "signatures": {
            name: [
                [p.name, p.kind.name, repr(p.default)]
                for p in inspect.signature(function).parameters.values()
            ]
            for name, function in (
                ("load", shardline.load),
                ("info", shardline.info),
                ("components.on_image", components.on_image),
            )
        },
    }
    (FOLDER / "release.json").write_text(json.dumps(release, indent=1))
    shutil.rmtree(FOLDER / "scratch")
    with tarfile.open(output, "w:xz", preset=9) as archive:
        for file in sorted(FOLDER.rglob("*"), key=lambda path: path.name):
            if file.is_file() and file.name != "log.txt" and file.suffix != ".pyc":
                member = tarfile.TarInfo(str(file.relative_to(FOLDER)))
                member.size, member.mtime = file.stat().st_size, int(file.stat().st_mtime)
                archive.addfile(member, io.BytesIO(file.read_bytes()))
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main(sys.argv[1])
