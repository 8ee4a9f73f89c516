"""How runs ended, as put together from what their steps recorded."""

from shardline.config import Settings
from shardline.errors import InputError, ShardlineError
from shardline.registry import runs
from shardline.registry.runs import Run
from shardline.storage.documents import Document

FINISHED = ("promoted", "kept", "unchanged")

_SECTIONS = {"dataset": "shard", "training": "train", "evaluation": "evaluate"}


def summary(run: Run) -> Document:
    """The run's status, and the results of its steps. An unchanged run shows its baseline's."""
    outcomes = {step: run.outcome(step) for step in (*runs.STEPS, "pipeline")}
    results = {step: outcome.get("result") for step, outcome in outcomes.items()}
    errors = [{"step": step, **o["error"]} for step, o in outcomes.items() if "error" in o]
    status, reason = "unfinished", "Still running, or killed before it could say why."
    if verdict := results["promote"]:
        status, reason = verdict["status"], verdict["reason"]
    elif run.command == "run" and (scan := results["scan"]) and not scan["changed"]:
        status, reason = "unchanged", scan["reason"]
        if baseline := runs.find(run.root, scan["baseline"]):
            results = {step: baseline.result(step) for step in _SECTIONS.values()}
            results["shard"] = results["shard"] and {**results["shard"], "decoded": 0}
    elif results.get(run.command):
        status, reason = "done", f"Only the {run.command} step was asked for."
    elif errors:
        status, reason = "failed", errors[0]["message"]
    return {
        "id": run.id,
        "command": run.command,
        "source": run.source,
        "status": status,
        "reason": reason,
        "started": run.started,
        "ended": None
        if status == "unfinished"
        else max(outcome["time"] for outcome in outcomes.values() if outcome),
        **{
            name: (result := results[step]) and runs.with_full_paths(run.root, result)
            for name, step in _SECTIONS.items()
        },
        "error": errors[0] if status == "failed" else None,
    }


def require_ending(root: str, id: str) -> Document:
    """The summary of a run that should be over. One that failed, or has no result, raises."""
    run = runs.find(root, id)
    if run is None:
        raise ShardlineError("The pipeline ended before its first step could start.")
    ended = summary(run)
    if ended["status"] == "unfinished":
        record_failure(root, id, _died(run))
        ended = summary(run)
    if error := ended["error"]:
        raise (InputError if error["kind"] == "input" else ShardlineError)(error["message"])
    return ended


def record_failure(root: str, id: str, message: str) -> None:
    """For a failure that no step could record: a killed container, no quota, a missing image."""
    run = runs.find(root, id) or runs.start(root, "run", Settings(), id=id)
    if summary(run)["status"] == "unfinished":
        run.record("pipeline", {"error": {"kind": "failure", "message": message}})


def _died(run: Run) -> str:
    step = next(step for step in runs.STEPS if run.result(step) is None)
    return (
        f"The {step} step ended without a result. It may have been killed for lack of memory; "
        "the same command carries on from there."
    )
