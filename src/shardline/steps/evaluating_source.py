"""evaluate SOURCE: score a model on labelled images that are none of the root's datasets."""

import dataclasses
import tempfile

from shardline import spreadsheet, storage
from shardline.auditing import copies, embeddings
from shardline.datasets import build, findings
from shardline.datasets import dataset as datasets
from shardline.datasets import listing as listings
from shardline.datasets.dataset import Dataset
from shardline.errors import InputError, first_few
from shardline.evaluation import assessment, evidence, report
from shardline.evaluation.assessment import Assessment
from shardline.evaluation.holdout import ImageSet
from shardline.imaging import budget
from shardline.records.datasets import FULL_DEPTH
from shardline.records.evaluations import LeftOut, NextStep, Verdict
from shardline.records.runs import EvaluateResult, SourceImages
from shardline.registry import champion, journal
from shardline.registry.journal import Run
from shardline.registry.models import Model
from shardline.roots import privacy
from shardline.settings import Settings, parsing
from shardline.steps import advice, evaluating
from shardline.tasks.task import Answers

_INHERITED = ("data.rename_labels", "data.ignore_labels", "data.background")


@journal.recorded(journal.EVALUATE)
def evaluate(run: Run, model_id: str | None = None) -> EvaluateResult:
    """The champion, unless given another. The root gains only the run's record and reports."""
    model, source = champion.or_named(run.root, model_id), run.request.source
    flags = ("--model", model.id) if model_id else ()
    with (
        tempfile.TemporaryDirectory(prefix="shardline-") as scratch,
        advice.as_command("evaluate", source, run.root, run.settings, *flags),
    ):
        dataset, notes = _sharded(run, _settings_for(model, run), scratch)
        ours, left_out = _assessed(model, dataset, run.settings)
        current = champion.current(run.root)
        reason = f"It scores {ours.metrics.score:.1%} on {ours.metrics.count:,} images of {source}."
        verdict = Verdict(
            promote=False, reason=reason, champion=current.model, champion_entry=current.number
        )
        if unknown := sorted(set(dataset.classes) - set(model.classes)):
            notes.append(f"The model does not know {first_few(unknown)}, so those count as wrong.")
        counts = dataset.manifest.counts
        result = ours.result(run, verdict).replace(
            dataset="",
            source=SourceImages(path=source, counts=counts, left_out=left_out, notes=notes),
            findings=run.file("findings.csv"),
            next_steps=_if_it_has_fallen(run, ours),
        )
        report.write(run, result, ours, None)
    return result


def _settings_for(model: Model, run: Run) -> Settings:
    """Labels mean what they meant in training, and pixels are stored as they were then."""
    trained_with = journal.data_settings(run.root, model.card.dataset)
    fixed = {
        "data.image_size": model.preprocessing.image_size,
        "data.bit_depth": model.preprocessing.bit_depth or FULL_DEPTH,
        "data.multi_label": model.card.task == "multi_label",
        "beam.runner": "local",  # The shards go to a folder of this machine.
        "beam.options": [],
    }
    inherited = {key: trained_with[key] for key in _INHERITED if key in trained_with}
    return parsing.build(inherited, run.request.given, fixed)


def _sharded(run: Run, settings: Settings, scratch: str) -> tuple[Dataset, list[str]]:
    listing = listings.for_testing(run.request.source, run.root, settings.data, scratch)
    privacy.match_listing(run.root, listing.examples, listing.base)
    dataset, index, work = build.build(listing, scratch, settings, None)
    rows = findings.rows_of(findings.left_out(index))
    storage.write(run.path("findings.csv"), spreadsheet.encode(findings.COLUMNS, rows))
    return dataset, [*listing.notes, *work.notes]


def _assessed(model: Model, dataset: Dataset, settings: Settings) -> tuple[Assessment, LeftOut]:
    """Crops and mirror images show only once the model has given their features."""
    source = dataset.manifest.source
    if dataset.classes and set(dataset.classes).isdisjoint(model.classes):
        raise InputError(
            f"{source} has the labels {first_few(dataset.classes, 3)}, and model {model.id} knows "
            f"{first_few(model.classes, 3)}. If those are other spellings, set data.rename_labels."
        )
    test_set = ImageSet(dataset, budget.in_bytes(settings.data.decode_memory_mb))
    images, by_likeness = list(test_set.examples.values()), settings.gate.exclude_similar
    fair, left_out = evidence.unseen(images, [model], {} if by_likeness else None)
    if fair:
        ours = assessment.assess(model, test_set, fair, settings.data)
        if by_likeness:
            fair, left_out = evidence.unseen(images, [model], _originals(model, test_set))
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
    new = embeddings.stored(model, test_set.dataset, test_set.table)
    known = embeddings.stored(model, trained_on, trained_on.images("train", "validation"))
    rows = copies.find(new, new.rows("test"), known, known.rows("train", "validation"))
    return copies.by_id(rows, new, known)


def _if_it_has_fallen(run: Run, ours: Assessment) -> list[NextStep]:
    model = ours.model
    before = journal.last_evaluation(run.root, model.id)
    trained_on = datasets.find(run.root, model.card.dataset)
    if not (before and trained_on and ours.metrics.interval[1] < before.interval[0]):
        return []
    text = (
        f"Add these images to {trained_on.manifest.source}: it scored {before.score:.1%} on its "
        "test split, so they differ from what it learnt"
    )
    return [
        NextStep(advice=text, command=evaluating.commands_for(run, model, trained_on).run_again)
    ]
