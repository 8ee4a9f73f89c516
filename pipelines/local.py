"""Runs the compiled pipeline on this machine, with `kfp.local`."""

import contextlib
import io
import logging
import os
import warnings
from pathlib import Path
from typing import Any

from shardline.base import machine
from shardline.pipelines.request import Request
from shardline.pipelines.step_process import AS_KFP_SETS, StepProcess
from shardline.records.runs import RunSummary
from shardline.registry import outcomes


def run(request: Request, scratch: Path) -> RunSummary:
    """Runs the pipeline on this machine, and returns the run's summary.

    The steps run in a child process, so that this process can report it if they are killed.
    """
    with StepProcess(request.root, request.run_id) as process:
        with machine.importing():  # Meanwhile the steps' process makes its own imports.
            _import_kfp_without_its_client()
            from kfp.local import SubprocessRunner, subprocess_task_handler

        own = subprocess_task_handler.run_local_subprocess
        subprocess_task_handler.run_local_subprocess = process.run
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # KFP prints a rule after each task.
                _execute(SubprocessRunner(use_venv=False), request, scratch)
        finally:
            subprocess_task_handler.run_local_subprocess = own
        return outcomes.require_outcome(request.root, request.run_id, process.cause_of_death)


def _import_kfp_without_its_client() -> None:
    """Imports KFP as a step does, without its client, whose Kubernetes import takes 0.3 s."""
    os.environ.update(AS_KFP_SETS)
    try:
        import kfp  # noqa: F401
    finally:
        for name in AS_KFP_SETS:
            del os.environ[name]


def run_with(runner: Any, request: Request, scratch: Path) -> RunSummary:
    """Runs the pipeline with a `kfp.local` runner, and returns the run's summary.

    The summary comes from what the steps recorded, never from KFP's own report of success.
    """
    _execute(runner, request, scratch)
    return outcomes.require_outcome(request.root, request.run_id)


def _execute(runner: Any, request: Request, scratch: Path) -> None:
    from kfp import components, local

    from shardline.pipelines import dag

    spec = str(scratch / "pipeline.yaml")
    dag.write(dag.build(dag.Platform(request.settings)), spec)
    local.init(runner, pipeline_root=str(scratch))
    warnings.filterwarnings("ignore", "You may be attemping to run a task that uses custom")
    pipeline = components.load_component_from_file(spec)
    logging.disable(logging.INFO)  # KFP would describe each task's every output.
    try:
        with contextlib.suppress(RuntimeError):  # A failed step's record says why.
            pipeline(**request.parameters())
    finally:
        logging.disable(logging.NOTSET)
