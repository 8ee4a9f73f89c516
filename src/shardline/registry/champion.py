"""The champion is the last entry of one numbered, create-only log."""

from shardline.errors import ShardlineError
from shardline.registry import models
from shardline.storage import documents
from shardline.storage.documents import Document

SETTINGS_FILE = "registry/settings.json"
"""Says which Vertex AI registry and endpoint follow this root's champion, once any do."""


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


def rolled_back(root: str) -> set[str]:
    return {
        logged["replaces"] for logged in log(root).newest_first() if logged["action"] == "rollback"
    }


def best_recent(root: str) -> str | None:
    """The earlier champion that the present one fell short of, within the margin, if any.

    Each promotion hands this on until a model matches it, so small losses cannot add up.
    """
    standing = succession(root)
    return standing[-1]["best"] if standing else None


def model(root: str, id: str | None) -> models.Model | None:
    """A model that the log names. One that is missing or damaged is an error, never no champion."""
    if id is None:
        return None
    found = models.find(root, id)
    problem = "it is missing" if found is None else next((" ".join(d) for d in found.damage()), "")
    if problem:
        raise ShardlineError(
            f"Champion {id} in {root} cannot be used: {problem}.\n"
            "Restore it, or name another with `shardline promote ID`."
        )
    return found
