"""Reports a run's outcome in the root's index, to a webhook and to MLflow.

None of these can fail the run.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial

from shardline import storage
from shardline.base import progress
from shardline.base.errors import InputError, ShardlineError, first_line, require_extra
from shardline.records.runs import RunSummary
from shardline.registry import champion, history, journal, outcomes
from shardline.settings import Settings, parsing, schema
from shardline.steps import notifying, tracking

VARIABLE = "SHARDLINE_WEBHOOK"
"""The variable that is read if `notify.webhook` is unset. `kubeflow.secret` can supply it."""


def require_usable(settings: Settings) -> None:
    """Raises, before a local run starts, if the webhook is invalid or MLflow is not installed."""
    _webhook_url(settings)
    if settings.tracking.mlflow:
        require_extra("mlflow")


def _webhook_url(settings: Settings) -> str:
    """Returns the webhook's URL, or "" if there is none. It is secret: keep it out of messages."""
    given = settings.notify.webhook or os.environ.get(VARIABLE, "")
    if given and not schema.is_secret(given):
        try:
            given = storage.read(given).decode("utf-8-sig", "replace").strip() or "nothing"
        except OSError as error:
            raise InputError(f"notify.webhook: cannot read {given}: {error.strerror}.") from None
    if given:
        notifying.require_valid(given)
    return given


@contextlib.contextmanager
def announce_on_exit(root: str, run_id: str, settings: Settings | None = None) -> Iterator[None]:
    """Announces the run's outcome on leaving the block, if the run has ended by then.

    Only runs of the whole pipeline are announced. `settings` defaults to the run's own.
    """
    failure = ""
    try:
        yield
    except BaseException as error:
        failure = first_line(error)
        raise
    finally:
        with _warn_on_error("The run could not be announced"), storage.snapshot(root):
            announce(root, run_id, settings, failure)


def announce(root: str, run_id: str, settings: Settings | None = None, failure: str = "") -> None:
    """Sends a pipeline run's outcome to the webhook and to MLflow, once per outcome.

    `failure` is the reason to send to the webhook if the run could not record an outcome itself.
    """
    run = None
    with contextlib.suppress(OSError):  # An unreachable root is worth reporting too.
        run = journal.find(root, run_id) if run_id else None
    if run and run.request.command != "run":
        return
    ended = outcomes.summary(run) if run else None
    if ended and ended.status != "unfinished":
        with _warn_on_error("The list of runs was not updated"):
            history.update_index(root, run_id)
    settings = settings or parsing.from_stored(run.request.given if run else {})
    address = _webhook_url(settings)
    if not run or not ended or ended.status == "unfinished":
        if address and failure:
            _notify(address, root, run_id, "failed", failure)
        return

    if address:
        fields = _result_fields(root, ended)
        tell = partial(_notify, address, root, run_id, ended.status, ended.reason, **fields)
        _announce_once(run.path(f"told-webhook-{ended.status}"), "The webhook", tell)
    if server := settings.tracking.mlflow:
        name = settings.vertex.name
        _announce_once(
            run.path(f"told-mlflow-{ended.status}"),
            "MLflow",
            lambda: tracking.log(server, name, run, ended),
        )


def _announce_once(marker: str, whom: str, tell: Callable[[], None]) -> None:
    """Calls `tell` unless the marker file exists, and then creates that file. Failures only warn.

    Otherwise both the step that ends a run and the command that started it would announce it.
    """
    with _warn_on_error(f"{whom} was not told"):
        if not storage.exists(marker):
            tell()
            with contextlib.suppress(OSError):
                storage.write(marker, b"")


@contextlib.contextmanager
def _warn_on_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - This must not change the run's outcome.
        warning = f"{what}: {first_line(error)}"
        if progress.VARIABLE in os.environ:
            progress.say(warning)
        else:  # The command's display has closed.
            print(warning, file=sys.stderr)


def _notify(address: str, root: str, run: str, status: str, reason: str, **more: object) -> None:
    fields = {"root": root, "run": run, "status": status, "reason": reason} | more
    notifying.send(address, f"Shardline in {root}: {status}. {reason}", fields)


def _result_fields(root: str, ended: RunSummary) -> dict[str, object]:
    figures: dict[str, object] = {}
    if result := ended.evaluation:
        figures = result.model_dump(include={"model", "accuracy", "report"})
        figures |= {"score": result.headline, "needs_person": result.verdict.needs_person}
    with contextlib.suppress(ShardlineError):  # A damaged root may be why the run failed.
        figures["champion"] = champion.current(root).model
    return figures
