"""promote: end the run, making its model the champion if the verdict allows."""

from shardline.records import logs
from shardline.records.history import ChampionEntry
from shardline.records.runs import EvaluateResult, PromoteResult
from shardline.registry import baseline, champion, journal, models
from shardline.registry.journal import Run
from shardline.steps import deploying, pruning


@journal.recorded(journal.PROMOTE)
def promote(run: Run, evaluation: EvaluateResult) -> PromoteResult:
    """A verdict counts only against the champion that it was made against."""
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

    # Also when the model is kept out: that completes what a failed night left undone.
    is_deployed = deploying.is_wanted(run.settings)
    version = deploying.follow_champion(run.root, run.settings) if is_deployed else None
    if is_current:
        baseline.set_to(run)
    stale = "The champion changed while this model was being judged; the next run compares again."
    return PromoteResult(
        status="promoted" if promoted else "kept",
        reason=verdict.reason if is_current else stale,
        model=model,
        registered=version,
        champion=champion.current(run.root).model,
        warnings=[*filter(None, [verdict.warning]), *pruning.prune_if_automatic(run)],
    )
