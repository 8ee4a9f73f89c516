"""Runs the commands for the Python API.

Each command runs in a subprocess, so that the caller's signal handlers, streams and TensorFlow
state are left untouched. Notebooks depend on that.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from shardline import storage
from shardline.base.errors import ShardlineError
from shardline.records.base import Failure
from shardline.settings import parsing

PathLike = str | os.PathLike[str]
SettingsLike = Mapping[str, object] | PathLike | None


def call(
    name: str, source: Any, root: PathLike, settings: SettingsLike, verbose: bool, *flags: str
) -> Any:
    """Runs a command and returns its parsed `--json` output. Raises its error if it fails."""
    if isinstance(settings, str | os.PathLike):
        checked = parsing.from_command_line(os.fspath(settings), None)
    else:
        checked = parsing.build(settings or {})
    if not isinstance(source, str | os.PathLike):
        from shardline.cli import tables

        source = tables.as_file(source, storage.absolute(root))
        checked = parsing.build({"data.image_folder": os.getcwd()}, checked.changed())
    with tempfile.TemporaryDirectory(prefix="shardline-") as scratch:
        config = Path(scratch, "settings.yaml")
        given = checked.model_dump(mode="json", exclude_unset=True)
        # `model_dump` omits the webhook. Writing it is safe: only this user can read the folder.
        if webhook := checked.notify.webhook:
            given["notify"] = {"webhook": webhook}
        config.write_text(yaml.safe_dump(given))
        places = (storage.absolute(source), "--root", storage.absolute(root))
        command = [sys.executable, "-m", "shardline.cli", name, *places, "--config", str(config)]
        status, last_line = _run_subprocess(
            [*command, "--json", *flags], Path(scratch, "out"), verbose
        )
        try:
            printed = json.loads(Path(scratch, "out").read_text())
        except ValueError:
            raise ShardlineError(f"`shardline {name}` ended with {status}. {last_line}") from None
    if status:
        raise Failure.model_validate(printed["error"]).as_error()
    return printed


def _run_subprocess(command: list[str], out: Path, verbose: bool) -> tuple[int, str]:
    """Runs a command with stdout sent to `out`, and returns its exit status and last stderr line.

    The subprocess inherits `sys.path`, so that a user's model code stays importable.
    """
    path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    line = ""
    with (
        open(out, "wb") as file,
        subprocess.Popen(
            command,
            stdout=file,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            env=os.environ | {"PYTHONPATH": path},
        ) as process,
    ):
        try:
            for line in process.stderr or ():
                if verbose:
                    sys.stderr.write(line)
        except KeyboardInterrupt:
            process.send_signal(signal.SIGTERM)  # The command saves its work before it exits.
            process.communicate()
            raise
    return process.returncode, line.strip()
