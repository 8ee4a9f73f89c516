"""Changing the champion by hand: promote a model despite the gate, or roll back."""

from shardline import config_input, storage
from shardline.errors import InputError, ShardlineError
from shardline.registry import champion, models
from shardline.storage import documents
from shardline.storage.documents import Document


def promote(root: str, model_id: str) -> Document:
    """Naming the champion itself changes nothing, but brings Vertex AI back in line with it."""
    last = champion.entry(root)
    model = models.load(root, model_id)
    if model.id != last["model"]:
        _append(
            root,
            last,
            {"action": "promote", "model": model.id, "best": None, "reason": "Promoted by hand."},
        )
    return _follow(root, model.id, last["model"])


def rollback(root: str) -> Document:
    last = champion.entry(root)
    earlier = [
        entry["model"] for entry in champion.succession(root) if entry["model"] != last["model"]
    ]
    if not earlier:
        raise InputError(f"{root} has no earlier champion to go back to.")
    if models.find(root, earlier[-1]) is None:
        raise InputError(
            f"The previous champion, {earlier[-1]}, has been pruned. "
            "`shardline promote ID` names another."
        )
    reason = f"Rolled back from {last['model']}."
    _append(
        root,
        last,
        {"action": "rollback", "model": earlier[-1], "replaces": last["model"], "reason": reason},
    )
    return _follow(root, earlier[-1], last["model"])


def _append(root: str, last: Document, entry: Document) -> None:
    champion.model(root, entry["model"])  # Refuses one that is damaged.
    if not champion.log(root).append_after(last["number"], {**entry, "run": None}):
        raise ShardlineError(
            "The champion changed just now. Look at `shardline status`, and try again."
        )


def _follow(root: str, model: str, previous: str | None) -> Document:
    version, stored = None, documents.read_if_present(storage.join(root, champion.SETTINGS_FILE))
    if (
        stored and stored["root"] == root
    ):  # A copy of a root must not steer the original's endpoint.
        from shardline.registry import vertex

        try:
            version = vertex.follow_champion(root, config_input.build(stored["settings"]))
        except ShardlineError as error:
            raise ShardlineError(
                f"{model} is now the champion, but Vertex AI does not follow it yet. {error}\n"
                f"`shardline promote {model}` tries again."
            ) from error
    return {"champion": model, "previous": previous, "registered": version}
