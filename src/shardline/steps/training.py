"""train: fit a model to a dataset and store it, or reuse an identical stored model."""

import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from shardline import storage
from shardline.base import cpu_process, machine, progress
from shardline.base.errors import DamagedError, InputError, ShardlineError
from shardline.datasets import dataset as datasets
from shardline.datasets import project, shards, unlabelled
from shardline.datasets.dataset import Dataset
from shardline.evaluation import thresholds
from shardline.recipes import hardware, normal_class, weights
from shardline.recipes import recipe as recipes
from shardline.records import keys, layout, logs, store
from shardline.records.base import now
from shardline.records.models import Choice, Hardware, ModelCard, Recipe
from shardline.records.runs import TrainResult
from shardline.records.thresholds import Review
from shardline.registry import champion, features, journal, models
from shardline.registry.journal import Run
from shardline.registry.models import Model
from shardline.settings import Settings
from shardline.steps import choosing_backbone
from shardline.tasks import recall
from shardline.training import engines, head_only
from shardline.training.plan import Trained, TrainingPlan

if TYPE_CHECKING:
    from shardline.training.engine import Devices

_SAME_NETWORK = ("model", "weights", "code", "side", "head")


@journal.recorded(journal.TRAIN)
def train(run: Run, dataset_id: str | None = None) -> TrainResult:
    """Trains a model on a dataset, by default the newest, and distils it if the settings ask.

    Every host of a multi-host job calls this.
    """
    settings, dataset = run.settings, datasets.load(run.root, dataset_id)
    size = dataset.preprocessing.image_size
    if settings.data.image_size not in ("auto", size):
        raise InputError(
            f"Dataset {dataset.id} was sharded for data.image_size={size}. Run `shardline shard` "
            f"with data.image_size={settings.data.image_size} first."
        )
    dataset.read_index()
    normal = normal_class.of_dataset(settings.review, dataset)
    classes = normal_class.model_classes(dataset.classes, normal)
    recall.targets(settings.review, classes, dataset.task, normal)  # It may raise.
    project.require_known_descriptions(run.root, settings.data, dataset.classes)
    shards.require_whole(run.root, dataset.shards())

    devices = None if _is_one_cpu(run) else _connect(settings)
    found = devices.hardware if devices else Hardware()
    if found.kind == "cpu" and (unused := hardware.unused_chip(settings.train)):
        progress.say(f"{'Note':<10}{unused}")
    choice = _choose_model(run, dataset, devices)
    resolved = recipes.for_dataset(dataset, settings, found, choice)
    if choice and not recipes.named_model(settings.model):
        progress.say(f"Model: {choice.model}, because {choice.reason}.")
    _note_unused_settings(settings, resolved)
    parent = _warm_start_parent(dataset, resolved) if resolved.warm_start else None
    key = _key(run, dataset, dataset.manifest.content, resolved, parent)
    plan = TrainingPlan(dataset, settings, resolved, key, parent, is_afresh=run.request.force)
    result = _train_or_reuse(run, plan, devices, choice)
    if recipes.is_distilled(settings, resolved):
        result = _train_or_reuse(
            run, _student_plan(run, plan, found), devices, choice, teacher_key=key
        )
    elif settings.model.size == "small":
        progress.say(f"{resolved.model} is small already, so it is not distilled.")
    return result if _is_chief(devices) else result.replace(model=None, folder=None)


def _choose_model(run: Run, dataset: Dataset, devices: "Devices | None") -> Choice | None:
    """Returns the automatic choice, and fetches any weights whose config the recipe depends on.

    The chief does both, and the other hosts then find the results in the root.
    """
    found, name = (
        devices.hardware if devices else Hardware(),
        recipes.named_model(run.settings.model),
    )
    if devices and not _is_chief(devices):
        devices.wait_for_all_hosts()
        return choosing_backbone.choose(run, dataset, found)
    for part in run.settings.model.named(name).parts() if name else ():
        if not weights.described("", part)[0].config:
            weights.fetch_without_keras(run.root, part)
    choice = choosing_backbone.choose(run, dataset, found)
    if devices:
        devices.wait_for_all_hosts()
    return choice


def _is_one_cpu(run: Run) -> bool:
    """Returns whether training is sure to run on one CPU, without the slow import of TensorFlow.

    TensorFlow may find a GPU where Shardline sees no driver. So with `train.accelerator=auto`, this
    holds only if TensorFlow found no GPU last time.
    """
    settings = run.settings.train
    if run.request.force or run.settings.model.size == "small" or settings.engine == "jax":
        return False
    if hardware.expected(settings) != Hardware() or hardware.cluster().hosts > 1:
        return False
    with contextlib.suppress(DamagedError):
        if settings.accelerator == "auto" and (entry := logs.models(run.root).last()):
            card = models.read(run.root, entry.model).card
            asked = card.settings["train"].get("accelerator")
            return (asked, card.training.accelerator) == ("auto", "cpu")
    return settings.accelerator == "cpu"


def _connect(settings: Settings) -> "Devices":
    devices = engines.connect(settings.train)
    with machine.importing_keras(devices.engine):
        from shardline.training import trainer  # noqa: F401

    return devices


def is_chief(settings: Settings) -> bool:
    """Returns whether this host is the one that writes. Only JAX knows a TPU slice's hosts."""
    if hardware.wants_tpu(settings.train) and hardware.engine(settings.train) == "jax":
        return engines.connect(settings.train).cluster.is_chief
    return hardware.cluster().is_chief


def _is_chief(devices: "Devices | None") -> bool:
    return devices is None or devices.cluster.is_chief


def _key(run: Run, dataset: Dataset, images: str, recipe: Recipe, parent: Model | None) -> str:
    forced_by = run.id if run.request.force else ""
    return keys.of_training(
        images, dataset.preprocessing, recipe, parent.id if parent else None, forced_by
    )


def _train_or_reuse(
    run: Run,
    plan: TrainingPlan,
    devices: "Devices | None",
    choice: Choice | None,
    teacher_key: str = "",
) -> TrainResult:
    """Trains a plan's model or reuses a stored one, and commits it as the root's newest."""
    is_chief = _is_chief(devices)
    if model := _find_reusable(run, plan, is_chief):
        result = _result(model)
        result = result.replace(reused=True, resumed_from_step=result.steps, embedded=0)
    else:
        trained = _train_plan(run, plan, devices, teacher_key)
        result = _result(model := _as_model(run, plan, trained, choice, is_chief))
    if is_chief:
        model.commit()
        layout.clear(run.root, f"checkpoints/{plan.key}")
    if devices:
        devices.wait_for_all_hosts()  # A host that left early would take the others down.
    return result


def _train_plan(
    run: Run, plan: TrainingPlan, devices: "Devices | None", teacher_key: str
) -> Trained:
    is_head_only = plan.recipe.mode == "frozen" and not plan.backbone_version
    is_one_cpu = devices is None or (devices.hardware, devices.engine) == (Hardware(), "tensorflow")
    if is_head_only and is_one_cpu and (trained := head_only.train(plan)):
        return trained
    devices = devices or _connect(run.settings)
    from shardline.training.fit import Stopped
    from shardline.training.student_trainer import StudentTrainer
    from shardline.training.trainer import Trainer

    try:
        if teacher_key:
            teacher = models.with_training_key(run.root, teacher_key)[0]
            return StudentTrainer(**vars(plan), devices=devices, teacher=teacher).train()
        return Trainer(**vars(plan), devices=devices).train()
    except Stopped as stop:
        raise ShardlineError(f"{stop} {journal.what_a_retry_does(run.request.force)}") from None


def _student_plan(run: Run, full: TrainingPlan, found: Hardware) -> TrainingPlan:
    """Returns the plan for distilling the full model into a small one.

    The model that it warm-starts from is not in the key, so the same images are never distilled
    twice.
    """
    dataset, more = full.dataset, unlabelled.of_dataset(full.dataset)
    if more:
        shards.require_whole(run.root, more.shards())
    elif run.settings.data.unlabelled:
        progress.say("This dataset has no unlabelled images. They are added when it is sharded.")
    images = dataset.count("train") + (more.count("train") if more else 0)
    sized = recipes.with_image_size(run.settings, dataset.preprocessing.image_size)
    recipe = recipes.for_student(full.recipe, sized, found, images)
    key = _key(run, dataset, keys.digest(full.key, more and more.manifest.content), recipe, None)
    parent = None if run.request.force else _last_student(dataset, recipe)
    if parent:
        progress.say(f"The small model starts from {parent.id}.")
        recipe = recipes.for_warm_start(recipe)
    return TrainingPlan(dataset, run.settings, recipe, key, parent)


def _last_student(dataset: Dataset, planned: Recipe) -> Model | None:
    """Returns an earlier small model to warm-start from, or None.

    The champion is preferred to the newest model, which may come from a bad run. The model must be
    from another dataset, or each trial of `compare` would inherit from the one before.
    """
    root, newest = dataset.root, logs.models(dataset.root).newest_first()
    for id in itertools.chain([champion.current(root).model], (entry.model for entry in newest)):
        with contextlib.suppress(DamagedError):  # It may be damaged or pruned.
            if id and _has_same_network(model := models.read(root, id), dataset, planned):
                is_usable = model.card.dataset != dataset.id and not model.card.saw_forgotten
                return model.require_whole() if is_usable else None
    return None


def _has_same_network(model: Model, dataset: Dataset, planned: Recipe) -> bool:
    return (
        all(getattr(model.card.recipe, name) == getattr(planned, name) for name in _SAME_NETWORK)
        and model.card.task == dataset.manifest.task
        and model.preprocessing.image_size == dataset.preprocessing.image_size
    )


def _find_reusable(run: Run, plan: TrainingPlan, is_chief: bool) -> Model | None:
    """Returns a stored model that was trained with the plan's key, or None.

    If only the review.* settings differ and the model kept its held-out predictions, it returns a
    copy with the new review rule, without retraining.
    """
    stored = [
        model
        for model in models.with_training_key(run.root, plan.key)
        if not model.card.teacher or models.is_whole(run.root, model.card.teacher)
    ]
    wanted = [
        thresholds.review_rule_for(
            model.card, run.settings.review, plan.dataset, model.held_out_table()
        )
        for model in stored
    ]
    for model, review in zip(stored, wanted, strict=True):
        if model.card.review == review:
            progress.say(
                f"Model {model.id} was trained on these images with these settings; reusing it."
            )
            return model
    for model, review in zip(stored, wanted, strict=True):
        if model.card.review.held_out or model.card.review.inspection:
            progress.say(f"Model {model.id} differs only in its threshold for review; copying it.")
            return _copy_with_review_rule(run, model, review, is_chief)
    return None


def _copy_with_review_rule(run: Run, model: Model, review: Review, writes: bool) -> Model:
    settings = model.card.settings | {"review": run.settings.review.model_dump(mode="json")}
    card = model.card.replace(run=run.id, review=review, settings=settings, created=now())
    copy = Model(run.root, models.new_id(card.key), card)

    def write(folder: Path) -> dict[str, int]:
        if not model.find("saved_model.pb"):
            for name in model.card.crc32c:
                (folder / name).write_bytes(storage.read(model.path(name)))
            return model.card.backbone_crc32c
        return cpu_process.with_tensorflow(_write_with_new_graph, model, copy, folder)

    return _publish(copy, write, model.seen()) if writes else copy


def _write_with_new_graph(model: Model, copy: Model, folder: Path) -> dict[str, int]:
    """Writes the copy of a model that is a SavedModel, which has the review rule in its graph."""
    with machine.importing_keras():
        from shardline.exports import keras_model
        from shardline.training import model_files

    for name in {models.HELD_OUT_FILE, models.INTEGERS_FILE} & model.card.crc32c.keys():
        (folder / name).write_bytes(storage.read(model.path(name)))
    parts = keras_model.parts(model)
    parts.description = copy.description
    return model_files.write(copy, parts, None, folder)


def _note_unused_settings(settings: Settings, resolved: Recipe) -> None:
    if settings.data.descriptions and not resolved.descriptions:
        progress.say(f"{resolved.model} knows no words, so data.descriptions is not used.")
    loop_settings = ("epochs", "learning_rate", "weight_decay", "patience")
    given = [f"train.{name}" for name in loop_settings if name in settings.train.model_fields_set]
    if given and resolved.mode == "frozen" and not recipes.is_distilled(settings, resolved):
        progress.say(f"A solved head has no use for {', '.join(given)}; train.fine_tune=true has.")


def _warm_start_parent(dataset: Dataset, planned: Recipe) -> Model | None:
    champion_model = champion.model(dataset.root, champion.current(dataset.root).model)
    if champion_model is None:
        return None
    champion_model = champion_model.teacher() or champion_model
    if champion_model.card.saw_forgotten:
        progress.say("The champion was trained on erased images, so training starts afresh.")
        return None
    if _has_same_network(champion_model, dataset, planned):
        progress.say(f"Starting from the champion, {champion_model.id}.")
        return champion_model
    progress.say(
        "The champion has another model, head, task or image size, so training starts afresh."
    )
    return None


def _as_model(
    run: Run, plan: TrainingPlan, trained: Trained, choice: Choice | None, writes: bool
) -> Model:
    dataset, mode = plan.dataset, trained.training.mode
    files = dataset.manifest.pixel_format
    card = ModelCard(
        key=plan.key,
        run=run.id,
        dataset=dataset.id,
        task=dataset.task.name,
        classes=plan.classes,
        thresholds=trained.fitted.thresholds,
        review=trained.fitted.review,
        preprocessing=dataset.preprocessing,
        only_eight_bits=files and not (files.bit_depth or dataset.preprocessing.bit_depth),
        recipe=plan.recipe,
        backbones=weights.described(run.root, plan.network_settings),
        parent=plan.parent.id if plan.parent else None,
        backbone=plan.backbone_version if mode == "frozen" else plan.key,
        features=trained.features,
        layout=trained.layout,
        trained_on_features=trained.feature_keys,
        settings=run.settings.model_dump(mode="json", include={"data", "model", "train", "review"}),
        versions=machine.versions(),
        history=trained.history,
        training=trained.training.replace(choice=choice),
        crc32c={},
        created=now(),
    )
    review = thresholds.review_rule_for(card, run.settings.review, dataset, trained.fitted.answers)
    model = Model(run.root, models.new_id(plan.key), card.replace(review=review))
    if not writes:
        return model

    def write(folder: Path) -> dict[str, int]:
        if answers := trained.fitted.answers:
            features.write_vectors(str(folder), models.HELD_OUT_FILE, *answers)
        return trained.write(model, folder)

    return _publish(model, write, _seen_images(plan, trained))


def _seen_images(plan: TrainingPlan, trained: Trained) -> pa.Table:
    """Returns the images that the model has seen, including those its parent and teacher saw."""
    tables = [
        pa.table({name: images.plain(name) for name in models.SEEN_COLUMNS})
        for images in (plan.dataset.images("train", "validation"), trained.unlabelled)
        if images is not None
    ]
    seen, distillation = pa.concat_tables(tables), trained.training.distillation
    teacher = models.read(plan.dataset.root, distillation.teacher) if distillation else None
    for other in filter(None, (plan.parent, teacher)):
        theirs = other.seen().select(models.SEEN_COLUMNS).replace_schema_metadata()
        seen = pa.concat_tables(
            [seen, theirs.filter(pc.invert(pc.is_in(theirs["id"], seen["id"])))]
        )
    return seen


def _publish(model: Model, write: Callable[[Path], dict[str, int]], seen: pa.Table) -> Model:
    """Publishes a model's folder, and returns the model with checksums in its card.

    `write` fills the folder, and returns the checksums of the backbone.
    """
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
