"""A `python` command that starts with TensorFlow, Beam and KFP already imported.

Those imports take longer than most tests' work. So a server makes them once, and forks for each
command. The fork gets the command's arguments, environment, folder and open files, and is a process
of its own, with its own signals and TensorFlow devices. Its `sys.executable` is this command too,
so the pipeline's steps start as quickly.

A test of what is imported, or of which process is whose parent, needs `sys.executable` instead.
"""

import contextlib
import importlib
import json
import os
import signal
import socket
import sys
import threading

_FOLDER_VARIABLE = "SHARDLINE_TEST_PYTHON"
_PRELOADED = {
    "python3": (
        *("shardline.cli.commands", "shardline.steps.evaluating", "shardline.steps.sharding"),
        *("shardline.steps.training", "shardline.training.student_trainer", "keras_hub"),
        *("shardline.datasets.beam_job", "kfp.local", "kfp.dsl.executor_main"),
    ),
    "python3-for-serving": ("shardline.cli.commands", "shardline.serving.server"),
}
"""By the command's name. `component_api` is not here, as it reads a pod's secret when imported."""
_READ_WHILE_IMPORTING = ("HF_", "CUDA_", "JAX_", "PYTHONPROFILEIMPORTTIME")
"""A command that changes a variable with one of these prefixes gets an ordinary new process."""


def python(name="python3"):
    """Returns the path of the command, or of the variant that has not imported TensorFlow."""
    return os.path.join(os.environ[_FOLDER_VARIABLE], name)


def first_on_path():
    """Returns a `PATH` on which `python3` is the command."""
    folders = os.environ[_FOLDER_VARIABLE], os.path.dirname(sys.executable), os.environ["PATH"]
    return os.pathsep.join(folders)


@contextlib.contextmanager
def servers():
    """Runs the servers for this process and for those that it starts, such as pytest's workers."""
    import shlex
    import subprocess
    import tempfile

    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with contextlib.ExitStack() as stack:
        os.environ[_FOLDER_VARIABLE] = stack.enter_context(tempfile.TemporaryDirectory())
        for name in _PRELOADED:
            address = f"{python(name)}.socket"
            client = [sys.executable, "-IS", __file__, address, _import_time_variables()]
            with open(python(name), "w") as script:
                script.write(f'#!/bin/sh\nexec {shlex.join(client)} "$@"\n')
            os.chmod(python(name), 0o755)
            with socket.create_server(address, family=socket.AF_UNIX) as listener:
                code = f"import {__name__} as forked; forked._serve({name!r}, {listener.fileno()})"
                command = [sys.executable, "-c", code]
                process = subprocess.Popen(command, pass_fds=[listener.fileno()], **quiet)
            stack.enter_context(process)
            stack.callback(process.kill)
        yield


def _import_time_variables():
    return str(
        sorted(pair for pair in os.environ.items() if pair[0].startswith(_READ_WHILE_IMPORTING))
    )


def _client(address, servers_variables, *arguments):
    """Has the server run a command line, passes signals on to it, and ends as it does."""
    if _import_time_variables() != servers_variables:
        os.execv(sys.executable, [sys.executable, *arguments])
    files = [n for n in map(int, os.listdir("/dev/fd")) if os.path.exists(f"/dev/fd/{n}")]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"\0"], files)
        request = [arguments, dict(os.environ), os.getcwd(), files]
        connection.sendall(json.dumps(request).encode() + b"\n")
        replies = connection.makefile()
        pid = int(replies.readline())
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda received, _: os.kill(pid, received))
        status = int(replies.readline())
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _serve(name, descriptor):
    import gc

    from shardline.base import machine

    machine.collect_garbage_rarely()
    listener = socket.socket(fileno=descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    while True:
        connection, _ = listener.accept()
        for module in _PRELOADED[name]:  # Only now, since many tests start no process.
            importlib.import_module(module)
        gc.freeze()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        if not os.fork():
            try:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _supervise(connection)
            finally:
                os._exit(0)
        connection.close()


def _supervise(connection):
    """Runs one command in a child, reports its exit status, and kills it if the client is gone."""
    received = socket.recv_fds(connection, 1, 200)[1]
    arguments, environment, folder, numbers = json.loads(connection.makefile().readline())
    if not (pid := os.fork()):
        connection.close()
        _adopt(environment, folder, dict(zip(numbers, received, strict=True)))
        os._exit(_run(arguments))
    for file in received:
        os.close(file)

    def kill_with_client():
        with contextlib.suppress(OSError):
            connection.recv(1)
        os.kill(pid, signal.SIGKILL)

    connection.sendall(b"%d\n" % pid)
    threading.Thread(target=kill_with_client, daemon=True).start()
    connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _adopt(environment, folder, files):
    """Gives this process the client's variables, folder, import path and file descriptors."""
    import fcntl
    import multiprocessing
    import tempfile

    moved = {n: fcntl.fcntl(file, fcntl.F_DUPFD, max(files) + 1) for n, file in files.items()}
    for file in files.values():
        os.close(file)
    for number, file in moved.items():
        os.dup2(file, number)
        os.close(file)
    sys.stdin, sys.stdout = open(0, closefd=False), open(1, "w", closefd=False)  # noqa: SIM115
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path[:1] = [folder, *environment["PYTHONPATH"].split(os.pathsep)]
    sys.executable, tempfile.tempdir = python(), None
    multiprocessing.set_executable(python())


def _run(arguments):
    """Runs `-m MODULE ...` or `-c CODE ...` as Python would, and returns the exit status."""
    import atexit
    import runpy

    flag, target, *rest = arguments[arguments[0] == "-B" :]
    sys.orig_argv, sys.argv, status = [sys.executable, *arguments], [flag, *rest], 0
    sys.modules.pop("sitecustomize", None)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("sitecustomize")
    try:
        if flag == "-m":
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            exec(target, {"__name__": "__main__"})
    except SystemExit as ended:
        status = ended.code or 0
        if isinstance(status, str):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:  # noqa: BLE001 - Python prints it too.
        sys.excepthook(*sys.exc_info())
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    return status


if __name__ == "__main__":
    _client(*sys.argv[1:])
