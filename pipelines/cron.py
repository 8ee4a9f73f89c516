"""Checks a cron expression and its time zone here, and says when it will fire."""

import difflib
import itertools
import re
import zoneinfo
from datetime import UTC, datetime

from cronsim import CronSim, CronSimError

from shardline.errors import InputError


def next_times(
    cron: str, timezone: str, count: int = 3, after: datetime | None = None
) -> list[str]:
    """In that zone, as ISO text."""
    zones = zoneinfo.available_timezones()
    if timezone not in zones:
        nearest = difflib.get_close_matches(timezone, zones, n=1, cutoff=0.4) or ["Europe/Paris"]
        raise InputError(f"Unknown time zone {timezone!r}. Use an IANA name, such as {nearest[0]}.")
    try:
        # cronsim also takes seconds, L and #, which Unix cron does not.
        if len(cron.split()) != 5 or re.search(r"#|(?<![a-z])l", cron.lower()):
            raise CronSimError("expected minute, hour, day, month and weekday")
        times = CronSim(cron, (after or datetime.now(UTC)).astimezone(zoneinfo.ZoneInfo(timezone)))
    except CronSimError as error:
        raise InputError(
            f"Bad --cron {cron!r}: {error}. '0 2 * * *' is 02:00 each night."
        ) from None
    return [time.isoformat() for time in itertools.islice(times, count)]
