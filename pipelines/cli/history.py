"""The commands for a root's history: status."""

from shardline import machine, storage
from shardline.pipelines.cli import output
from shardline.pipelines.cli.options import DEFAULT_ROOT, Json, Root
from shardline.storage.documents import Document


def status(root: Root = DEFAULT_ROOT, as_json: Json = False) -> None:
    """Show the champion and the runs."""
    from shardline.registry import champion, history, runs

    root = storage.absolute(root)
    summaries = list(machine.in_threads(history.summary, runs.every(root), 8))
    output.show({"champion": champion.entry(root)["model"], "runs": summaries}, as_json, _status)


def _status(result: Document) -> None:
    output.line("Champion", result["champion"] or "none yet")
    rows = ([run["id"], run["status"], run["reason"].splitlines()[0]] for run in result["runs"])
    output.table(["Run", "Status", "Why"], rows)
