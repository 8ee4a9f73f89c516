"""The screens of runs, and what a person does there: start, accept, promote and roll back."""

import contextlib
import csv
import io
import shlex
from typing import Annotated, Any, Literal

import pydantic

from shardline import storage
from shardline.base import machine, spreadsheet
from shardline.base.errors import DamagedError, InputError
from shardline.evaluation import confusions, model_card, weaknesses
from shardline.records import store
from shardline.records.runs import EvaluateResult, RunRow, StartedBy
from shardline.registry import journal, models, outcomes
from shardline.registry.journal import StoredRun
from shardline.steps import promoting
from shardline.ui import launcher
from shardline.ui.launcher import Launcher
from shardline.ui.workspace import Workspace

_PER_PAGE, _LOG_LINES = 50, 12


class Action(pydantic.BaseModel):
    """The body of a request from a confirmation dialog."""

    action: Literal["start", "accept", "promote", "rollback"]
    who: Annotated[str, pydantic.Field(max_length=200)] = ""
    reason: Annotated[str, pydantic.Field(max_length=2000)]
    target: str = ""
    """The model to promote, or the run whose offer to accept."""
    choice: pydantic.NonNegativeInt = 0
    champion: str = ""
    """The champion that the page showed."""


def predictions(root: str, result: EvaluateResult) -> list[tuple[str, str, str]]:
    """Returns the id, the label and the prediction of each of an evaluation's test images."""
    text = store.read_bytes(root, result.predictions).decode()
    rows = csv.DictReader(io.StringIO(text, newline=""))
    as_written = spreadsheet.as_written
    return [(row["id"], as_written(row["label"]), as_written(row["predicted"])) for row in rows]


class Runs:
    """Gives the values of the pages, and carries out their actions."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._root = workspace, workspace.root
        self._launcher = Launcher(workspace.root)

    def _command(self, rows: list[RunRow]) -> str:
        """Returns the command that repeats the last run of a source."""
        ids = (row.id for row in reversed(rows) if row.command in ("run", "shard"))
        runs = filter(None, (journal.find(self._root, id) for id in ids))
        last = next((run for run in runs if run.request.source), None)
        return launcher.command_like(last, self._workspace.now.session)

    def controls(self) -> dict[str, Any]:
        """Returns what the buttons that start a run and roll back need."""
        log = self._workspace.champions()
        return {
            "command": self._command(self._workspace.runs()),
            "running": self._launcher.running(),
            "champion": log[-1].model if log else None,
            "can_roll_back": len(log) > 1,
        }

    def listing(self, page: int) -> dict[str, Any]:
        """Returns what `runs.html` shows."""
        rows, start = self._workspace.runs()[::-1], page * _PER_PAGE
        by_hand = [entry for entry in reversed(self._workspace.champions()) if entry.run is None]
        return self.controls() | {
            "runs": rows[start : start + _PER_PAGE],
            "count": len(rows),
            "page": page,
            "per_page": _PER_PAGE,
            "by_hand": by_hand[:_PER_PAGE],
        }

    def find(self, id: str) -> StoredRun:
        """Returns a run. Raises KeyError if the root has none with this id."""
        if not (journal.is_valid_id(id) and (run := journal.find(self._root, id))):
            raise KeyError(id)
        return run

    def one(self, id: str) -> dict[str, Any]:
        """Returns what `run.html` shows. A run that has only just started has no summary yet."""
        output, rows = self._launcher.output(id), self._workspace.runs()
        was_started_here = output is not None
        run = self.find(id) if output is None else journal.find(self._root, id)
        ended = run and outcomes.summary(run)
        result = run and run.result(journal.EVALUATE)
        if run and output is None and ended and ended.status not in outcomes.FINISHED:
            with contextlib.suppress(FileNotFoundError):
                output = storage.read(run.path("log.txt")).decode(errors="replace")
        started_by = model = None
        with contextlib.suppress(DamagedError):
            started_by = store.read(self._root, f"runs/{id}/{launcher.STARTED_BY_FILE}", StartedBy)
        confused = []
        with contextlib.suppress(DamagedError):  # The model may have been pruned.
            model = result and models.read(self._root, result.model)
            if result and model and model.task.is_multi_label:
                answers = (answer[1:] for answer in predictions(self._root, result))
                confused = confusions.commonest(model.task, answers)
        at = next((at for at, row in enumerate(rows) if row.id == id), len(rows))
        choices = (ended and ended.error and ended.error.choices) or []
        return self.controls() | {
            "id": id,
            "run": ended,
            "row": rows[at] if rows[at:] else None,
            "scan": run and run.result(journal.SCAN),
            "earlier": rows[at - 1] if at else None,
            "later": rows[at + 1] if rows[at + 1 :] else None,
            "steps": {step: bool(run and step in run.request.recorded) for step in journal.STEPS},
            "output": "\n".join((output or "").splitlines()[-_LOG_LINES:]),
            "started_by": started_by,
            "was_started_here": was_started_here,
            "result": result,
            "model": model,
            "weaknesses": weaknesses.lines(result) if result else {},
            "confused": confused,
            "choices": [shlex.join(words) for words in choices],
        }

    def page_of_run(self, id: str, name: str) -> bytes:
        """Returns a page that a run has stored. A model card is made if the run has none."""
        run = self.find(id)
        with contextlib.suppress(FileNotFoundError):
            return storage.read(run.path(name))
        result = run.result(journal.EVALUATE)
        if name == model_card.FILE and result and (model := models.find(self._root, result.model)):
            return model_card.render(model, result)
        raise KeyError(name)

    def act(self, asked: Action) -> dict[str, Any]:
        """Carries out a confirmed action, and returns the page to go to."""
        if not (reason := asked.reason.strip()):
            raise InputError("Give a reason, for the history.")
        who, controls = asked.who or machine.user(), self.controls()
        if asked.champion != (controls["champion"] or ""):
            raise InputError("The champion has changed since this page was drawn. Reload it.")
        if asked.action == "promote":
            promoting.promote_by_hand(self._root, asked.target, reason, who)
        elif asked.action == "rollback":
            promoting.rollback(self._root, reason, who)
        else:
            command, more = controls["command"], []
            if asked.action == "accept":
                run = self.find(asked.target)
                error = outcomes.summary(run).error
                more = dict(enumerate((error and error.choices) or []))[asked.choice]
                command = launcher.command_like(run, self._workspace.now.session)
            if not command:
                raise InputError("There is no run to repeat. Start one with `shardline run`.")
            id = self._launcher.start(command, more, StartedBy(who=who, reason=reason))
            return {"go": f"/runs/{id}/"}
        return {"go": "/overview"}
