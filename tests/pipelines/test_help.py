"""What `--help` shows must work when it is typed."""

import re
import shlex
import subprocess
import sys

import pytest
import typer

from shardline.cli.commands import app
from shardline.settings import parsing

MAIN = typer.main.get_command(app)
COMMANDS = {name: c for name, c in MAIN.commands.items() if name != "schedule"} | {
    f"schedule {name}": c for name, c in MAIN.commands["schedule"].commands.items()
}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_examples_that_parse_and_settings_that_exist(name):
    command = COMMANDS[name]
    text = command.get_help(command.make_context(name, [], resilient_parsing=True))
    examples = re.findall(r"^    shardline (.*)", text, re.MULTILINE)
    assert examples[0].startswith(name)
    for example in examples:
        named = next(other for other in COMMANDS if f"{example} ".startswith(f"{other} "))
        COMMANDS[named].make_context(named, shlex.split(example.removeprefix(named)))
    settings = re.findall(r"\b(?:data|model|train|gate|retention)\.\w+=[^\s,]*\w", text)
    parsing.from_command_line(None, settings)
    assert [parameter.name for parameter in command.params if not parameter.help] == []


def test_windows_gets_one_sentence():
    script = """
import platform, sys
platform.system = lambda: "Windows"
sys.modules["resource"] = sys.modules["fcntl"] = None
from shardline.cli.main import main
main()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr.count("\n"), "WSL" in done.stderr) == (1, 1, True)
