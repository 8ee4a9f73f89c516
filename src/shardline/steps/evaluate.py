"""evaluate: score an exported model on the test images, and judge it against the champion."""

from dataclasses import asdict

from shardline import pages, storage
from shardline.data import dataset as datasets
from shardline.data import shards
from shardline.errors import InputError
from shardline.evaluation import gate, metrics
from shardline.evaluation.holdout import Holdout
from shardline.evaluation.scores import score
from shardline.evaluation.served import Served
from shardline.registry import champion, models, runs
from shardline.registry.runs import Run
from shardline.storage.documents import Document


@runs.step
def evaluate(run: Run, model_id: str | None = None, dataset_id: str | None = None) -> Document:
    model = models.load(run.root, model_id)
    dataset = datasets.load(run.root, dataset_id)
    if not dataset.count("test"):
        raise InputError(
            f"Dataset {dataset.id} has no test images. Raise data.test and shard again."
        )
    shards.require_whole(run.root, dataset.shards("test"))
    holdout = Holdout(dataset)
    entry = champion.entry(run.root)
    holder = champion.model(run.root, entry)
    subsets = [gate.shared_classes(model, holder)] if holder else []
    answers = score(Served(model), holdout, holdout.entries, subsets)
    verdict = gate.decide(model, answers, holder, holdout)
    result = {
        "model": model.id,
        "dataset": dataset.id,
        **metrics.compute(list(answers.values()), sorted({*dataset.classes, *model.classes})),
        "verdict": {
            **asdict(verdict),
            "champion": entry["model"],
            "champion_entry": entry["number"],
        },
        "report": run.file("report.html"),
    }
    storage.write(run.path("report.html"), pages.render("evaluation.html", result=result))
    return result
