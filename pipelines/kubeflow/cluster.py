"""The client of a cluster's Kubeflow Pipelines, and its errors in plain words."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import kfp
import kfp_server_api
import urllib3

from shardline.errors import InputError, ShardlineError, first_line
from shardline.pipelines import dag
from shardline.pipelines.kubeflow import spec
from shardline.pipelines.request import Request
from shardline.settings.schema import Kubeflow

TOKEN_VARIABLE = "SHARDLINE_KUBEFLOW_TOKEN"
FAILURES = (kfp_server_api.ApiException, urllib3.exceptions.HTTPError)


def client(settings: Kubeflow) -> Any:
    """Only for a host that the user named: without one, KFP's client would go looking."""
    if not settings.host:
        raise InputError(
            "Set kubeflow.host to the address of Kubeflow Pipelines. After `kubectl port-forward "
            "-n kubeflow svc/ml-pipeline-ui 8080:80` that is http://localhost:8080."
        )
    return kfp.Client(settings.host, existing_token=os.environ.get(TOKEN_VARIABLE))


def experiment(api: Any, settings: Kubeflow) -> str:
    """The id of the one that is named `kubeflow.name`, which is made if need be."""
    return str(api.create_experiment(settings.name, namespace=settings.namespace).experiment_id)


def link(settings: Kubeflow, page: str, id: str) -> str:
    """To the page of a run or a recurring run."""
    return f"{settings.host.rstrip('/')}/#/{page}/details/{id}"


@contextlib.contextmanager
def compiled(request: Request) -> Iterator[str]:
    """The path of its spec, which KFP's client takes only from a file."""
    with tempfile.TemporaryDirectory(prefix="shardline-") as scratch:
        dag.write(spec.build(request), path := f"{scratch}/pipeline.yaml")
        yield path


@contextlib.contextmanager
def explaining_errors(settings: Kubeflow) -> Iterator[None]:
    """Turns the client library's errors into ours."""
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
        raise ShardlineError(
            f"Nothing answers as Kubeflow Pipelines at kubeflow.host={settings.host}: "
            f"{first_line(getattr(error, 'reason', None) or error)}"
        ) from error
