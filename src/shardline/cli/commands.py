"""The list of commands, and how failures become exit statuses."""

import contextlib
import copy
import io
import itertools
import json
import os
import sys
import traceback
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typing_extensions import override

from shardline.cli import (
    checks,
    forgetting,
    guidance,
    history,
    output,
    pipeline,
    predicting,
    production,
    reviewing,
    schedule,
    steps,
)
from shardline.imaging import libraries
from shardline.records.base import Failure

_GROUPS: dict[str, tuple[Callable[..., None], ...]] = {
    "Everyday commands": (
        *(pipeline.demo, pipeline.run, predicting.predict, production.serve),
        *(reviewing.ui, reviewing.review, history.status),
    ),
    "Understand a model and its data": (
        *(production.explain, steps.audit, reviewing.similar, steps.compare, production.drift),
    ),
    "Ship a model, or take it back": (production.export, history.promote, history.rollback),
    "Run one step of the pipeline": (steps.shard, steps.train, steps.evaluate),
    "Clusters, the cloud and TPUs": (
        *(pipeline.compile, checks.doctor, checks.selftest, checks.preflight, checks.profile),
    ),
    "Look after the stored files": (
        *(history.verify, history.prune, forgetting.forget, history.pin, history.unpin),
    ),
}
_GROUP_OF = {command.__name__: title for title, group in _GROUPS.items() for command in group}
_GROUP_OF["schedule"] = _GROUP_OF["compile"]


class _GroupedHelp(TyperGroup):
    """Groups the commands in `--help` by purpose."""

    @override
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title in _GROUPS:
            with formatter.section(title):
                formatter.write_dl(
                    (name.ljust(width), command.get_short_help_str(limit=200))
                    for name, command in self.commands.items()
                    if _GROUP_OF[name] == title
                )


app = typer.Typer(
    cls=_GroupedHelp,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in itertools.chain(*_GROUPS.values()):
    app.command(short_help=command.__doc__, epilog=guidance.epilog(command.__name__))(command)
app.add_typer(schedule.app, name="schedule")


def _print_version(asked: bool) -> None:
    if asked:
        print(metadata.version("shardline"))
        raise typer.Exit


@app.callback()
def shardline(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Labelled images in; a tested, servable classifier out. Start with `shardline demo`.

    `shardline COMMAND --help` has examples. The exit status is 2 for bad input, and 1 for any
    other failure.
    """


def execute() -> int:
    """Runs the command that `sys.argv` names, and returns its exit status."""
    libraries.claim_process()
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal may be unable to encode a label.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _app_for(sys.argv[1:2])(prog_name="shardline", standalone_mode=False) or 0
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - Each gets an exit status.
        return _report_failure(error)


def _app_for(names: list[str]) -> typer.Typer:
    """Returns the application with only the named command, since each parser takes time to build.

    If no command has that name, it has them all.
    """
    named = [c for c in app.registered_commands if c.callback and c.callback.__name__ in names]
    smaller = copy.copy(app)
    smaller.registered_commands = named or app.registered_commands
    return smaller


def _go_on_as_chosen(choices: list[list[str]]) -> None:
    """Asks which way on to take, and starts the command again with that. Returns if none is."""
    numbered = {str(number): words for number, words in enumerate(choices, 1)}
    print(f"Which one? Type {' or '.join(numbered)}, or nothing to stop: ", end="", file=sys.stderr)
    sys.stderr.flush()
    with contextlib.suppress(KeyboardInterrupt):
        if words := numbered.get(sys.stdin.readline().strip()):
            os.execv(sys.executable, [sys.executable, "-m", "shardline.cli", *sys.argv[1:], *words])


def _report_failure(error: BaseException) -> int:
    notes = getattr(error, "__notes__", [])
    if hasattr(error, "format_message") and hasattr(error, "show"):  # Wrong usage, from typer.
        described = Failure(kind="input", message=error.format_message())
        error.show()
    else:
        described = Failure.from_error(error)
        if described.kind == "crash" and not notes:
            traceback.print_exception(error)
        print(
            output.escape_controls("\n".join([f"Error: {described.message}", *notes])),
            file=sys.stderr,
        )
        choices = described.choices or []
        if choices[1:] and "--json" not in sys.argv and os.isatty(0) and os.isatty(2):
            _go_on_as_chosen(choices)
    if "--json" in sys.argv:
        print(json.dumps({"status": "failed", "error": described.model_dump()}, indent=2))
    return 2 if described.kind == "input" else 1
