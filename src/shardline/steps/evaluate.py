"""evaluate: score an exported model on the test images, and judge it against the champion."""

import time
from dataclasses import asdict

from shardline import storage
from shardline.data import dataset as datasets
from shardline.data import shards
from shardline.errors import InputError
from shardline.evaluation import comparison, gate, metrics, report
from shardline.evaluation.holdout import Holdout
from shardline.evaluation.scores import score
from shardline.evaluation.served import Served
from shardline.registry import champion, models, runs
from shardline.registry.runs import Run
from shardline.storage.documents import Document


@runs.step
def evaluate(run: Run, model_id: str | None = None, dataset_id: str | None = None) -> Document:
    root, rules = run.root, run.settings.gate
    model, dataset = models.load(root, model_id), datasets.load(root, dataset_id)
    if not dataset.count("test"):
        raise InputError(
            f"Dataset {dataset.id} has no test images. Raise data.test and shard again."
        )
    shards.require_whole(root, dataset.shards("test"))
    holdout, entry = Holdout(dataset), champion.entry(root)
    rival_ids = [] if entry["model"] == model.id else [entry["model"], champion.best_recent(root)]
    rivals = [rival for id in rival_ids if id != model.id and (rival := champion.model(root, id))]
    subsets = [comparison.shared_classes(model, rival) for rival in rivals]

    served, started = Served(model), time.monotonic()
    answers = score(served, holdout, holdout.entries, subsets)
    speed = len(answers) / (time.monotonic() - started)
    figures = metrics.compute(list(answers.values()), sorted({*dataset.classes, *model.classes}))
    comparisons = []
    for number, rival in enumerate(rivals):
        fair, compared = comparison.fair_images(
            model, rival, holdout.entries, rules.exclude_similar
        )
        if fair:
            title = "Earlier best" if number else "Champion"
            theirs = score(Served(rival), holdout, fair, [subsets[number]], title)
            comparison.tally(compared, answers, theirs, number)
        comparisons.append(compared)

    if entry["model"] == model.id:
        verdict = gate.Verdict(False, "It is the champion already.")
    elif model.id in champion.rolled_back(root):
        verdict = gate.Verdict(
            False, "It was rolled back, so only `shardline promote` can restore it."
        )
    else:
        verdict = gate.decide(figures, comparisons, rules)
    result = {
        "model": model.id,
        "dataset": dataset.id,
        **figures,
        "seen": sum(image.id in answers for image in model.seen()),
        "images_per_second": round(speed, 1),
        "comparisons": [compared.summary() for compared in comparisons],
        "verdict": {
            **asdict(verdict),
            "champion": entry["model"],
            "champion_entry": entry["number"],
        },
        "report": run.file("report.html"),
        "predictions": run.file("predictions.csv"),
    }
    against = next(iter(comparisons), None)
    storage.write(run.path("predictions.csv"), report.predictions(answers, against))
    storage.write(
        run.path("report.html"), report.render(run, result, model, holdout, answers, against)
    )
    return result
