"""Which of the user's columns scores are broken down by."""

from shardline.errors import NeedsChoice, first_few
from shardline.settings import Data
from shardline.sources.examples import Examples

_FEW_VALUES = 12


def columns(images: Examples, settings: Data) -> dict[str, str]:
    """For each title, the table's column: those in data.slices, or else those with few values."""
    theirs = images.user_columns
    if not settings.slices:
        return {
            name: name for name in theirs if 1 < len(images.coded(name).counts()) <= _FEW_VALUES
        }
    known = {name: name for name in theirs} | {name.removeprefix("user_"): name for name in theirs}
    if not images.where("group", "").all():
        known = {"group": "group", settings.group_column: "group"} | known
    if missing := [title for title in settings.slices if title not in known]:
        others = (
            f"The other columns are {first_few(theirs, 10)}." if theirs else "It has no others."
        )
        raise NeedsChoice(
            f"data.slices names {first_few(missing)}, which the source does not have beside its "
            f"paths, labels, splits and groups. {others} To go on without:",
            {"data.slices": [title for title in settings.slices if title in known]},
        )
    return {title: known[title] for title in settings.slices}
