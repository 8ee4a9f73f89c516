"""Submits the pipeline to a cluster's Kubeflow Pipelines, and follows it."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kfp.client
import kfp_server_api
import urllib3
import yaml
from google.api_core.retry import Retry

from shardline.base.errors import InputError, ShardlineError, first_line
from shardline.pipelines import dag
from shardline.pipelines.kubeflow import spec
from shardline.pipelines.request import Request, State, Submission, poll_until_ended
from shardline.records.runs import RunSummary
from shardline.registry import journal, outcomes
from shardline.settings.schema import Kubeflow

TOKEN_VARIABLE = "SHARDLINE_KUBEFLOW_TOKEN"
FAILURES = (kfp_server_api.ApiException, urllib3.exceptions.HTTPError)

OLDEST, _KNOWS_RETRY_POLICY = (2, 4), (2, 18)

_ENDED = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")
_RETRY = Retry(
    lambda error: isinstance(error, FAILURES) and getattr(error, "status", 500) >= 500,
    initial=0.5,
    timeout=300,
)


def client(settings: Kubeflow) -> Any:
    """Returns a KFP client for `kubeflow.host`.

    The host is required, because without one KFP's client would search for a cluster itself.
    """
    if not settings.host:
        raise InputError(
            "Set kubeflow.host to the address of Kubeflow Pipelines. After `kubectl port-forward "
            "-n kubeflow svc/ml-pipeline-ui 8080:80` that is http://localhost:8080."
        )
    # A token in a file is read for each request, since whoever put it there renews it.
    has_token_file = os.environ.get(kfp.client.KF_PIPELINES_SA_TOKEN_ENV)
    return kfp.client.Client(
        settings.host,
        existing_token=os.environ.get(TOKEN_VARIABLE),
        credentials=kfp.client.ServiceAccountTokenVolumeCredentials() if has_token_file else None,
        ssl_ca_cert=os.environ.get("SSL_CERT_FILE"),
    )


def version(api: Any) -> tuple[int, ...]:
    """Returns the server's (major, minor) version, or () if unknown. Raises if it is too old."""
    # The client's own type for this answer leaves the version out.
    reply = api._healthz_api.healthz_service_get_healthz(_preload_content=False)
    tag = json.loads(reply.data).get("tag_name", "")
    match = re.fullmatch(r"v?(\d+)\.(\d+)\.\d+.*", tag)
    found = tuple(map(int, match.groups())) if match else ()
    if found and found < OLDEST:
        raise InputError(
            f"Kubeflow Pipelines {tag} is too old: it refuses the way that volumes and secrets are "
            f"named now.\nUpgrade to {'.'.join(map(str, OLDEST))} or later, as in Kubeflow 1.10."
        )
    return found


def experiment(api: Any, settings: Kubeflow) -> str:
    """Returns the id of the experiment named `kubeflow.name`, and creates it if need be."""
    return str(api.create_experiment(settings.name, namespace=settings.namespace).experiment_id)


def link(settings: Kubeflow, page: str, id: str) -> str:
    """Returns the URL of a run's or a recurring run's page."""
    return f"{settings.host.rstrip('/')}/#/{page}/details/{id}"


@contextlib.contextmanager
def compile_to_file(request: Request, api: Any = None) -> Iterator[str]:
    """Compiles the pipeline to a temporary file, and yields its path.

    KFP's client takes a spec only from a file. With `api`, the spec suits that server's version.
    """
    is_recent = api is not None and version(api) >= _KNOWS_RETRY_POLICY
    with tempfile.TemporaryDirectory(prefix="shardline-") as scratch:
        dag.write(spec.build(request, is_recent), path := f"{scratch}/pipeline.yaml")
        yield path


@contextlib.contextmanager
def explaining_errors(settings: Kubeflow) -> Iterator[None]:
    """Turns the client library's errors into `ShardlineError`s that say what to check."""
    try:
        yield
    except kfp_server_api.ApiException as error:
        hint = ""
        if error.status in (401, 403):
            hint = f"\nCheck kubeflow.namespace, and put a token in {TOKEN_VARIABLE}."
        elif "namespace" in str(error.body).lower() and not settings.namespace:
            hint = "\nSet kubeflow.namespace."
        answer = " ".join(str(error.body or error.reason).split())[:400]
        raise ShardlineError(f"Kubeflow answered {error.status}: {answer}{hint}") from error
    except (urllib3.exceptions.HTTPError, TimeoutError) as error:
        cause = first_line(getattr(error, "reason", None) or error)
        hint = "\nPut the path of its authority's certificate in SSL_CERT_FILE."
        raise ShardlineError(
            f"Nothing answers as Kubeflow Pipelines at kubeflow.host={settings.host}: {cause}"
            + (hint if "CERTIFICATE_VERIFY_FAILED" in cause else "")
        ) from error


def submit(request: Request, dry_run: bool) -> Submission:
    """Creates the run, and does not wait for it."""
    settings = request.settings.kubeflow
    if dry_run:
        with compile_to_file(request) as path:
            documents = list(yaml.safe_load_all(Path(path).read_text()))
        sent = {"display_name": request.run_id, "parameters": request.parameters()}
        return Submission(status="dry-run", id=request.run_id, request=sent | {"spec": documents})
    request = spec.validate(request)  # Before the server is asked for its version.
    with explaining_errors(settings), compile_to_file(request, api := client(settings)) as path:
        run = api.run_pipeline(
            experiment(api, settings),
            request.run_id,
            path,
            request.parameters(),
            service_account=settings.service_account or None,
        )
    page = link(settings, "runs", run.run_id)
    return Submission(status="submitted", id=request.run_id, job=run.run_id, console=page)


def follow(request: Request, job: str) -> RunSummary | None:
    """Waits for a run to end, reporting each step's state, and returns the run's summary.

    Returns None if the run succeeded, but its root cannot be read from this machine.
    """

    def poll() -> State:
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

    with explaining_errors(request.settings.kubeflow):
        api = client(request.settings.kubeflow)
        ended = poll_until_ended(poll)
    if _can_read_run(request):
        outcomes.record_failure(request.root, request.run_id, ended.failure)
        return outcomes.require_outcome(request.root, request.run_id)
    if ended.outcome != "SUCCEEDED":
        raise ShardlineError(f"{ended.failure}\n{link(request.settings.kubeflow, 'runs', job)}")
    return None


def _can_read_run(request: Request) -> bool:
    """Returns whether the run's record can be read from this machine.

    A cluster's volume is rarely mounted here, and a bucket may be open only to the cluster.
    """
    with contextlib.suppress(OSError):
        return journal.find(request.root, request.run_id) is not None
    return False
