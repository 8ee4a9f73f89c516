"""promote: change the champion, on a run's verdict or by hand, and have Vertex AI follow it."""

from shardline.base import machine
from shardline.base.errors import InputError, ShardlineError, require_extra
from shardline.datasets import dataset as datasets
from shardline.recipes import recipe as recipes
from shardline.records import keys, logs, store
from shardline.records.answers import ChampionChange
from shardline.records.logs import DEPLOYMENT_FILE, BaselineEntry, Basis, ChampionEntry, Deployment
from shardline.records.models import Hardware
from shardline.records.runs import EvaluateResult, PromoteResult
from shardline.registry import champion, history, journal, models
from shardline.registry.journal import Run, StoredRun
from shardline.settings import Settings, parsing
from shardline.steps import maintaining


@journal.recorded(journal.PROMOTE)
def promote(run: Run, evaluation: EvaluateResult) -> PromoteResult:
    """Makes the evaluated model the champion if its verdict allows, and ends the run.

    If the champion has changed since the verdict was made, the model is not promoted.
    """
    verdict, model = evaluation.verdict, evaluation.model
    log, judged_against = logs.champions(run.root), verdict.champion_entry
    if verdict.promote:
        models.read(run.root, model).require_whole()
        log.append_after(judged_against, ChampionEntry.from_verdict(verdict, model, run.id))
    # Read back, so that a retry recognises the entry of its first attempt.
    following = log.read(judged_against + 1) if log.length() > judged_against else None
    promoted = isinstance(following, ChampionEntry) and (following.model, following.run) == (
        model,
        run.id,
    )
    is_current = promoted or following is None

    # Sync Vertex AI even if the model is not promoted, to finish what a failed run left undone.
    is_deployed = _is_deployed(run.settings)
    version = follow_champion(run.root, run.settings) if is_deployed else None
    if is_current:
        _set_baseline(run)
    stale = "The champion changed while this model was being judged; the next run compares again."
    return PromoteResult(
        status="promoted" if promoted else "kept",
        reason=verdict.reason if is_current else stale,
        model=model,
        registered=version,
        champion=champion.current(run.root).model,
        warnings=[*filter(None, [verdict.warning]), *maintaining.prune_if_automatic(run)],
    )


def promote_by_hand(root: str, typed_id: str, reason: str = "", who: str = "") -> ChampionChange:
    """Makes a model the champion regardless of the gate, and updates Vertex AI if it is in use.

    Naming the current champion adds no log entry, but still brings Vertex AI back in sync.
    """
    last, id = champion.current(root), models.load(root, typed_id).id
    if id != last.model:
        _append_manual_entry(
            root,
            last,
            ChampionEntry(
                action="promote", model=id, run=None, reason=reason or "Promoted by hand."
            ),
            who,
        )
    return _sync_deployment(root, id, last.model)


def rollback(root: str, reason: str = "", who: str = "") -> ChampionChange:
    """Makes the previous champion the champion again, and updates Vertex AI if it is in use."""
    last = champion.current(root)
    others = (e.model for e in champion.in_force(root) if e.model and e.model != last.model)
    if not (earlier := next(others, None)):
        raise InputError(f"{root} has no earlier champion to go back to.")
    if (model := models.find(root, earlier)) is None:
        raise InputError(
            f"The previous champion, {earlier}, has been pruned or set aside. "
            "`shardline promote ID` names another."
        )
    model.require_whole()
    reason = f"Rolled back from {last.model}. {reason}".strip()
    _append_manual_entry(
        root,
        last,
        ChampionEntry(
            action="rollback", model=model.id, replaces=last.model, run=None, reason=reason
        ),
        who,
    )
    return _sync_deployment(root, model.id, last.model)


def _append_manual_entry(root: str, last: champion.Current, entry: ChampionEntry, who: str) -> None:
    if not logs.champions(root).append_after(last.number, entry.replace(who=who or machine.user())):
        raise ShardlineError(
            "The champion changed just now. Look at `shardline status`, and try again."
        )
    history.update_index(root)


def _sync_deployment(root: str, model: str, previous: str | None) -> ChampionChange:
    version = None
    try:
        if deployment := _stored_deployment(root):
            version = follow_champion(root, parsing.from_stored(deployment.settings))
    except ShardlineError as error:
        raise ShardlineError(
            f"{model} is now the champion, but Vertex AI does not follow it yet. {error}\n"
            f"`shardline promote {model}` tries again."
        ) from error
    return ChampionChange(champion=model, previous=previous, registered=version)


def _is_deployed(settings: Settings) -> bool:
    """Returns whether the settings ask a run to update the Vertex AI Model Registry."""
    return settings.vertex.enabled and settings.vertex.register_model


def _stored_deployment(root: str) -> Deployment | None:
    """Returns the root's deployment record, or None if it has none.

    A copy of a root also gets None, because it must not change the original's endpoint.
    """
    deployment = store.read_if_present(root, DEPLOYMENT_FILE, Deployment)
    return deployment if deployment and deployment.root == root else None


def sync_vertex_if_stale(root: str, settings: Settings) -> str | None:
    """Calls `follow_champion` if deployment is enabled and Vertex AI is not yet up to date.

    Returns the registered version, or None if there was nothing to do.
    """
    if not _is_deployed(settings):
        return None
    last = _stored_deployment(root)
    wanted = keys.of_deployment(settings, champion.current(root).model)
    return None if last and last.done == wanted else follow_champion(root, settings)


def follow_champion(root: str, settings: Settings) -> str | None:
    """Makes the champion the default version in the Model Registry, and serves it on any endpoint.

    Returns the resource name of that version, or None if there is no champion.
    """
    require_extra("vertex")
    from shardline.cloud import vertex
    from shardline.cloud.deployment import Endpoint, ModelRegistry, Version
    from shardline.steps import exporting

    cloud = {key: value for key, value in settings.changed().items() if key in ("vertex", "images")}
    deployment = Deployment(root=root, settings=cloud)
    store.write(root, DEPLOYMENT_FILE, deployment, backup=True)
    with vertex.explaining_errors():
        while model := champion.model(root, (current := champion.current(root)).model):
            evaluation = journal.last_evaluation(root, model.id)
            if not model.is_unpacked:  # Vertex AI copies one folder.
                exporting.unpack(model)
            described = Version(
                root, model.id, model.card.dataset, model.path("saved_model"), evaluation
            )
            version = ModelRegistry(settings).make_default(described)
            if settings.vertex.endpoint:
                Endpoint(settings.vertex).serve(version)
            if champion.current(root) == current:  # Otherwise repeat for the new champion.
                done = keys.of_deployment(settings, model.id)
                store.write(root, DEPLOYMENT_FILE, deployment.replace(done=done), backup=True)
                return version
    return None


def _set_baseline(run: StoredRun) -> None:
    """Records a run as the baseline that later scans compare with, to tell if anything changed.

    The run must have scanned, sharded and trained. The caller checks that its verdict is current.
    """
    scan, shard = run.result(journal.SCAN), run.result(journal.SHARD)
    outcome = run.result(journal.TRAIN) or run.result(journal.EVALUATE)
    if not (scan and scan.fingerprint and scan.listing and scan.hardware and shard):
        return
    # Images that vanished during the run may be back tomorrow, with the same fingerprint.
    if shard.unavailable or not (outcome and outcome.model and run.request.settings):
        return
    card = models.read(run.root, outcome.model).card
    if card.teacher:  # A distilled model's recipe follows from its teacher's.
        card = models.read(run.root, card.teacher).card
    basis = Basis(
        settings=dict(parsing.flatten(run.request.settings)),
        preprocessing=card.preprocessing,
        recipe=card.recipe,
        train_images=shard.splits["train"],
        is_uneven=recipes.has_uneven_classes(datasets.read(run.root, shard.id)),
        trained_on=Hardware(kind=card.training.accelerator, replicas=card.training.replicas),
        expected_hardware=scan.hardware,
    )
    entry = BaselineEntry(
        run=run.id,
        dataset=shard.id,
        listing=scan.listing,
        fingerprint=scan.fingerprint,
        model=outcome.model,
        basis=basis,
    )
    logs.baselines(run.root).append(entry)
