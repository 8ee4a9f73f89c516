"""Submits the pipeline to a cluster, and follows it."""

import contextlib
from pathlib import Path

import yaml
from google.api_core.retry import Retry

from shardline.errors import ShardlineError
from shardline.pipelines.kubeflow import cluster
from shardline.pipelines.request import Request
from shardline.pipelines.submission import State, Submission, until_ended
from shardline.records.runs import RunSummary
from shardline.registry import endings, journal

_ENDED = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")
_RETRY = Retry(
    lambda error: isinstance(error, cluster.FAILURES) and getattr(error, "status", 500) >= 500,
    initial=0.5,
    timeout=300,
)


def submit(request: Request, dry_run: bool) -> Submission:
    """Creates the run, and does not wait for it."""
    settings = request.settings.kubeflow
    with cluster.compiled(request) as path:
        if dry_run:
            sent = {"display_name": request.run_id, "parameters": request.parameters()}
            documents = list(yaml.safe_load_all(Path(path).read_text()))
            return Submission(
                status="dry-run", id=request.run_id, request=sent | {"spec": documents}
            )
        with cluster.explaining_errors(settings):
            api = cluster.client(settings)
            run = api.run_pipeline(
                cluster.experiment(api, settings),
                request.run_id,
                path,
                request.parameters(),
                service_account=settings.service_account or None,
            )
    page = cluster.link(settings, "runs", run.run_id)
    return Submission(status="submitted", id=request.run_id, job=run.run_id, console=page)


def follow(request: Request, job: str) -> RunSummary | None:
    """Until the run ends. None if it succeeded in a root that cannot be read from here."""

    def look() -> State:
        run = _RETRY(api.get_run)(job)
        details = (run.run_details and run.run_details.task_details) or ()
        tasks = [task for task in details if task.display_name in journal.STEPS]
        return State(
            run.state if run.state in _ENDED else "",
            run.error.message if run.error else "",
            {task.display_name: task.state for task in tasks if task.state},
            {
                task.display_name: task.error.message if task.error else "its log has the cause."
                for task in tasks
                if task.state == "FAILED"
            },
        )

    with cluster.explaining_errors(request.settings.kubeflow):
        api = cluster.client(request.settings.kubeflow)
        ended = until_ended(look)
    if _is_in_reach(request):
        endings.record_failure(request.root, request.run_id, ended.failure)
        return endings.require_ending(request.root, request.run_id)
    if ended.ending != "SUCCEEDED":
        raise ShardlineError(
            f"{ended.failure}\n{cluster.link(request.settings.kubeflow, 'runs', job)}"
        )
    return None


def _is_in_reach(request: Request) -> bool:
    """A volume is rarely mounted here, and a bucket may be open only to the cluster."""
    with contextlib.suppress(OSError):
        return journal.find(request.root, request.run_id) is not None
    return False
