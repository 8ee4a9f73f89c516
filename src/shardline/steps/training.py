"""train: fit a model to a dataset and export it, or reuse the one that already was."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from shardline import keys, machine, progress, storage
from shardline.datasets import dataset as datasets
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.errors import InputError, ShardlineError
from shardline.records import tables
from shardline.records.base import now
from shardline.records.models import Choice, ModelCard, Recipe
from shardline.records.review import Review
from shardline.records.runs import TrainResult
from shardline.registry import champion, features, journal, models
from shardline.registry.journal import Run
from shardline.registry.models import Model
from shardline.roots import layout
from shardline.settings import Settings
from shardline.tasks import coverage
from shardline.training import choosing, hardware, recipe

if TYPE_CHECKING:
    from shardline.training.trainer import Trainer

_SAME_NETWORK = ("model", "weights", "code", "side", "head")


@journal.recorded(journal.TRAIN)
def train(run: Run, dataset_id: str | None = None) -> TrainResult:
    """On the newest dataset, unless given another. Every host of a multi-host job calls this."""
    settings, dataset = run.settings, datasets.load(run.root, dataset_id)
    size = dataset.preprocessing.image_size
    if "image_size" in settings.data.model_fields_set and settings.data.image_size != size:
        raise InputError(
            f"Dataset {dataset.id} was sharded for data.image_size={size}. Run `shardline shard` "
            f"with data.image_size={settings.data.image_size} first."
        )
    dataset.read_index()
    shards.require_whole(run.root, dataset.shards())

    hardware.prepare_environment(settings.train)
    # Keras would spend over a second on scikit-learn, for wrappers that training never uses.
    with machine.importing(), machine.hiding("sklearn"):
        from shardline.training import strategies
        from shardline.training.trainer import Trainer

    devices = strategies.connect(settings.train)
    choice = choosing.choose(dataset, settings, devices.hardware, afresh=run.request.force)
    resolved = recipe.for_dataset(dataset, settings, devices.hardware, choice)
    if choice and not choosing.named_by(settings.model):
        progress.say(f"Model: {choice.model}, because {choice.reason}.")
    _note_unused(settings, resolved)
    parent = _parent(dataset, resolved) if resolved.warm_start else None
    key = keys.of_training(
        dataset.manifest.content,
        dataset.preprocessing,
        resolved,
        parent.id if parent else None,
        run.id if run.request.force else "",
    )
    if model := _reusable(run, key, devices.cluster.is_chief):
        result = _result(model)
        result = result.replace(reused=True, resumed_from_step=result.steps, embedded=0)
    else:
        model = _train_and_export(
            run, Trainer(dataset, settings, resolved, devices, key, parent), choice
        )
        result = _result(model)
    if devices.cluster.is_chief:
        model.commit()
        layout.clear(run.root, f"checkpoints/{key}")
    devices.wait_for_all_hosts()  # A host that left early would take the others down with it.
    return result if devices.cluster.is_chief else result.replace(model=None, saved_model=None)


def _reusable(run: Run, key: str, writes: bool) -> Model | None:
    """Another review.precision takes only a copy. A model from before that setting has none."""
    wanted, stored = run.settings.review, models.trained_as(run.root, key)
    for model in stored:
        review = model.card.review
        if (
            review == coverage.aimed_at(review, wanted.precision)
            if review
            else not wanted.model_fields_set
        ):
            progress.say(
                f"Model {model.id} was trained on these images with these settings; reusing it."
            )
            return model
    for model in stored:
        if review := model.card.review:
            progress.say(f"Model {model.id} differs only in its threshold for review; copying it.")
            return _aimed(run, model, coverage.aimed_at(review, wanted.precision), writes)
    return None


def _aimed(run: Run, model: Model, review: Review, writes: bool) -> Model:
    from shardline.serving import model_files

    settings = model.card.settings | {"review": run.settings.review.model_dump(mode="json")}
    card = model.card.replace(run=run.id, review=review, settings=settings, created=now())
    copy = Model(run.root, models.new_id(card.key), card)
    return (
        _stored(copy, partial(model_files.copy, model, copy.description), model.seen())
        if writes
        else copy
    )


def _note_unused(settings: Settings, resolved: Recipe) -> None:
    unused = ["head_epochs"] if resolved.head == "solved" else []
    if unused and resolved.mode == "frozen":
        unused += ["epochs", "learning_rate", "weight_decay", "patience"]
    if given := [f"train.{name}" for name in unused if name in settings.train.model_fields_set]:
        progress.say(f"A solved head has no use for {', '.join(given)}; model.head=trained has.")


def _parent(dataset: Dataset, planned: Recipe) -> Model | None:
    holder = champion.model(dataset.root, champion.current(dataset.root).model)
    if holder is None:
        return None
    theirs = holder.card.recipe
    same = all(getattr(theirs, name) == getattr(planned, name) for name in _SAME_NETWORK)
    same = same and holder.card.task == dataset.manifest.task
    if same and holder.preprocessing.image_size == dataset.preprocessing.image_size:
        progress.say(f"Starting from the champion, {holder.id}.")
        return holder
    progress.say(
        "The champion has another model, head, task or image size, so training starts afresh."
    )
    return None


def _train_and_export(run: Run, trainer: "Trainer", choice: Choice | None) -> Model:
    from shardline.serving import model_files
    from shardline.training.fit import Stopped

    try:
        trained = trainer.train()
    except Stopped as stop:
        raise ShardlineError(f"{stop} {journal.what_a_retry_does(run.request.force)}") from None
    dataset, mode = trainer.dataset, trained.training.mode
    card = ModelCard(
        key=trainer.key,
        run=run.id,
        dataset=dataset.id,
        task=dataset.task.name,
        classes=dataset.classes,
        thresholds=trained.fitted.thresholds,
        review=trained.fitted.review,
        preprocessing=dataset.preprocessing,
        recipe=trainer.recipe,
        parent=trainer.parent.id if trainer.parent else None,
        backbone=trainer.backbone_version if mode == "frozen" else trainer.key,
        features=trained.features,
        trained_on_features=trained.feature_keys,
        settings=run.settings.model_dump(mode="json", include={"data", "model", "train", "review"}),
        versions=machine.versions(),
        history=trained.history,
        training=trained.training.replace(choice=choice),
        crc32c={},
        created=now(),
    )
    model = Model(run.root, models.new_id(trainer.key), card)
    if not trainer.devices.cluster.is_chief:
        return model

    def write(folder: Path) -> None:
        fitted = trained.fitted
        model_files.write(
            trained.network, model.description, fitted.spread, trained.converted, folder
        )
        if fitted.answers:
            features.write_part(str(folder), models.HELD_OUT_FILE, *fitted.answers)

    return _stored(model, write, _seen(dataset, trainer.parent))


def _seen(dataset: Dataset, parent: Model | None) -> pa.Table:
    images = dataset.images("train", "validation")
    own = pa.table({name: images.plain(name) for name in models.SEEN_COLUMNS})
    if parent is None:
        return own
    inherited = parent.seen().select(models.SEEN_COLUMNS).replace_schema_metadata()
    return pa.concat_tables(
        [own, inherited.filter(pc.invert(pc.is_in(inherited["id"], own["id"])))]
    )


def _stored(model: Model, write: Callable[[Path], None], seen: pa.Table) -> Model:
    with storage.staging(storage.join(model.root, "models")) as scratch:
        write(scratch)
        tables.write(str(scratch), models.SEEN_FILE, seen)
        checksums = storage.checksums(str(scratch))
        storage.publish(scratch, model.path(""))
    return Model(model.root, model.id, model.card.replace(crc32c=checksums))


def _result(model: Model) -> TrainResult:
    return TrainResult(
        **dict(model.card.training),
        model=model.id,
        name=model.card.recipe.model,
        saved_model=model.file(models.SAVED_MODEL),
        dataset=model.card.dataset,
        parent=model.card.parent,
        reused=False,
    )
