"""The request for a pipeline run, and polling the job that a service runs for it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from shardline.base import placeholders, progress
from shardline.recipes import weights
from shardline.records.base import ONLY_IF_SET, Record
from shardline.registry import journal
from shardline.settings import Settings, schema


@dataclass(frozen=True)
class Request:
    """A request to run the pipeline, which is the same on every platform."""

    source: str
    root: str
    settings: Settings
    run_id: str = ""
    force: bool = False

    def other_inputs(self) -> dict[str, str]:
        """Returns, by setting, the paths that the steps must read besides the source."""
        webhook = self.settings.notify.webhook
        paths = {
            **weights.own_paths(self.settings.model),
            "data.unlabelled": self.settings.data.unlabelled,
            "notify.webhook": "" if schema.is_secret(webhook) else webhook,
        }
        return {key: path for key, path in paths.items() if path}

    def secret_problems(self) -> list[str]:
        """Returns an error message if a service would store a secret with the job, or else []."""
        problem = (
            "notify.webhook would be stored with the job. Put the address into a file that the "
            "steps can read, and set notify.webhook to that file's whole path or URI."
        )
        return [problem] if schema.is_secret(self.settings.notify.webhook) else []

    def parameters(self) -> dict[str, Any]:
        """Returns the pipeline's run-time parameters.

        The settings are not among them, because they are compiled into the spec as defaults.
        """
        return {
            "source": placeholders.quote(self.source),
            "root": placeholders.quote(self.root),
            "run_id": self.run_id,
            "force": self.force,
        }


class Submission(Record):
    """A job that was submitted, or the request that a dry run would have sent.

    The status is `succeeded` if the job succeeded, but its root cannot be read from this machine.
    """

    status: Literal["submitted", "dry-run", "succeeded"]
    id: Annotated[str | None, ONLY_IF_SET] = None
    job: Annotated[str | None, ONLY_IF_SET] = None
    console: Annotated[str | None, ONLY_IF_SET] = None
    request: Annotated[dict[str, Any] | None, ONLY_IF_SET] = None


class State(NamedTuple):
    """The state of a remote job and of its steps, under the service's own state names."""

    outcome: str
    """The job's final state, or the empty string while it runs."""
    error: str
    steps: Mapping[str, str]
    errors: Mapping[str, str]
    """The error message of each step that failed."""

    @property
    def failure(self) -> str:
        """The failure message to use if the job has ended without a result."""
        named = (f"The {step} step failed: {error}" for step, error in self.errors.items())
        return next(named, f"The job ended {self.outcome} with no result. {self.error}".strip())


def poll_until_ended(poll: Callable[[], State]) -> State:
    """Polls a job until it ends, and returns its final state. Reports each change of a step."""
    shown: dict[str, str] = {}
    pause = 0.05
    while True:
        state = poll()
        for step in journal.STEPS:
            if step in state.steps and shown.get(step) != state.steps[step]:
                shown[step] = state.steps[step]
                progress.say(f"{step}: {shown[step].lower().replace('_', ' ')}")
        if state.outcome:
            return state
        time.sleep(pause := min(15, 2 * pause))
