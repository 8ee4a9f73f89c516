"""The process that waits for the next step ends when none is coming, and says why it fails."""

import subprocess
import sys

import psutil

from shardline.pipelines.standby import Standby
from shardline.registry import endings, journal
from tests import helpers


def test_it_ends_with_a_pipeline_that_stops_early(root):
    others = set(psutil.Process().children())
    with Standby(str(root), "a-run"):
        (waiting,) = set(psutil.Process().children()) - others
    assert not waiting.is_running()


def test_it_ends_quietly_with_a_killed_command(root):
    script = f"""
from shardline.pipelines.standby import Standby
with Standby({str(root)!r}, "a-run"):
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


def test_a_library_that_cannot_be_imported_is_named(source, root, tmp_path):
    helpers.put(tmp_path / "broken/cv2.py", b"raise ImportError('libGL.so.1: cannot open')")
    env = {"PYTHONPATH": str(tmp_path / "broken")}
    failed = helpers.cli("run", source, "--root", root, env=env, status=1)
    (run,) = journal.every(str(root))
    for message in (failed.stderr, endings.summary(run).reason):
        assert "The shard step could not start" in message
        assert "libGL.so.1: cannot open" in message
        assert "memory" not in message
