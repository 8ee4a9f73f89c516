"""train: fit a model to a dataset and store it, or reuse the one that already was."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from shardline import storage
from shardline.base import machine, progress
from shardline.base.errors import InputError, ShardlineError
from shardline.datasets import dataset as datasets
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.recipes import hardware
from shardline.recipes import recipe as recipes
from shardline.records import keys, layout, store
from shardline.records.base import now
from shardline.records.models import Choice, ModelCard, Recipe
from shardline.records.runs import TrainResult
from shardline.registry import champion, features, journal, models
from shardline.registry.journal import Run
from shardline.registry.models import Model
from shardline.settings import Settings
from shardline.tasks import statistics

if TYPE_CHECKING:
    from shardline.training.trainer import Trainer

_SAME_NETWORK = ("model", "weights", "code", "side", "head")


@journal.recorded(journal.TRAIN)
def train(run: Run, dataset_id: str | None = None) -> TrainResult:
    """On the newest dataset, unless given another. Every host of a multi-host job calls this."""
    settings, dataset = run.settings, datasets.load(run.root, dataset_id)
    size = dataset.preprocessing.image_size
    if settings.data.image_size not in ("auto", size):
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
    choice = recipes.choose_model(dataset, settings, devices.hardware, afresh=run.request.force)
    resolved = recipes.for_dataset(dataset, settings, devices.hardware, choice)
    if choice and not recipes.named_model(settings.model):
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
        model = _train_and_store(
            run, Trainer(dataset, settings, resolved, devices, key, parent), choice
        )
        result = _result(model)
    if devices.cluster.is_chief:
        model.commit()
        layout.clear(run.root, f"checkpoints/{key}")
    devices.wait_for_all_hosts()  # A host that left early would take the others down with it.
    return result if devices.cluster.is_chief else result.replace(model=None, folder=None)


def _reusable(run: Run, key: str, writes: bool) -> Model | None:
    """Another review.precision takes only a copy, of a model that kept its held-out answers."""
    wanted, stored = run.settings.review.precision, models.trained_as(run.root, key)
    for model in stored:
        if model.card.review == statistics.review_aimed_at(model.card.review, wanted):
            progress.say(
                f"Model {model.id} was trained on these images with these settings; reusing it."
            )
            return model
    for model in stored:
        if model.card.review.held_out:
            progress.say(f"Model {model.id} differs only in its threshold for review; copying it.")
            return _aimed(run, model, writes)
    return None


def _aimed(run: Run, model: Model, writes: bool) -> Model:
    from shardline.training import model_files

    settings = model.card.settings | {"review": run.settings.review.model_dump(mode="json")}
    review = statistics.review_aimed_at(model.card.review, run.settings.review.precision)
    card = model.card.replace(run=run.id, review=review, settings=settings, created=now())
    copy = Model(run.root, models.new_id(card.key), card)

    def write(folder: Path) -> dict[str, int]:
        if answers := model.find(models.HELD_OUT_FILE):
            (folder / models.HELD_OUT_FILE).write_bytes(storage.read(answers))
        parts = model_files.parts(model)
        parts.description = copy.description
        return model_files.write(copy, parts, None, folder)

    return _stored(copy, write, model.seen()) if writes else copy


def _note_unused(settings: Settings, resolved: Recipe) -> None:
    of_the_loop = ("epochs", "learning_rate", "weight_decay", "patience")
    given = [f"train.{name}" for name in of_the_loop if name in settings.train.model_fields_set]
    if given and resolved.mode == "frozen":
        progress.say(f"A solved head has no use for {', '.join(given)}; train.fine_tune=true has.")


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


def _train_and_store(run: Run, trainer: "Trainer", choice: Choice | None) -> Model:
    from shardline.training import model_files, pooling
    from shardline.training.converting import Parts
    from shardline.training.fit import Stopped

    try:
        trained = trainer.train()
    except Stopped as stop:
        raise ShardlineError(f"{stop} {journal.what_a_retry_does(run.request.force)}") from None
    dataset, mode = trainer.dataset, trained.training.mode
    files = dataset.manifest.pixel_format
    card = ModelCard(
        key=trainer.key,
        run=run.id,
        dataset=dataset.id,
        task=dataset.task.name,
        classes=dataset.classes,
        thresholds=trained.fitted.thresholds,
        review=trained.fitted.review,
        preprocessing=dataset.preprocessing,
        only_eight_bits=files and not (files.bit_depth or dataset.preprocessing.bit_depth),
        recipe=trainer.recipe,
        parent=trainer.parent.id if trainer.parent else None,
        backbone=trainer.backbone_version if mode == "frozen" else trainer.key,
        features=trained.features,
        layout=pooling.layout_of(trained.network.backbone),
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

    def write(folder: Path) -> dict[str, int]:
        if answers := trained.fitted.answers:
            features.write_part(str(folder), models.HELD_OUT_FILE, *answers)
        parts = Parts(trained.network, model.description, trained.fitted.spread)
        return model_files.write(model, parts, trained.converted, folder)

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


def _stored(model: Model, write: Callable[[Path], dict[str, int]], seen: pa.Table) -> Model:
    """`write` fills the model's folder, and returns the checksums of its backbone."""
    with storage.staging(storage.join(model.root, "models")) as scratch:
        backbone = write(scratch)
        store.write_table(str(scratch), models.SEEN_FILE, seen)
        checksums = storage.checksums(str(scratch))
        storage.publish(scratch, model.path(""))
    card = model.card.replace(crc32c=checksums, backbone_crc32c=backbone)
    return Model(model.root, model.id, card)


def _result(model: Model) -> TrainResult:
    has_saved_model = model.find("saved_model.pb") or model.is_unpacked
    return TrainResult(
        **dict(model.card.training),
        model=model.id,
        name=model.card.recipe.model,
        folder=f"models/{model.id}",
        saved_model=model.file(models.SAVED_MODEL) if has_saved_model else None,
        dataset=model.card.dataset,
        parent=model.card.parent,
        reused=False,
    )
