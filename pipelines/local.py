"""Runs the compiled pipeline on this machine, with `kfp.local`."""

import contextlib
import shlex
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kfp
from kfp import local

from shardline.pipelines import dag
from shardline.pipelines.request import Request
from shardline.records.runs import RunSummary
from shardline.registry import endings


def run(request: Request, scratch: Path, runner: Any = None) -> RunSummary:
    """The result comes from what the steps recorded, never from KFP's word that all went well."""
    spec = str(scratch / "pipeline.yaml")
    dag.write(dag.build(dag.Platform(request.settings)), spec)
    local.init(runner or local.SubprocessRunner(use_venv=False), pipeline_root=str(scratch))
    warnings.filterwarnings("ignore", "You may be attemping to run a task that uses custom")
    pipeline = kfp.components.load_component_from_file(spec)
    with _quoted_python(), contextlib.suppress(RuntimeError):  # A failed step's record says why.
        pipeline(**request.parameters())
    return endings.require_ending(request.root, request.run_id)


@contextlib.contextmanager
def _quoted_python() -> Iterator[None]:
    """KFP pastes `sys.executable` into a shell command, where a space in it would break."""
    python = sys.executable
    sys.executable = shlex.quote(python)
    try:
        yield
    finally:
        sys.executable = python
