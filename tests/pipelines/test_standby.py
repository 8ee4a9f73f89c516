"""The process that waits for the next step must end when no step is coming."""

import subprocess
import sys

import psutil

from shardline.pipelines.standby import Standby
from tests import helpers


def test_it_ends_with_a_pipeline_that_stops_early():
    others = set(psutil.Process().children())
    with Standby():
        (waiting,) = set(psutil.Process().children()) - others
    assert not waiting.is_running()


def test_it_ends_quietly_with_a_killed_command():
    script = """
from shardline.pipelines.standby import Standby
with Standby():
    print(flush=True)
    input()
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as command:
        command.stdout.readline()
        (waiting,) = psutil.Process(command.pid).children()
        command.kill()
        assert helpers.still_running([waiting]) == []
        assert command.stderr.read() == b""
