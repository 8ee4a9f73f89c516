"""Programs and specs for a release still run, or the changelog has the step."""

import importlib
import inspect
import json
import operator
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
import typer
import yaml

import shardline
from shardline.cli import commands, main
from shardline.settings import parsing
from tests import forked
from tests.helpers import cli, cli_json
from tests.release.conftest import CHANGELOG, RELEASES

with_later_releases = pytest.mark.parametrize("release", RELEASES[1:], indirect=True)


def test_every_command_has_its_arguments_in_order_and_its_flags(release):
    (script,) = metadata.entry_points(group="console_scripts", name="shardline")
    assert script.load() is main.main
    app = typer.main.get_command(commands.app)
    for name, parameters in release["commands"].items():
        command = app
        for word in name.split():
            command = command.commands[word]
        now = [[*p.opts, *p.secondary_opts] for p in command.params]
        before_flags, now_flags = (
            {flag for names in listed for flag in names if flag.startswith("-")}
            for listed in (parameters, now)
        )
        assert before_flags <= now_flags, name
        arguments = [p for p in command.params if not p.opts[0].startswith("-")]
        count = sum(not names[0].startswith("-") for names in parameters)
        assert len(arguments) >= count, name
        assert not any(argument.required for argument in arguments[count:]), name


def test_every_setting_takes_its_released_value(release):
    given = dict(parsing.flatten(release["settings"]))
    for key in given.keys() - set(parsing.KEYS):
        assert f"`{key}`" in CHANGELOG.read_text()
        del given[key]
    assert given.items() <= parsing.build(given).by_key().items()


def test_the_python_functions_keep_their_parameters(release):
    for module, names in release["python"].items():
        assert set(names) <= set(importlib.import_module(module).__all__)
    for name, before in release["signatures"].items():
        now = list(inspect.signature(operator.attrgetter(name)(shardline)).parameters.values())
        assert [[p.name, p.kind.name, repr(p.default)] for p in now[: len(before)]] == before
        assert all(p.default is not p.empty for p in now[len(before) :])


def test_the_pipeline_and_its_components_keep_their_signatures(folder):
    cli("compile", "-o", "new/pipeline.yaml", "--components", "new")
    for file in (folder / "pipeline.yaml", *folder.glob("components/*.yaml")):
        before, now = (
            yaml.safe_load(path.read_text())["root"] for path in (file, folder / "new" / file.name)
        )
        for side in ("inputDefinitions", "outputDefinitions"):
            for kind in ("parameters", "artifacts"):
                old, new = (spec.get(side, {}).get(kind, {}) for spec in (before, now))
                for name, definition in old.items():
                    for key in ("parameterType", "artifactType", "isOptional"):
                        assert new[name].get(key) == definition.get(key), (file.name, name)
                added = new.keys() - old.keys() if side == "inputDefinitions" else ()
                assert all(new[name].get("isOptional") for name in added)


@pytest.mark.slow
@with_later_releases
def test_a_spec_that_the_release_compiled_runs(release, folder):
    script = """
import os, kfp, kfp.local
kfp.local.init(kfp.local.SubprocessRunner(use_venv=False), pipeline_root="outputs")
pipeline = kfp.components.load_component_from_file("pipeline.yaml")
for _ in range(2):
    pipeline(source=os.path.abspath("photos"), root=os.path.abspath("root"), epochs=5)
"""
    subprocess.run([forked.python(), "-c", script], check=True, capture_output=True)
    trained, again = cli_json("status", "--root", "root")["runs"][-2:]
    assert trained["status"] == "promoted"
    assert trained["training"]["epochs"] == 5
    assert again["status"] == "unchanged"
    saved_model = Path(trained["training"]["folder"], "saved_model/1/saved_model.pb")
    assert saved_model.is_file() == (release["name"] == "fda193f")  # Later ones do not ask for it.
    written = next(folder.glob("outputs/*/evaluate/executor_output.json")).read_text()
    (metrics,) = json.loads(written)["artifacts"]["metrics"]["artifacts"]
    assert metrics["metadata"]["accuracy"] == trained["evaluation"]["accuracy"]


@with_later_releases
def test_the_exit_handler_of_its_vertex_spec_runs(folder):
    executors = yaml.safe_load((folder / "vertex.yaml").read_text())["deploymentSpec"]["executors"]
    body = executors["exec-record-ending"]["container"]["command"][-1]
    call = """
import types
record_ending("root", types.SimpleNamespace(state="FAILED", error_message="No quota."), job="a 1")
"""
    subprocess.run([forked.python(), "-c", body + call], check=True)
    ended = cli_json("status", "--root", "root")["runs"][-1]
    assert ended["status"] == "failed"
    assert ended["reason"].endswith("No quota.")
