"""Runs the compiled pipeline on this machine, with `kfp.local`."""

import contextlib
import shlex
import sys
import tempfile
import warnings
from collections.abc import Iterator

import kfp
from kfp import local

from shardline.config import Settings
from shardline.pipelines import dag
from shardline.registry import history
from shardline.storage.documents import Document


def run(source: str, root: str, settings: Settings, run_id: str, force: bool = False) -> Document:
    """The result comes from what the steps recorded, never from KFP's word that all went well."""
    with tempfile.TemporaryDirectory(prefix="shardline-kfp-") as scratch, _quoted_python():
        spec = f"{scratch}/pipeline.yaml"
        dag.write(dag.build(settings), spec)
        local.init(local.SubprocessRunner(use_venv=False), pipeline_root=scratch)
        warnings.filterwarnings("ignore", "You may be attemping to run a task that uses custom")
        pipeline = kfp.components.load_component_from_file(spec)
        with contextlib.suppress(RuntimeError):  # A step failed; its record says why.
            pipeline(source=source, root=root, run_id=run_id, force=force)
    return history.require_ending(root, run_id)


@contextlib.contextmanager
def _quoted_python() -> Iterator[None]:
    """KFP pastes `sys.executable` into a shell command, where a space in it would break."""
    python = sys.executable
    sys.executable = shlex.quote(python)
    try:
        yield
    finally:
        sys.executable = python
