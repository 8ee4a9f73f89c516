"""Renders the page that describes a model to an auditor: its data, its scores and its limits."""

from shardline.base import pages
from shardline.datasets import dataset as datasets
from shardline.evaluation import weaknesses
from shardline.records.runs import EvaluateResult
from shardline.registry import journal
from shardline.registry.models import Model
from shardline.settings import catalog

FILE = "model-card.html"


def render(model: Model, result: EvaluateResult) -> bytes:
    """Returns the page for a model and its evaluation. It holds no image and no file name."""
    run, dataset = (
        journal.find(model.root, model.card.run),
        datasets.find(model.root, result.dataset),
    )
    return pages.render(
        "model_card.html",
        model=model,
        result=result,
        dataset=dataset,
        sharded=run and run.result(journal.SHARD),
        licences=catalog.LICENCES,
        weaknesses=weaknesses.lines(result),
    )
