"""What the user asked a pipeline run for."""

from dataclasses import dataclass
from typing import Any

from shardline.config import Settings


@dataclass(frozen=True)
class Request:
    source: str
    root: str
    settings: Settings
    run_id: str = ""
    force: bool = False

    def parameters(self) -> dict[str, Any]:
        """The settings are not among them: they are compiled in, as the spec's defaults."""
        return {
            "source": self.source,
            "root": self.root,
            "run_id": self.run_id,
            "force": self.force,
        }
