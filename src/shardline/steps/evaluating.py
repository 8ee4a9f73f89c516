"""evaluate: score a model on the test images and judge it, or score it on another source."""

import contextlib
import dataclasses
import tempfile
from concurrent.futures import ThreadPoolExecutor

from shardline import storage
from shardline.base import spreadsheet
from shardline.base.errors import DamagedError, InputError, first_few
from shardline.datasets import build, findings, shards
from shardline.datasets import dataset as datasets
from shardline.datasets import listing as listings
from shardline.datasets.dataset import Dataset
from shardline.evaluation import (
    assessment,
    comparison,
    copies,
    costs,
    embeddings,
    model_card,
    next_steps,
    report,
    weaknesses,
)
from shardline.evaluation import audit as audits
from shardline.evaluation.assessment import Assessment, ImageSet
from shardline.evaluation.promotion_check import PromotionCheck
from shardline.records.datasets import FULL_DEPTH, SPLITS
from shardline.records.evaluations import CurvePoint, LeftOut, NextStep, Verdict
from shardline.records.runs import EvaluateResult, Measured, SourceImages
from shardline.registry import champion, journal, models
from shardline.registry.journal import Run
from shardline.registry.models import Model
from shardline.serving import loading
from shardline.settings import Settings, differences, parsing
from shardline.steps import advice
from shardline.tasks import inspection
from shardline.tasks.answers import Answers

_INHERITED = ("data.rename_labels", "data.ignore_labels", "data.background")


@journal.recorded(journal.EVALUATE)
def evaluate(
    run: Run, model_id: str | None = None, dataset_id: str | None = None
) -> EvaluateResult:
    """Scores a model on a dataset's test split, runs the promotion check, and writes the report.

    The model and the dataset both default to the newest. It promotes nothing.
    """
    with storage.snapshot(run.root):
        model, dataset = models.load(run.root, model_id), datasets.load(run.root, dataset_id)
        _require_testable(model, dataset)
        return _evaluate(run, model, dataset)


def _evaluate(run: Run, model: Model, dataset: Dataset) -> EvaluateResult:
    test_set = ImageSet(dataset, run.settings)
    _loaded = loading.for_model(model)  # Holding this keeps the backbone from being reloaded.
    check = PromotionCheck(model, run.settings)
    ours = assessment.assess(model, test_set, test_set.examples, run.settings.data)
    teacher = model.teacher()
    sizes = _measure_teacher_and_student(teacher, ours) if teacher else None
    with ThreadPoolExecutor(1) as background:  # The audit leaves a core idle.
        drawn = background.submit(report.drawn_mistakes, ours)
        audit = _audit(teacher or model, dataset)
    comparisons = check.compare(ours, audit.originals() if audit else {})
    found, commands = audit.summary() if audit else None, commands_for(run, model, dataset)
    served = check.compare_in_production(ours)
    verdict = check.verdict(ours, comparisons, served)
    result = ours.result(run, verdict).replace(
        comparisons=[compared.summary() for compared in comparisons[:1]],
        other_comparisons=[compared.summary() for compared in comparisons[1:]],
        production=[compared.summary for compared in served],
        teacher_and_student=sizes,
        audit=found,
        model_card=run.file(model_card.FILE),
        next_steps=next_steps.suggest(
            model, dataset, ours.metrics, found, commands, bool(verdict.warning)
        ),
    )
    copied = audits.copies_in_test(audit) if audit else []
    report.write(run, result, ours, next(iter(comparisons), None), drawn.result(), served, copied)
    return result


def _measure_teacher_and_student(teacher: Model, ours: Assessment) -> tuple[Measured, Measured]:
    tested = ours.test_set
    theirs = assessment.assess(teacher, tested, tested.examples, tested.settings.data)
    return _measure(theirs), _measure(ours)


def _measure(assessed: Assessment) -> Measured:
    model = assessed.model
    return Measured(
        model=model.id,
        name=model.card.recipe.model,
        headline=assessed.metrics.headline,
        accuracy=assessed.metrics.accuracy,
        size_bytes=costs.size_bytes(model),
        latency_ms=costs.latency_ms(model),
    )


def _require_testable(model: Model, dataset: Dataset) -> None:
    if not dataset.count("test"):
        raise InputError(
            f"Dataset {dataset.id} has no test images. Raise data.test and shard again."
        )
    if model.card.task != dataset.manifest.task:
        raise InputError(
            f"Model {model.id} is for the task {model.card.task}, and dataset {dataset.id} for "
            f"{dataset.manifest.task}. Name another with --model or --dataset."
        )
    shards.require_whole(dataset.root, dataset.shards("test"))


def _audit(model: Model, dataset: Dataset) -> audits.Audit | None:
    """Audits the dataset from stored features only, so that it costs no forward pass.

    Returns None if too few training images have stored features.
    """
    known = embeddings.read_pooled(model, dataset, dataset.images(*SPLITS))
    if len(known.rows("train")) < audits.FEWEST_IMAGES:
        return None
    shards.require_whole(dataset.root, dataset.shards("train") + dataset.shards("validation"))
    return audits.examine(known, model.card.training.mode == "frozen", model, _last_curve(model))


def _last_curve(model: Model) -> list[CurvePoint]:
    """Returns the champion's learning curve if it came from the same backbone's features, or []."""
    root, id = model.root, champion.current(model.root).model
    if id is None:
        return []
    with contextlib.suppress(DamagedError):  # The champion's teacher may be missing.
        card = models.read(root, id).card
        audited, trained_in = models.read(root, card.teacher or id), journal.find(root, card.run)
        result = trained_in.result(journal.EVALUATE) if trained_in else None
        if result and result.audit and embeddings.key_of(audited) == embeddings.key_of(model):
            return result.audit.learning_curve
    return []


def commands_for(run: Run, model: Model, dataset: Dataset) -> next_steps.Commands:
    """Returns the commands that reports suggest, with the settings of this model and dataset."""
    root = run.root
    trained_with = dict(parsing.flatten(parsing.from_stored(model.card.settings).changed()))
    if run.request.command == "run":
        given, chosen = dict(parsing.flatten(run.settings.changed())), []
    else:
        given = trained_with | journal.data_settings(root, dataset.id)
        chosen = ["--model", model.id, "--dataset", dataset.id]

    def trying(key: str, values: str) -> str:
        unwanted = [key, *differences.OF_HARDWARE]
        if key == "model.name":
            unwanted.append("model.weights")
        kept = {k: v for k, v in trained_with.items() if not k.startswith(("data.", *unwanted))}
        return advice.command("compare", "", root, kept, "--try", f"{key}={values}")

    return next_steps.Commands(
        advice.command("audit", "", root, {}, *chosen),
        lambda changed: advice.command("run", dataset.manifest.source, root, given | changed),
        trying,
        advice.command("review", "NEW_IMAGES", root, {}),
    )


@journal.recorded(journal.EVALUATE)
def evaluate_source(run: Run, model_id: str | None = None) -> EvaluateResult:
    """Scores a model, by default the champion, on the labelled images of the run's source.

    The images are sharded into a temporary folder. Only the run's record and reports are stored.
    """
    model, source = champion.named_or_champion(run.root, model_id), run.request.source
    flags = ("--model", model.id) if model_id else ()
    with (
        tempfile.TemporaryDirectory(prefix="shardline-") as scratch,
        advice.suggesting_command("evaluate", source, run.root, run.settings, *flags),
    ):
        dataset, notes = _shard_source(run, _settings_for(model, run), scratch)
        ours, left_out = _assess_unseen(model, dataset, run.settings)
        current = champion.current(run.root)
        reason = (
            f"Its {model.task.headline_name} is {ours.metrics.headline:.1%} on "
            f"{ours.metrics.count:,} images of {source}."
        )
        if counted := weaknesses.escapes_and_rejects(ours.metrics):
            reason = f"Among the images of {source}, {counted}."
        verdict = Verdict(
            promote=False, reason=reason, champion=current.model, champion_entry=current.number
        )
        unknown = sorted(set(dataset.classes) - set(model.classes))
        if unknown and ours.metrics.names_classes:
            notes.append(f"The model does not know {first_few(unknown)}, so those count as wrong.")
        counts = dataset.manifest.counts
        result = ours.result(run, verdict).replace(
            dataset="",
            source=SourceImages(path=source, counts=counts, left_out=left_out, notes=notes),
            findings=run.file("findings.csv"),
            next_steps=_advice_if_score_dropped(run, ours),
        )
        report.write(run, result, ours, None, report.drawn_mistakes(ours))
    return result


def _settings_for(model: Model, run: Run) -> Settings:
    """Returns settings that map labels and store pixels as the model's training dataset did."""
    trained_with = journal.data_settings(run.root, model.card.dataset)
    fixed = {
        "data.image_size": model.preprocessing.image_size,
        "data.bit_depth": model.preprocessing.bit_depth or FULL_DEPTH,
        "data.multi_label": model.task.is_multi_label,
        "beam.runner": "local",  # The shards go to a folder of this machine.
        "beam.options": [],
    }
    inherited = {key: trained_with[key] for key in _INHERITED if key in trained_with}
    return parsing.build(inherited, run.request.given, fixed)


def _shard_source(run: Run, settings: Settings, scratch: str) -> tuple[Dataset, list[str]]:
    listing = listings.for_testing(
        run.request.source, run.root, settings.data, scratch, settings.review.normal
    )
    listings.match_privacy(run.root, listing.examples, listing.base)
    dataset, index, work = build.build(listing, scratch, settings, None)
    rows = findings.rows_of(findings.left_out(index))
    storage.write(run.path("findings.csv"), spreadsheet.encode(findings.COLUMNS, rows))
    return dataset, [*listing.notes, *work.notes]


def _assess_unseen(
    model: Model, dataset: Dataset, settings: Settings
) -> tuple[Assessment, LeftOut]:
    """Scores the model on the images that it has not seen, and counts those left out.

    It filters twice, because cropped or mirrored copies of training images can be found only after
    the model has computed their features.
    """
    source = dataset.manifest.source
    are_defects = model.card.review.inspection and not inspection.plainly_normal(dataset.classes)
    if dataset.classes and set(dataset.classes).isdisjoint(model.classes) and not are_defects:
        raise InputError(
            f"{source} has the labels {first_few(dataset.classes, 3)}, and model {model.id} knows "
            f"{first_few(model.classes, 3)}. If those are other spellings, set data.rename_labels."
        )
    test_set = ImageSet(dataset, Settings(data=settings.data))  # Remote workers cannot read it.
    images, exclude_similar_images = list(test_set.examples.values()), settings.gate.exclude_similar
    fair, left_out = comparison.unseen(images, [model], {} if exclude_similar_images else None)
    if fair:
        ours = assessment.assess(model, test_set, fair, settings.data)
        if exclude_similar_images:
            fair, left_out = comparison.unseen(images, [model], _originals(model, test_set))
    if not fair:
        raise InputError(
            f"Model {model.id} was trained or validated on all {len(images):,} images of {source}, "
            "or on copies of them, so a score would say nothing. Give it new images."
        )
    answers = Answers({id: ours.answers.by_id[id] for id in fair}, model.classes)
    return dataclasses.replace(ours, answers=answers), left_out


def _originals(model: Model, test_set: ImageSet) -> dict[str, str]:
    trained_on = datasets.find(model.root, model.card.dataset)
    if trained_on is None:
        return {}
    new = embeddings.read_pooled(model, test_set.dataset, test_set.table)
    known = embeddings.read_pooled(model, trained_on, trained_on.images("train", "validation"))
    rows = copies.find(new, new.rows("test"), known, known.rows("train", "validation"))
    return copies.by_id(rows, new, known)


def _advice_if_score_dropped(run: Run, ours: Assessment) -> list[NextStep]:
    model = ours.model
    before = journal.last_evaluation(run.root, model.id)
    trained_on = datasets.find(run.root, model.card.dataset)
    if not (before and trained_on and ours.metrics.interval[1] < before.interval[0]):
        return []
    text = (
        f"Add these images to {trained_on.manifest.source}: its {model.task.score_name} was "
        f"{before.score:.1%} on its test split, so they differ from what it learnt"
    )
    return [NextStep(advice=text, command=commands_for(run, model, trained_on).run_with({}))]
