"""promote: end the run, making its model the champion if the verdict allows."""

from shardline.registry import baseline, champion, runs
from shardline.registry.runs import Run
from shardline.steps import prune
from shardline.storage.documents import Document


@runs.step
def promote(run: Run, evaluation: Document) -> Document:
    verdict, model = evaluation["verdict"], evaluation["model"]
    log, judged_against = champion.log(run.root), verdict["champion_entry"]
    if verdict["promote"]:
        entry = {"action": "promote", "model": model, "run": run.id, "reason": verdict["reason"]}
        log.append_after(judged_against, {**entry, "best": verdict["best"]})
    # Read back, so that a retry recognises the entry of its first attempt.
    following = log.at(judged_against + 1)
    promoted = following is not None and (following["model"], following["run"]) == (model, run.id)
    current = promoted or following is None

    # Also when the model is kept out: that completes what a failed night left undone.
    version = None
    if run.settings.vertex.enabled and run.settings.vertex.register_model:
        from shardline.registry import vertex

        version = vertex.follow_champion(run.root, run.settings)

    scan, shard = run.result("scan"), run.result("shard")
    # Images that vanished during the run may be back tomorrow, with the same fingerprint.
    if current and scan and "fingerprint" in scan and shard and not shard["unavailable"]:
        baseline.set_to(run.root, run.id, scan, evaluation["dataset"])
    prune.if_automatic(run)
    stale = "The champion changed while this model was being judged; the next run compares again."
    return {
        "status": "promoted" if promoted else "kept",
        "reason": verdict["reason"] if current else stale,
        "model": model,
        "registered": version,
        "champion": champion.entry(run.root)["model"],
    }
