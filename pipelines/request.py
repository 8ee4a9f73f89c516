"""What the user asked a pipeline run for, and following it on a service."""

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
    """The same on every platform."""

    source: str
    root: str
    settings: Settings
    run_id: str = ""
    force: bool = False

    def other_inputs(self) -> dict[str, str]:
        """By key, the paths that its settings tell the steps to read."""
        webhook = self.settings.notify.webhook
        paths = {
            **weights.own_paths(self.settings.model),
            "data.unlabelled": self.settings.data.unlabelled,
            "notify.webhook": "" if schema.is_secret(webhook) else webhook,
        }
        return {key: path for key, path in paths.items() if path}

    def about_secrets(self) -> list[str]:
        """Why it could not run on a service, which would store a secret with the job."""
        problem = (
            "notify.webhook would be stored with the job. Put the address into a file that the "
            "steps can read, and set notify.webhook to that file's whole path or URI."
        )
        return [problem] if schema.is_secret(self.settings.notify.webhook) else []

    def parameters(self) -> dict[str, Any]:
        """The settings are not among them: they are compiled in, as the spec's defaults."""
        return {
            "source": placeholders.quote(self.source),
            "root": placeholders.quote(self.root),
            "run_id": self.run_id,
            "force": self.force,
        }


class Submission(Record):
    """A job that was sent, or the request that would have been.

    It has `succeeded` if it ended well in a root that cannot be read from here.
    """

    status: Literal["submitted", "dry-run", "succeeded"]
    id: Annotated[str | None, ONLY_IF_SET] = None
    job: Annotated[str | None, ONLY_IF_SET] = None
    console: Annotated[str | None, ONLY_IF_SET] = None
    request: Annotated[dict[str, Any] | None, ONLY_IF_SET] = None


class State(NamedTuple):
    """Of a job, in the service's own words."""

    ending: str
    """Empty while it runs."""
    error: str
    steps: Mapping[str, str]
    errors: Mapping[str, str]
    """By step."""

    @property
    def failure(self) -> str:
        """For a job that has ended without a result."""
        named = (f"The {step} step failed: {error}" for step, error in self.errors.items())
        return next(named, f"The job ended {self.ending} with no result. {self.error}".strip())


def until_ended(look: Callable[[], State]) -> State:
    """Says each change in a step's state."""
    shown: dict[str, str] = {}
    pause = 0.05
    while True:
        state = look()
        for step in journal.STEPS:
            if step in state.steps and shown.get(step) != state.steps[step]:
                shown[step] = state.steps[step]
                progress.say(f"{step}: {shown[step].lower().replace('_', ' ')}")
        if state.ending:
            return state
        time.sleep(pause := min(15, 2 * pause))
