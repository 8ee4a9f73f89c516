"""The overview: the champion, what needs a person, and how the project has changed over time."""

import collections
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from shardline.base.charts import Chart, Event, line_chart
from shardline.records.logs import ChampionEntry
from shardline.records.runs import RunRow
from shardline.records.thresholds import Rate
from shardline.registry import journal, outcomes
from shardline.review.session import ReviewSession
from shardline.steps import reporting
from shardline.tasks import statistics
from shardline.ui.workspace import Workspace

_WEAKEST, _EXAMPLES, _LAST_RUNS = 3, 4, 5


class _Moment(NamedTuple):
    """A change of champion, or a run whose model was refused."""

    time: str
    kind: str
    reason: str
    run: RunRow
    """The run that scored the model."""


def values(workspace: Workspace) -> dict[str, Any]:
    """Returns what `overview.html` shows."""
    rows, log, session = workspace.runs(), workspace.champions(), workspace.now.session
    tested = [row for row in rows if row.score is not None and row.images is not None]
    judged = [row for row in tested if row.status in ("promoted", "kept")]
    scored_in = {row.model: row for row in reversed(judged)}
    champion = log[-1].model if log else None
    row = scored_in.get(champion)
    run = row and journal.find(workspace.root, row.id)
    ended = (r for r in reversed(rows) if r.command == "run" and r.status != "unfinished")
    last = next((journal.find(workspace.root, r.id) for r in ended), None)
    waiting = collections.Counter(item.queue for item in session.waiting())
    with session.lock:
        accuracy = reporting.production_score(session.log)
    return {
        "champion": champion,
        "champion_run": row,
        "result": run and run.result(journal.EVALUATE),
        "trouble": reporting.trouble([outcomes.summary(last)], log) if last else None,
        "last": last,
        "waiting": waiting,
        "images": len(session.labelled),
        "accuracy": accuracy,
        "review_rate": _review_rate(session),
        "charts": _charts(_moments(judged, scored_in, log), row),
        "weakest": _examples(session, row),
        "runs": rows[::-1][:_LAST_RUNS],
    }


def _review_rate(session: ReviewSession) -> Rate | None:
    """Returns the share of the servers' random sample whose answer was marked for review."""
    if not (marks := [i.needs_review for i in list(session.items.values()) if i.is_sample]):
        return None
    interval = statistics.proportion_interval(sum(marks), len(marks))
    return Rate(count=sum(marks), total=len(marks), interval=interval)


def _weakest(run: RunRow | None) -> list[str]:
    """Returns a run's weakest classes, apart from those with a perfect score."""
    return [name for name, score in run.weakest.items() if score < 1][:_WEAKEST] if run else []


def _examples(session: ReviewSession, champion: RunRow | None) -> dict[str, list[str]]:
    """Returns the ids of some images of each of the champion's weakest classes."""
    labels, found = session.labelled.coded("label"), {}
    for name in _weakest(champion):
        has_it = labels.where(*(v for v in labels.values if v and name in session.task.names(v)))
        rows = has_it.nonzero()[0][:_EXAMPLES]
        found[name] = session.labelled.only("id").take(rows).values("id")
    return found


def _moments(
    judged: list[RunRow], scored_in: dict[str | None, RunRow], log: list[ChampionEntry]
) -> list[_Moment]:
    refusals = (_Moment(r.started, "refusal", r.reason, r) for r in judged if r.status == "kept")
    changes = (
        _Moment(e.time, "promotion" if e.action == "promote" else "rollback", e.reason, row)
        for e in log
        if (row := scored_in.get(e.model))
    )
    return sorted([*refusals, *changes], key=lambda moment: moment.time)


def _charts(moments: Sequence[_Moment], champion: RunRow | None) -> dict[str, Chart]:
    """Returns the charts by title. Their x axis has one step for each moment."""
    if not moments:
        return {}
    times = [datetime.fromisoformat(moment.time) for moment in moments]
    dates = [f"{t:%d %b}" if (times[-1] - times[0]).days else f"{t:%H:%M}" for t in times]
    served = [(x, m.run) for x, m in enumerate(moments) if m.kind != "refusal"]
    events = [
        Event((x, m.run.score or 0), m.kind, f"{m.time[:10]}, {m.kind}: {m.reason}")
        for x, m in enumerate(moments)
    ]
    scores = {"champion": [(x, run.score or 0) for x, run in served]}
    weakest = {
        name: [(x, run.weakest[name]) for x, run in served if name in run.weakest]
        for name in _weakest(champion)
    }
    sizes = {
        "images": [(x, m.run.images or 0) for x, m in enumerate(moments) if m.kind != "rollback"]
    }
    charts = {"Score": line_chart(scores, "", percent=True, dates=dates, events=events)}
    if any(weakest.values()):
        charts["Weakest classes"] = line_chart(weakest, "", percent=True, dates=dates)
    return charts | {"Dataset": line_chart(sizes, "", dates=dates)}
