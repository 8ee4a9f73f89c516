"""Changing the champion by hand: promote a model despite the gate, or roll back."""

from shardline.errors import InputError, ShardlineError
from shardline.records import logs
from shardline.records.answers import ChampionChange
from shardline.records.history import ChampionEntry
from shardline.registry import champion, models
from shardline.settings import parsing
from shardline.steps import deploying


def promote(root: str, typed_id: str) -> ChampionChange:
    """Naming the champion itself changes nothing, but brings Vertex AI back in line with it."""
    last, id = champion.current(root), models.load(root, typed_id).id
    if id != last.model:
        _append(
            root,
            last,
            ChampionEntry(action="promote", model=id, run=None, reason="Promoted by hand."),
        )
    return _follow(root, id, last.model)


def rollback(root: str) -> ChampionChange:
    """Goes back to the champion before this one."""
    last = champion.current(root)
    earlier = [e.model for e in champion.succession(root) if e.model and e.model != last.model]
    if not earlier:
        raise InputError(f"{root} has no earlier champion to go back to.")
    if (model := models.find(root, earlier[-1])) is None:
        raise InputError(
            f"The previous champion, {earlier[-1]}, has been pruned or set aside. "
            "`shardline promote ID` names another."
        )
    model.require_whole()
    reason = f"Rolled back from {last.model}."
    _append(
        root,
        last,
        ChampionEntry(
            action="rollback", model=model.id, replaces=last.model, run=None, reason=reason
        ),
    )
    return _follow(root, model.id, last.model)


def _append(root: str, last: champion.Current, entry: ChampionEntry) -> None:
    if not logs.champions(root).append_after(last.number, entry):
        raise ShardlineError(
            "The champion changed just now. Look at `shardline status`, and try again."
        )


def _follow(root: str, model: str, previous: str | None) -> ChampionChange:
    version = None
    try:
        if deployment := deploying.stored(root):
            version = deploying.follow_champion(root, parsing.from_stored(deployment.settings))
    except ShardlineError as error:
        raise ShardlineError(
            f"{model} is now the champion, but Vertex AI does not follow it yet. {error}\n"
            f"`shardline promote {model}` tries again."
        ) from error
    return ChampionChange(champion=model, previous=previous, registered=version)
