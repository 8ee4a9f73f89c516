"""Runs the command in a fork of a process that has made the slow imports already.

It is still a process of its own, with its own signals, streams and TensorFlow devices.
"""

import multiprocessing
import os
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


def run(arguments, environment, cwd):
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = _CONTEXT.Process(target=_main, args=(arguments, environment, cwd, outputs))
        process.start()
        process.join()
        return subprocess.CompletedProcess(
            arguments, process.exitcode, *map(Path.read_text, outputs)
        )


def _main(arguments, environment, cwd, outputs):
    from shardline.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for stream, path in zip((sys.stdout, sys.stderr), outputs, strict=True):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
    sys.argv = ["shardline", *arguments]
    main()
