"""Recognises the tables that Shardline wrote, which give labels only if passed as the source."""

import re
from collections.abc import Iterable

from shardline.base.errors import InputError, first_few
from shardline.settings import Data
from shardline.sources.roles import Cells, by_title, plain

REASON = "a table that Shardline wrote"
_EVALUATION, _FINDINGS = "an evaluation's predictions", "a scan's findings"

# Only a few titles identify each table, since people delete columns and add their own.
_IDENTIFYING_TITLES = {
    _EVALUATION: ("championpredicted", "id label predicted probability correct"),
    "the answers of `shardline predict`": (
        "source label probability",
        "source labels probabilities",
        "source needsreview",
        "probability needsreview reason",
        "probabilities needsreview reason",
    ),
    "an audit's scores": (
        "likelywrong suggested",
        "likelywrong outlierscore",
        "suggested score likely",
    ),
    "the decisions and queues of `shardline review`": ("suggestion queue", "queue who time"),
    _FINDINGS: ("finding path label split detail",),
}
_OUR_TITLES = re.compile(
    r"(labels?|probability)\d*|probabilities|top|error|needsreview|reason|id|(champion)?predicted"
    r"|correct|listedas|row|suggested|score|likely(wrong)?|outlier(score)?|copyof|imagefolder"
)


def kind(header: Iterable[str]) -> str:
    """Returns a description of the Shardline table with this header, or "" for any other table."""
    titles = set(map(plain, header))
    # Beside a column of paths, `source` says where a user's image came from.
    if "path" in by_title(sorted(titles - {"id", "name"}), Data()):
        titles.discard("source")
    for holds, sets in _IDENTIFYING_TITLES.items():
        if any(titles.issuperset(identifying.split()) for identifying in sets):
            return holds
    return ""


def is_our_title(title: str) -> bool:
    """Returns whether a column title is one of Shardline's, and not one that the user added."""
    return bool(_OUR_TITLES.fullmatch(plain(title)))


def settings_for(header: list[str], rows: list[Cells], settings: Data) -> Data:
    """Returns the settings with the label and path columns of a Shardline table filled in."""
    places = {plain(title): at for at, title in enumerate(header)}
    # With several labels per image, `label` is only the likeliest.
    has_lists = "labels" in places and any(row[places["labels"]] for _, row in rows)
    usual = "labels" if has_lists or "label" not in places else "label"
    chosen = {"label_column": settings.label_column or usual}
    if "source" in places and "path" not in by_title(header, settings):
        chosen["path_column"] = "source"
    return settings.model_copy(update=chosen)


def passed_over(paths: list[str]) -> str:
    """Returns the note that these Shardline tables, found inside a source, are not used."""
    return f"Shardline wrote {first_few(paths, 3)}, and takes no labels from its own tables."


def warning(name: str, holds: str) -> str:
    """Returns the warning for a Shardline table that is given as the source.

    `holds` is the result of `kind`. Raises InputError for a kind that lists only some images.
    """
    if holds in (_EVALUATION, _FINDINGS):
        raise InputError(
            f"Shardline wrote {name}: it holds {holds}, for some of the images only. Give the "
            "labelled images as the source."
        )
    return (
        f"Shardline wrote {name}: it holds {holds}. Unless a person has checked its labels, the "
        "model will look better than it is."
    )
