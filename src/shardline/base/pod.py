"""What a step must know when Kubeflow's launcher runs it in a pod."""

import os
import re
from pathlib import Path

SECRET_VARIABLE = "SHARDLINE_SECRET"
"""Names the folder in which `kubeflow.secret` is mounted."""
_SECRET_KEYS = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL"),
    *("AWS_DEFAULT_REGION", "HF_TOKEN", "HF_ENDPOINT", "SHARDLINE_WEBHOOK"),
    *("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"),
)


def is_ours() -> bool:
    """Whether this process runs in one."""
    return "KFP_POD_NAME" in os.environ


def workflow() -> str:
    """The same for each pod and retry of a run, and for no other run. Empty outside a pod."""
    return re.sub(r"(-(retry-)?system-container-impl)?-\d+$", "", os.getenv("KFP_POD_NAME", ""))


def take_secret() -> None:
    """Its keys become variables. Before 2.15, a pod that asks for an absent key never starts."""
    if folder := os.environ.get(SECRET_VARIABLE):
        for key in _SECRET_KEYS:
            if (file := Path(folder, key)).is_file():
                os.environ[key] = file.read_text().strip()
        if (file := Path(folder, "key.json")).is_file():
            os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = str(file)
