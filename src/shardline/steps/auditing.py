"""audit: rank the images whose labels look wrong, and find outliers and copies."""

from shardline import storage
from shardline.base.errors import InputError
from shardline.datasets import dataset as datasets
from shardline.datasets import shards
from shardline.evaluation import audit as audits
from shardline.evaluation import embeddings
from shardline.imaging import decoding
from shardline.records import logs
from shardline.records.datasets import SPLITS
from shardline.records.evaluations import AuditResult
from shardline.registry import journal, models
from shardline.registry.journal import Run
from shardline.steps import advice


@journal.recorded(journal.AUDIT)
def audit(run: Run, model_id: str | None = None, dataset_id: str | None = None) -> AuditResult:
    """Audits a dataset with a model's features, and writes the table and the report.

    The dataset and the model both default to the newest.
    """
    dataset = datasets.load(run.root, dataset_id)
    if not (model_id or logs.models(run.root).last()):
        raise InputError(
            "An audit goes by a model's features, and there is no model yet. Train one:\n  "
            + advice.command("train", "", run.root, {})
        )
    model, images = models.load(run.root, model_id), dataset.images(*SPLITS)
    model = model.teacher() or model  # A distilled model has memorised its training images.
    if len(images) < audits.FEWEST_IMAGES:
        raise InputError(
            f"An audit judges each image by the others, and needs {audits.FEWEST_IMAGES} or more. "
            f"Dataset {dataset.id} has {len(images)}."
        )
    shards.require_whole(run.root, dataset.shards())
    allowed = decoding.budget_in_bytes(run.settings.data.decode_memory_mb)
    features = embeddings.compute_pooled(model, dataset, images, allowed)
    found = audits.examine(features, model.card.training.mode == "frozen", model)
    result = audits.as_result(run, found, model)
    storage.write(storage.join(run.root, result.table), audits.as_table(found))
    storage.write(storage.join(run.root, result.report), audits.as_page(found, result, model))
    return result
