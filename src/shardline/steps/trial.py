"""Briefly trains the user's model on synthetic images, in a separate root, to test a TPU.

`shardline doctor --try-tpu` prepares that root, and has Vertex AI run `python -m
shardline.steps.trial ROOT ACCELERATOR`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from shardline import storage
from shardline.base import machine
from shardline.recipes import hardware
from shardline.recipes import recipe as recipes
from shardline.records.base import Failure
from shardline.records.datasets import Preprocessing
from shardline.registry import journal
from shardline.settings import Settings, parsing

RESULT, _SETTINGS = "trial.json", "settings.json"
_FEWEST_IMAGES = 256


def prepare(root: str, settings: Settings) -> None:
    """Prepares the trial's root without an accelerator: shards images and fetches the weights."""
    from shardline.datasets import dataset as datasets
    from shardline.steps import sharding

    theirs = settings.model_dump(include={"model", "train"}, exclude_unset=True)
    ours = {"data.image_size": settings.data.size(), "train.epochs": 2}
    settings, batch = parsing.build(theirs, ours), settings.train.batch_size
    count = max(_FEWEST_IMAGES, 0 if batch == "auto" else 2 * batch)
    with tempfile.TemporaryDirectory(prefix="shardline-") as source:
        _write_images(Path(source), count, Preprocessing.from_settings(settings.data).short_side)
        run = journal.start(root, "shard", settings, source=source)
        dataset = datasets.load(root, sharding.shard(run).id)
    chips = hardware.requested(settings.train)
    choice = recipes.choose_model(dataset, settings, chips, afresh=False)
    sharding.fetch_weights(run, choice, chips)
    # Naming the model spares the accelerator's job a trial of backbones on made-up images.
    given = parsing.build(run.request.given, {"model.name": choice.model} if choice else {})
    storage.write(storage.join(root, _SETTINGS), given.model_dump_json(exclude_unset=True).encode())


def _write_images(folder: Path, count: int, side: int) -> None:
    """Writes two classes of synthetic images: dark blotches and light blotches."""
    rng = np.random.default_rng(0)
    for number in range(count):
        blotches = rng.integers(0, 150, (8, 8, 3), np.uint8) + np.uint8(100 * (number % 2))
        (folder / str(number % 2)).mkdir(exist_ok=True)
        Image.fromarray(blotches).resize((side, side)).save(folder / f"{number % 2}/{number}.jpg")


def _train(root: str, accelerator: str) -> str:
    from shardline.steps import training

    given = json.loads(storage.read(storage.join(root, _SETTINGS)))
    settings = parsing.build(given, {"train.accelerator": accelerator})
    result = training.train(journal.start(root, "train", settings))
    work = f"{result.steps:,} steps" if result.steps else f"{result.embedded:,} images embedded"
    return (
        f"Trained {result.name} from the bucket on {result.replicas} × "
        f"{result.accelerator.upper()}{' with JAX' * (result.engine == 'jax')}: {work}."
    )


def main(root: str, accelerator: str) -> None:
    """Trains, and writes the outcome to `trial.json` in the root.

    A failure is written first, because a mismatched libtpu kills the process without an exception.
    """

    def report(**outcome: str) -> None:
        text = json.dumps({"versions": machine.versions(), **outcome})
        storage.write(storage.join(root, RESULT), text.encode())

    report(error="The process died while it started its engine or trained.")
    try:
        report(did=_train(root, accelerator))
    except Exception as error:
        report(error=Failure.from_error(error).message)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
