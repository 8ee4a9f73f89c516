"""evaluate: score an exported model on the test images, and judge it against the champion."""

from shardline.auditing import audit as audits
from shardline.auditing import embeddings
from shardline.datasets import dataset as datasets
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.errors import InputError
from shardline.evaluation import assessment, next_steps, report
from shardline.evaluation.contest import Contest
from shardline.evaluation.holdout import ImageSet
from shardline.imaging import budget
from shardline.records.datasets import SPLITS
from shardline.records.runs import EvaluateResult
from shardline.registry import journal, models
from shardline.registry.journal import Run
from shardline.registry.models import Model
from shardline.settings import differences, parsing
from shardline.steps import advice


@journal.recorded(journal.EVALUATE)
def evaluate(
    run: Run, model_id: str | None = None, dataset_id: str | None = None
) -> EvaluateResult:
    """The newest model on the newest dataset, unless given others. It promotes nothing."""
    model, dataset = models.load(run.root, model_id), datasets.load(run.root, dataset_id)
    _require_testable(model, dataset)
    test_set = ImageSet(dataset, budget.in_bytes(run.settings.data.decode_memory_mb))
    contest = Contest(model, run.settings)
    ours = assessment.assess(model, test_set, test_set.examples, run.settings.data)
    audit = _audit(model, dataset)
    comparisons = contest.compare(ours, audit.originals() if audit else {})
    found, commands = audit.summary() if audit else None, commands_for(run, model, dataset)
    result = ours.result(run, contest.verdict(ours, comparisons)).replace(
        comparisons=[compared.summary() for compared in comparisons[:1]],
        other_comparisons=[compared.summary() for compared in comparisons[1:]],
        audit=found,
        next_steps=next_steps.of(model, dataset, ours.metrics, found, commands),
    )
    report.write(run, result, ours, next(iter(comparisons), None))
    return result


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
    """By the features at hand, so that it costs no pass through the model."""
    known = embeddings.stored(model, dataset, dataset.images(*SPLITS))
    if len(known.rows("train")) < audits.FEWEST_IMAGES:
        return None
    shards.require_whole(dataset.root, dataset.shards("train") + dataset.shards("validation"))
    return audits.of(known, model.card.training.mode == "frozen")


def commands_for(run: Run, model: Model, dataset: Dataset) -> next_steps.Commands:
    """With the settings that made this model and this dataset."""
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
        advice.command("run", dataset.manifest.source, root, given),
        trying,
    )
