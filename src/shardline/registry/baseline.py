"""What the last finished pipeline run was given, so that a run with nothing new can be skipped."""

from shardline.storage import documents
from shardline.storage.documents import Document


def last(root: str) -> Document | None:
    return documents.Log(root, "baseline").last()


def set_to(root: str, run: str, scan: Document, dataset: str) -> None:
    entry = {
        "run": run,
        "dataset": dataset,
        **{key: scan[key] for key in ("fingerprint", "listing")},
    }
    documents.Log(root, "baseline").append(entry)
