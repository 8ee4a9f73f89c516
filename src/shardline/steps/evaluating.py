"""evaluate: score an exported model on the test images, and judge it against the champion."""

import time

from shardline import storage
from shardline.datasets import dataset as datasets
from shardline.datasets import shards
from shardline.errors import InputError
from shardline.evaluation import comparison, floor, gate, report
from shardline.evaluation.holdout import Holdout
from shardline.evaluation.scores import score
from shardline.imaging import budget
from shardline.records.evaluations import Decision, Verdict
from shardline.records.runs import EvaluateResult
from shardline.registry import champion, journal, models
from shardline.registry.journal import Run
from shardline.serving.saved_model import ExportedModel
from shardline.tasks.task import Answers


@journal.recorded(journal.EVALUATE)
def evaluate(
    run: Run, model_id: str | None = None, dataset_id: str | None = None
) -> EvaluateResult:
    """The newest model on the newest dataset, unless given others. It promotes nothing."""
    root, rules = run.root, run.settings.gate
    model, dataset = models.load(root, model_id), datasets.load(root, dataset_id)
    if not dataset.count("test"):
        raise InputError(
            f"Dataset {dataset.id} has no test images. Raise data.test and shard again."
        )
    if model.card.task != dataset.manifest.task:
        raise InputError(
            f"Model {model.id} is for the task {model.card.task}, and dataset {dataset.id} for "
            f"{dataset.manifest.task}. Name another with --model or --dataset."
        )
    shards.require_whole(root, dataset.shards("test"))
    holdout = Holdout(dataset, budget.in_bytes(run.settings.data.decode_memory_mb))
    current = champion.current(root)
    rival_ids = [] if current.model == model.id else [current.model, champion.best_recent(root)]
    rivals = [rival for id in rival_ids if id != model.id and (rival := champion.model(root, id))]
    subsets = [comparison.shared_classes(model, rival) for rival in rivals]

    exported, started = ExportedModel(model), time.monotonic()
    answers = score(exported, holdout, holdout.examples, subsets)
    speed = len(answers) / (time.monotonic() - started)
    task, ours = model.task, Answers(answers, model.classes)
    guessing = task.guessing(ours)
    metrics = task.metrics(ours, sorted({*dataset.classes, *model.classes}))
    metrics = metrics.replace(guessing=guessing.score)
    comparisons = []
    for number, rival in enumerate(rivals):
        fair, compared = comparison.fair_images(
            model, rival, holdout.examples, rules.exclude_similar
        )
        if fair:
            title = "Earlier best" if number else "Champion"
            theirs = score(ExportedModel(rival), holdout, fair, [subsets[number]], title)
            comparison.judge(compared, task, ours, number, Answers(theirs, rival.classes))
        comparisons.append(compared)

    if current.model == model.id:
        decision = Decision(promote=False, reason="It is the champion already.")
    elif model.id in champion.rolled_back(root):
        reason = "It was rolled back, so only `shardline promote` can restore it."
        decision = Decision(promote=False, reason=reason)
    elif rivals and rivals[0].card.task != model.card.task:
        reason = (
            f"The champion is for the task {rivals[0].card.task}, so the two cannot be compared. "
            f"`shardline promote {model.id}` replaces it."
        )
        decision = Decision(promote=False, reason=reason)
    else:
        decision = gate.decide(metrics, comparisons, rules, task)
    if decision.promote and not comparisons:
        objection, warning = floor.standing(metrics, guessing, rules)
        decision = decision.replace(warning=warning or None)
        if objection:
            cause = floor.likely_cause(model, dataset, metrics, ours)
            reason = f"{objection} {cause} gate.beat_guessing=false would let it pass."
            decision = Decision(promote=False, reason=reason)
    result = EvaluateResult(
        **dict(metrics),
        model=model.id,
        dataset=dataset.id,
        seen=len(answers.keys() & model.seen()["id"].to_pylist()),
        images_per_second=round(speed, 1),
        comparisons=[compared.summary() for compared in comparisons],
        verdict=Verdict(**dict(decision), champion=current.model, champion_entry=current.number),
        report=run.file("report.html"),
        predictions=run.file("predictions.csv"),
    )
    against = next(iter(comparisons), None)
    storage.write(run.path("predictions.csv"), report.predictions(answers, against))
    storage.write(
        run.path("report.html"), report.render(run, result, model, holdout, answers, against)
    )
    return result
