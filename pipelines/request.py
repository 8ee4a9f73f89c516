"""What the user asked a pipeline run for."""

from dataclasses import dataclass
from typing import Any

from shardline import placeholders
from shardline.settings import Settings


@dataclass(frozen=True)
class Request:
    """The same on every platform."""

    source: str
    root: str
    settings: Settings
    run_id: str = ""
    force: bool = False

    def parameters(self) -> dict[str, Any]:
        """The settings are not among them: they are compiled in, as the spec's defaults."""
        return {
            "source": placeholders.quote(self.source),
            "root": placeholders.quote(self.root),
            "run_id": self.run_id,
            "force": self.force,
        }
