"""How many steps to make in one call."""

_CALL_SECONDS = 0.5
"""Long enough that Python's share of a call vanishes; short enough to answer SIGTERM promptly."""
_MOST = 4096


class Pacer:
    """With `auto`, calls start at one step and grow until they are long enough, then stay."""

    def __init__(self, setting: int | str, steps_per_epoch: int) -> None:
        self._most = min(_MOST, steps_per_epoch)
        self.settled = isinstance(setting, int)
        self.steps = setting if isinstance(setting, int) else 1

    def observe(self, steps: int, seconds: float) -> None:
        """Takes the timing of a call that did not have to trace."""
        if self.settled or steps < self.steps:
            return
        enough = max(1, min(self._most, round(_CALL_SECONDS * steps / max(seconds, 1e-9))))
        # A short call is mostly overhead and says little, so grow by stages and look again.
        self.settled = enough <= 1.5 * steps
        self.steps = min(enough, 8 * steps)
