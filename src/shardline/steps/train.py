"""train: fit a model to a dataset and export it, or reuse the one that already was."""

from dataclasses import asdict
from typing import Any

from shardline import machine, progress, storage
from shardline.data import dataset as datasets
from shardline.data import shards
from shardline.data.dataset import Dataset
from shardline.errors import InputError
from shardline.registry import champion, models, runs
from shardline.registry.models import Model, Seen
from shardline.registry.runs import Run
from shardline.storage import documents, tables
from shardline.storage.documents import Document
from shardline.training import hardware, recipe


@runs.step
def train(run: Run, dataset_id: str | None = None) -> Document:
    settings = run.settings
    dataset = datasets.load(run.root, dataset_id)
    size = dataset.preprocessing.image_size
    if "image_size" in settings.data.model_fields_set and settings.data.image_size != size:
        raise InputError(
            f"Dataset {dataset.id} was sharded for data.image_size={size}. Run `shardline shard` "
            f"with data.image_size={settings.data.image_size} first."
        )
    shards.require_whole(run.root, dataset.shards())

    hardware.prepare_environment(settings.train)
    from shardline.training import strategies
    from shardline.training.trainer import Trainer

    devices = strategies.connect(settings.train)
    resolved = recipe.resolve(settings, devices.hardware, dataset.count("train"))
    parent = _parent(run.root, dataset, resolved) if resolved.warm_start else None
    nonce = run.id if run.force else ""
    key = documents.digest(
        dataset.manifest["content"],
        dataset.preprocessing.key,
        resolved.key,
        parent and parent.id,
        nonce,
    )

    if model := models.trained_as(run.root, key):
        progress.say(
            f"Model {model.id} was trained on these images with these settings; reusing it."
        )
        summary = {**_summary(model), "reused": True}
        summary["resumed_from_step"] = summary["steps"]
    else:
        trainer = Trainer(dataset, settings, resolved, devices, key, parent)
        network, training = trainer.train()
        card = {
            "key": key,
            "run": run.id,
            "dataset": dataset.id,
            "classes": dataset.classes,
            "preprocessing": asdict(dataset.preprocessing),
            "recipe": asdict(resolved),
            "parent": parent and parent.id,
            "backbone": trainer.backbone_version if resolved.mode == "frozen" else key,
            "settings": settings.model_dump(mode="json", include={"data", "model", "train"}),
            "versions": machine.versions(),
            "history": training.pop("history"),
            "training": training,
        }
        model = Model(run.root, models.new_id(key), card)
        summary = {**_summary(model), "reused": False}
        if devices.cluster.is_chief:
            _export(model, network, dataset, parent)
    if not devices.cluster.is_chief:
        summary |= {"model": None, "saved_model": None}
    else:
        model.commit()
        storage.delete_folder(storage.join(run.root, "checkpoints", key))
    devices.largest(0)  # A host that left early would take the others down with it.
    return summary


def _parent(root: str, dataset: Dataset, planned: recipe.Recipe) -> Model | None:
    holder = champion.model(root, champion.entry(root)["model"])
    if holder is None:
        return None
    same = all(
        holder.card["recipe"][key] == getattr(planned, key) for key in ("model", "weights", "code")
    )
    if same and holder.preprocessing.image_size == dataset.preprocessing.image_size:
        progress.say(f"Starting from the champion, {holder.id}.")
        return holder
    progress.say("The champion has another model or image size, so training starts afresh.")
    return None


def _summary(model: Model) -> Document:
    return {
        "model": model.id,
        "name": model.card["recipe"]["model"],
        "saved_model": model.file(models.SAVED_MODEL),
        "dataset": model.card["dataset"],
        "parent": model.card["parent"],
        **model.card["training"],
    }


def _export(model: Model, network: Any, dataset: Dataset, parent: Model | None) -> None:
    from shardline.training import export

    seen = {image.id: image for image in parent.seen()} if parent else {}
    for entry in dataset.index():
        if entry.outcome == "written" and entry.split != "test":
            seen[entry.id] = Seen(entry.id, entry.split, entry.phash)
    with storage.staging(storage.join(model.root, "models")) as scratch:
        export.write(network, model.classes, model.preprocessing, scratch)
        tables.write(str(scratch / models.SEEN_FILE), Seen, seen.values())
        files = [file.name for file in storage.walk(str(scratch))]
        model.card["crc32c"] = {name: storage.crc32c(str(scratch / name)) for name in files}
        storage.publish(scratch, model.path(""))
