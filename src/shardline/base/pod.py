"""Helpers for a step that Kubeflow's launcher runs in a Kubernetes pod."""

import os
import re
from pathlib import Path

SECRET_VARIABLE = "SHARDLINE_SECRET"
"""The environment variable that names the folder in which `kubeflow.secret` is mounted."""
_SECRET_KEYS = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL"),
    *("AWS_DEFAULT_REGION", "HF_TOKEN", "HF_ENDPOINT", "SHARDLINE_WEBHOOK"),
    *("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"),
)


def is_ours() -> bool:
    """Returns whether this process runs in a Kubeflow Pipelines pod."""
    return "KFP_POD_NAME" in os.environ


def workflow() -> str:
    """Returns the workflow name from this pod's name, or the empty string outside a pod.

    It is the same for every pod and retry of a run, and differs between runs.
    """
    return re.sub(r"(-(retry-)?system-container-impl)?-\d+$", "", os.getenv("KFP_POD_NAME", ""))


def take_secret() -> None:
    """Sets environment variables from the known keys of the mounted Kubernetes secret.

    The secret is mounted as files because, before KFP 2.15, a pod that asks for an absent key as a
    variable never starts.
    """
    if folder := os.environ.get(SECRET_VARIABLE):
        for key in _SECRET_KEYS:
            if (file := Path(folder, key)).is_file():
                os.environ[key] = file.read_text().strip()
        if (file := Path(folder, "key.json")).is_file():
            os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = str(file)
