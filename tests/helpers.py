"""Pictures for tests, and the product called as a user or a component would call it.

Results come as the commands print them with `--json`.
"""

import contextlib
import glob
import hashlib
import io
import json
import os
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import psutil
from PIL import Image, ImageOps

from shardline.datasets import dataset as datasets
from shardline.datasets import shards
from shardline.registry import journal, models
from shardline.settings import parsing
from tests import forked

pillow_heif.register_heif_opener()

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
SMALL = {
    "data.image_size": 16,
    "data.test": 0.25,
    "model.name": "convnet",
    "train.epochs": 4,
    "train.batch_size": 8,
}
LINEAR = {"model.name": "user_models:linear"}
TRAINED = {**LINEAR, "train.epochs": 8}
"""A network that Keras trains, with its checkpoints and converted graphs."""
QUICK = {"model.name": "backbone:pixel_backbone:PIXELS"}
"""A frozen backbone, for tests that only need some model. A run takes a quarter of the time."""
CLOUD = {
    "vertex.project": "my-project",
    "vertex.region": "us-central1",
    "images.cpu": "registry.example/images/shardline-cpu:v1",
    "images.jax": "registry.example/images/shardline-jax:v1",
    "images.tpu": "registry.example/images/shardline-tpu:v1",
    "images.gpu": "registry.example/images/shardline-gpu:v1",
}
IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}


def png_around(stream, width, height, colour_type):
    """An 8-bit PNG file with this compressed stream, whatever it holds."""
    header = struct.pack(">IIBBBBB", width, height, 8, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in ((b"IHDR", header), (b"IDAT", stream), (b"IEND", b""))
    )


def encode(image, format="PNG", **options):
    buffer = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer, format, **options)
    return buffer.getvalue()


def decode(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).astype(int)


def picture(seed, colour=(128, 128, 128), size=(24, 20), format="PNG", **options):
    """Blotches around a colour, different for every seed."""
    noise = np.random.default_rng(zlib.crc32(str(seed).encode())).integers(-40, 40, (8, 8, 1))
    blotches = Image.fromarray(np.uint8(np.clip(noise + colour, 0, 255)))
    return encode(blotches.resize(size, Image.Resampling.BICUBIC), format, **options)


def exif(orientation, endian="<"):
    block = Image.Exif()
    block.endian = endian
    block.update({0x010F: "A maker", 0x0112: orientation})
    return block.tobytes()


def oriented(upright, orientation, format="JPEG"):
    """The file of a camera that was held in this EXIF orientation."""
    inverse = exif({6: 8, 8: 6}.get(orientation, orientation))
    stored = ImageOps.exif_transpose(Image.open(io.BytesIO(encode(upright, exif=inverse))))
    return encode(stored, format, exif=exif(orientation))


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def make_source(folder, each=40, colours=COLOURS, start=0, **options):
    for name, colour in colours.items():
        for number in range(start, start + each):
            format = "JPEG" if number % 2 else "PNG"
            data = picture((folder.name, name, number), colour, format=format, **options)
            put(folder / name / f"{number}.{format.lower()}", data)
    return folder


def start(root, command, source="", settings=None, **options):
    checked = parsing.build(SMALL, settings or {})
    return journal.start(str(root), command, checked, source=str(source), **options)


def shard(source, root, settings=None):
    from shardline.steps import sharding

    return sharding.shard(start(root, "shard", source, settings)).model_dump()


def train(root, settings=None, **options):
    from shardline.steps import training

    return training.train(start(root, "train", settings=settings, **options)).model_dump()


def run(source, root, settings=None, **options):
    """The pipeline's steps in this process, which spares each its start-up."""
    from shardline.registry import outcomes
    from shardline.steps import evaluating, promoting, scanning, sharding, training

    current = start(root, "run", source, settings, **options)
    if scanning.scan(current).changed:
        dataset = sharding.shard(current).id
        model = training.train(current, dataset).model
        promoting.promote(current, evaluating.evaluate(current, model, dataset))
    return outcomes.summary(current).model_dump()


def index(root):
    return {entry.path: entry for entry in datasets.load(str(root)).index()}


def records(root, split=None):
    dataset = datasets.load(str(root))
    return [record for shard in dataset.shards(split) for record in shards.read(str(root), shard)]


def flags(settings):
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in settings.items()}
    return [part for key, text in texts.items() for part in ("--set", f"{key}={text}")]


def command_line(*arguments, python=None):
    """The words that start the command, by default in a process that has the slow imports."""
    return [python or forked.python(), "-m", "shardline.cli", *map(str, arguments)]


def cli(*arguments, status=0, env=None, cwd=None, python=None):
    """Runs the command, with these further environment variables, and checks its exit status."""
    options = {"capture_output": True, "text": True, "env": os.environ | (env or {}), "cwd": cwd}
    done = subprocess.run(command_line(*arguments, python=python), check=False, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def imported(text):
    """By a process that had `IMPORTS` in its environment."""
    return {line.rpartition("|")[2].strip() for line in text.splitlines() if "import time:" in line}


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def keras_model(root, id=None):
    from shardline.exports import keras_model

    return keras_model.network(models.load(str(root), id)).whole


def serve(root, files, id=None):
    """The answer of a model's SavedModel in a fresh process, which has TensorFlow alone."""
    from shardline.exports import saved_model

    script = """
import json, sys
sys.modules["shardline"] = sys.modules["keras_hub"] = None
import tensorflow as tf
serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
answer = serve(image_bytes=tf.constant([open(path, "rb").read() for path in sys.argv[2:]]))
assert answer["probabilities"].dtype == tf.float32
answer = {key: value.numpy().tolist() for key, value in answer.items()}
print(json.dumps(answer, default=bytes.decode))
"""
    with tempfile.TemporaryDirectory() as folder:
        saved_model.write_saved_model(models.load(str(root), id), saved := Path(folder, "1"))
        command = [sys.executable, "-c", script, saved, *files]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def stored_files(root):
    """A hash of every dataset, model and log entry, to show that something left them alone."""
    return {
        path: hashlib.md5(path.read_bytes()).hexdigest()
        for folder in ("datasets", "models", "backbones", "log")
        for path in Path(root, folder).rglob("*")
        if path.is_file() and path.parent.name != "exports"
    }


def rejoin(root, id):
    """A run, as a retried step finds it."""
    return journal.join_or_start(str(root), id, "run", {})


def contents(folder):
    """The bytes of every file below a folder."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def age(folder, days=30):
    """Makes every file below a folder that old."""
    for path in Path(folder).rglob("*"):
        os.utime(path, (time.time() - days * 86_400,) * 2, follow_symlinks=False)


def matching(folder, pattern):
    """For a folder that a process is writing to: `Path.glob` fails if a subfolder vanishes."""
    return {Path(folder, name) for name in glob.glob(pattern, root_dir=folder, include_hidden=True)}


def until(condition):
    """Its first true value. The limit only ends a hang: a busy machine must never reach it."""
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.05)
    return found


def still_running(processes):
    """Those that do not end. In a container, nothing may collect one that has lost its parent."""

    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 60
    while (running := list(filter(runs, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return running
