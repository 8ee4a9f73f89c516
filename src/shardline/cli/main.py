"""The entry point, which does the set-up that must come before the slow imports."""

import os
import platform
import sys

from shardline.base import machine

_FLAGS_WITHOUT_LOCAL_STEPS = ("--on", "--dry-run", "--help")


def main() -> None:
    """Runs the command, and exits with its status."""
    if platform.system() == "Windows":
        sys.exit("Shardline does not run on Windows itself; install it in WSL (`wsl --install`).")
    machine.let_blas_threads_sleep()
    machine.collect_garbage_rarely()
    # Looking for plugins reads the metadata of every installed package, at each start.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    if sys.argv[1:2] == ["run"] and not any(
        word.startswith(_FLAGS_WITHOUT_LOCAL_STEPS) for word in sys.argv
    ):
        from shardline.pipelines import step_process

        step_process.start_ahead()
    with machine.importing():
        machine.import_arrow_without_pandas()
        from shardline.cli import commands

    sys.exit(commands.execute())
