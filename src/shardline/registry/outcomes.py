"""Derives the outcome of a run from the records of its steps."""

import contextlib
from typing import Any, TypeVar

from shardline import storage
from shardline.base.errors import DamagedError, MissingError, ShardlineError
from shardline.records.base import Failure, Record, now
from shardline.records.evaluations import AuditResult, DriftResult
from shardline.records.runs import EvaluateResult, RunSummary, Status, StepOutcome, TrainResult
from shardline.registry import journal, models
from shardline.registry.journal import EVALUATE, PIPELINE, PROMOTE, SCAN, SHARD, TRAIN, StoredRun
from shardline.settings import Settings, parsing

Kind = TypeVar("Kind", bound=Record)

FINISHED: tuple[Status, ...] = ("promoted", "kept", "unchanged")


def summary(run: StoredRun) -> RunSummary:
    """Returns a run's status and step results. An unchanged run shows its baseline's results."""
    outcomes, damaged = _read_outcomes(run)
    results = {name: outcome.result for name, outcome in outcomes.items()}
    errors = [o.error.replace(step=name) for name, o in outcomes.items() if o.error]
    scan = results.get(SCAN.name)
    promotion = results.get(PROMOTE.name)
    command = run.request.command
    dataset, training, evaluation = (results.get(step.name) for step in (SHARD, TRAIN, EVALUATE))

    status: Status = "unfinished"
    reason = "Still running, or killed before it could say why."
    if promotion:
        status, reason = promotion.status, promotion.reason
    elif command == "run" and scan and not scan.changed and not errors:
        status, reason = "unchanged", scan.reason
        if baseline := journal.find(run.root, scan.baseline):
            training, evaluation = baseline.result(TRAIN), baseline.result(EVALUATE)
            dataset = (sharded := baseline.result(SHARD)) and sharded.replace(decoded=0)
    elif only_result := results.get(command):
        status, reason = "done", _describe_result(only_result)
    elif errors:
        status, reason = "failed", errors[0].message
    elif damaged:
        status, reason = "damaged", f"How it ended is lost with its {damaged[0]}.json."

    def with_paths(result: Kind | None) -> Kind | None:
        return result and result.with_full_paths(run.root)

    times = [run.request.time, *(outcome.time for outcome in outcomes.values())]
    return RunSummary(
        id=run.id,
        command=command,
        source=run.request.source,
        status=status,
        reason=reason,
        settings=dict(parsing.flatten(run.request.given)),
        model_name=training.name if training else _evaluated_model_name(run.root, evaluation),
        started=run.request.time,
        ended=None if status == "unfinished" else max(times),
        dataset=with_paths(dataset),
        training=with_paths(training),
        evaluation=with_paths(evaluation),
        error=errors[0] if status == "failed" else None,
        registered=(last := promotion or scan) and last.registered,
        warnings=promotion.warnings if promotion else [],
    )


def _describe_result(result: Record) -> str:
    """Returns a one-line summary of the result of a step that was run alone."""
    if isinstance(result, EvaluateResult):
        verdict = result.verdict
        passes = "" if result.source else "Passes. " if verdict.promote else "Does not pass. "
        return passes + verdict.reason
    if isinstance(result, TrainResult):
        held_out = result.out_of_fold or result.validation
        scores = f"Its validation score is {held_out.score:.1%}, and it" if held_out else "It"
        return f"{scores} was not judged in this run."
    if isinstance(result, AuditResult):
        return f"{result.likely_wrong:,} of {result.images:,} labels may be wrong."
    if isinstance(result, DriftResult):
        return result.reason
    return "Only this step was asked for."


def _evaluated_model_name(root: str, evaluation: EvaluateResult | None) -> str | None:
    with contextlib.suppress(DamagedError):  # It may have been pruned.
        return models.read(root, evaluation.model).card.recipe.model if evaluation else None
    return None


def _read_outcomes(run: StoredRun) -> tuple[dict[str, StepOutcome[Any]], list[str]]:
    """Returns the readable step outcomes by name, and the names of damaged or lost records."""

    def read(step: journal.Step[Any]) -> tuple[str, StepOutcome[Any] | DamagedError]:
        try:
            return step.name, run.read_outcome(step)
        except DamagedError as error:
            return step.name, error

    outcomes, damaged = {}, list(run.request.lost)
    for name, found in storage.overlapped(run.root, read, journal.RECORDS):
        if not isinstance(found, DamagedError):
            outcomes[name] = found
        elif not isinstance(found, MissingError) or name in run.request.recorded:
            damaged.append(name)
    return outcomes, damaged


def require_outcome(root: str, id: str, cause: str = "") -> RunSummary:
    """Returns the summary of a run that should be over. Raises if it failed or has no result.

    `cause` is the caller's explanation for a step that stopped without recording an error.
    """
    run = journal.find(root, id)
    if run is None or summary(run).status == "unfinished":
        message = _no_result_message(run, cause)
        try:
            record_failure(root, id, message)
        except OSError as error:  # That may be why the step could record nothing either.
            raise ShardlineError(message if cause else Failure.from_error(error).message) from None
        run = journal.find(root, id)
    assert run is not None
    ended = summary(run)
    if ended.error:
        raise ended.error.as_error()
    return ended


def record_failure(root: str, id: str, message: str) -> None:
    """Records a failure that no step could record, unless the run already has an outcome.

    Examples are a killed container, exhausted quota and a missing container image.
    """
    run = journal.find(root, id) or journal.start(root, "run", Settings(), id=id)
    if summary(run).status == "unfinished":
        run.record(
            PIPELINE, StepOutcome(error=Failure(kind="failure", message=message), time=now())
        )


def _no_result_message(run: StoredRun | None, cause: str) -> str:
    if run is None:
        return cause or "The pipeline ended before its first step could start."
    step = next(step for step in journal.RECORDS if run.result(step) is None)
    cause = cause or "It was stopped from outside, or killed for lack of memory."
    retry = journal.what_a_retry_does(run.request.force)
    return f"The {step.name} step ended without a result. {cause} {retry}"
