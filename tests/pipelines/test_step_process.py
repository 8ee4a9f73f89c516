"""The steps' process: which steps share it, when it ends, and how it fails."""

import inspect
import json
import signal
import subprocess
import sys
from importlib import metadata

import psutil
import pytest

from shardline.pipelines.step_process import StepProcess
from shardline.registry import journal, outcomes
from tests import helpers


def test_it_ends_with_a_pipeline_that_stops_early(root):
    others = set(psutil.Process().children())
    with StepProcess(str(root), "a-run"):
        (waiting,) = set(psutil.Process().children()) - others
    assert not waiting.is_running()


def test_it_ends_quietly_with_a_killed_command(root):
    script = f"""
from shardline.pipelines.step_process import StepProcess
with StepProcess({str(root)!r}, "a-run"):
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


def test_one_that_was_started_ahead_gets_the_later_variables_and_streams(root, tmp_path):
    text = "def scan():\n    import os\n    print(os.getpid(), os.environ['LATER'])"
    given = json.dumps({"outputs": {"outputFile": str(tmp_path / "output.json")}})
    command = ["sh", "-ec", "", text, "--executor_input", given, "--function_to_execute", "scan"]
    script = f"""
import os, psutil
from shardline.pipelines import step_process
step_process.start_ahead()
print(psutil.Process().children()[0].pid, flush=True)
os.environ["LATER"] = "seen"
os.dup2(os.open({str(tmp_path / "log")!r}, os.O_WRONLY | os.O_CREAT), 1)
with step_process.StepProcess({str(root)!r}, "a-run") as process:
    process.run({command!r})
"""
    pid = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    assert (tmp_path / "log").read_text() == f"{pid} seen\n"


def test_a_library_that_cannot_be_imported_is_named(source, root, tmp_path):
    helpers.put(tmp_path / "broken/cv2.py", b"raise ImportError('libGL.so.1: cannot open')")
    env = {"PYTHONPATH": str(tmp_path / "broken")}
    failed = helpers.cli("run", source, "--root", root, env=env, status=1, python=sys.executable)
    (run,) = journal.all_runs(str(root))
    for message in (failed.stderr, outcomes.summary(run).reason):
        assert "The shard step could not start" in message
        assert "libGL.so.1: cannot open" in message
        assert "memory" not in message


def test_steps_share_a_process_until_one_loads_a_framework_or_fails(root, tmp_path):
    def execute(body=""):
        text = f"""
def scan():
    import os, sys
    print(os.getpid(), file=open({str(tmp_path / "pids")!r}, "a"), flush=True)
    {body}
"""
        given = json.dumps({"outputs": {"outputFile": str(tmp_path / "output.json")}})
        arguments = ["--executor_input", given, "--function_to_execute", "scan"]
        return process.run(["sh", "-ec", "", text, *arguments])

    with StepProcess(str(root), "a-run") as process:
        bodies = ["", "sys.modules['tensorflow'] = os", "", "os.kill(os.getpid(), 9)"]
        assert list(map(execute, bodies)) == [0, 0, 0, -9]
    first, second, third, fourth = (tmp_path / "pids").read_text().split()
    assert first == second != third == fourth


def test_kfp_s_runner_still_calls_the_one_function_that_is_replaced(tmp_path, monkeypatch):
    """KFP has no hook for how a step's process starts, so its version is pinned."""
    from kfp import local
    from kfp.local import subprocess_task_handler

    from shardline import components

    own = inspect.signature(subprocess_task_handler.run_local_subprocess)
    assert list(own.parameters) == list(inspect.signature(StepProcess.run).parameters)[1:]
    calls = []

    def refuse(full_command, env_vars):
        calls.append((full_command, env_vars))
        return 1

    monkeypatch.setattr(subprocess_task_handler, "run_local_subprocess", refuse)
    monkeypatch.setattr(local.config.LocalExecutionConfig, "instance", None)
    local.init(local.SubprocessRunner(use_venv=False), pipeline_root=str(tmp_path))
    with pytest.raises(RuntimeError, match="FAILURE"):
        components.scan(source="photos", root="root")
    (((shell, flags, script, text, *arguments), variables),) = calls
    assert [shell, flags] == ["sh", "-ec"]
    assert "_KFP_RUNTIME=true" in script
    assert "-m kfp.dsl.executor_main" in script
    assert "ephemeral_component.py" in script
    assert "def scan(" in text
    assert arguments[::2] == ["--executor_input", "--function_to_execute"]
    assert not variables
    assert "kfp==2.18.2" in metadata.requires("shardline")


@pytest.mark.parametrize(("number", "blames_memory"), [(15, False), (9, True)])
def test_a_step_that_a_signal_ends_is_reported_by_that_signal(source, root, number, blames_memory):
    code = f"import os\ndef build(num_classes, image_size):\n    os.kill(os.getpid(), {number})\n"
    helpers.put(source.parent / "dying.py", code.encode())
    flags = helpers.flags(helpers.SMALL | {"model.name": "dying:build"})
    failed = helpers.cli("run", source, "--root", root, *flags, status=1, cwd=source.parent)
    assert signal.Signals(number).name in failed.stderr
    assert ("memory" in failed.stderr) == blames_memory
