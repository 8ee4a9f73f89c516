"""The champion is the last entry of one numbered, create-only log."""

from shardline.errors import ShardlineError
from shardline.registry import models
from shardline.storage import documents
from shardline.storage.documents import Document


def log(root: str) -> documents.Log:
    return documents.Log(root, "champion")


def entry(root: str) -> Document:
    """The last entry. Before the first promotion its number is 0 and its model None."""
    return log(root).last() or {"number": 0, "model": None}


def succession(root: str) -> list[Document]:
    """The promotions that no rollback has undone, the champion's last."""
    standing: list[Document] = []
    for logged in reversed(list(log(root).newest_first())):
        if logged["action"] == "promote":
            standing.append(logged)
        else:
            standing = [earlier for earlier in standing if earlier["model"] != logged["replaces"]]
    return standing


def model(root: str, entry: Document) -> models.Model | None:
    if entry["model"] is None:
        return None
    found = models.find(root, entry["model"])
    if found is None:
        raise ShardlineError(
            f"The champion, {entry['model']}, is missing from {root}/models. Restore it, or name "
            "another with `shardline promote ID`."
        )
    return found
