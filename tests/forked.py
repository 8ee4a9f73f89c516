"""Runs the command, or another module, in a fork of a process that has made the slow imports.

It is still a process of its own, with its own signals, streams and TensorFlow devices.
"""

import contextlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("shardline.cli.commands", "shardline.steps.evaluating", "shardline.steps.sharding"),
        *("shardline.training.trainer", "keras_hub", "kfp", __name__),
    ]
)


@contextlib.contextmanager
def started(module, arguments, environment, cwd):
    """Starts `python -m module`, and yields a function that waits for it and returns its result."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = _CONTEXT.Process(
            target=_main, args=(module, arguments, environment, cwd, outputs)
        )
        process.start()

        def result(timeout=None):
            process.join(timeout)
            printed = map(Path.read_text, outputs)
            return subprocess.CompletedProcess(arguments, process.exitcode, *printed)

        try:
            yield result
        finally:
            process.kill()


def run(arguments, environment, cwd):
    with started("shardline.cli", arguments, environment, cwd) as result:
        return result()


def _main(module, arguments, environment, cwd, outputs):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for stream, path in zip((sys.stdout, sys.stderr), outputs, strict=True):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")
