"""What the columns under a label file's header mean."""

import re
from collections.abc import Iterable, Iterator

from shardline.errors import InputError, first_few
from shardline.settings import Data
from shardline.sources.rows import Cells, LabelRow, LabelTable, parse_split

# In order of preference, lower-cased and without spaces or punctuation.
_USUAL = {
    "path": (
        "path filepath imagepath imgpath relativepath filename file imagefile imagename "
        "gcsfilepath uri imageuri url image img images filepaths imageid id name"
    ),
    "label": (
        "label classname labelname class category breed species target labels tags classid "
        "labelid diagnosis dx"
    ),
    "split": "split set subset mluse partition",
    "group": "group groupid patient patientid subjectid lesionid videoid",
}


def read(header: list[str], cells: Iterable[Cells], name: str, settings: Data) -> LabelTable | None:
    """The rows below a header, or None if this is not a header that we know."""
    given = {role: getattr(settings, f"{role}_column") for role in _USUAL}
    roles = _roles(header, given)
    if "path" not in roles:
        return None
    # A repeated header is what joining two files leaves.
    rows = [(n, row + [""] * (len(header) - len(row))) for n, row in cells if row != header]
    others = [at for at, title in enumerate(header) if title and at not in roles.values()]
    if "label" not in roles and (given["label"] or not _is_one_hot(rows, others)):
        return None
    _check(header, roles, given, name)

    kept = others if "label" in roles else []  # One-hot columns are the labels themselves.
    parsed = []
    for number, row in rows:
        value = {role: row[at] for role, at in roles.items()}
        if any("\n" in cell for cell in value.values()):
            raise InputError(
                f"{name}, row {number}: a cell runs over several lines. Is a quote left open?"
            )
        if "label" in roles:  # Cells past the header are further labels.
            labels = list(filter(None, [value["label"], *row[len(header) :]]))
        else:
            labels = _marked({header[at]: row[at] for at in others}, f"{name}, row {number}")
        split = parse_split(value.get("split", ""), name, number)
        theirs = tuple(row[at] for at in kept)
        parsed.append(
            LabelRow(number, value["path"], labels, split, value.get("group", ""), theirs)
        )
    if "label" in roles:
        parsed = _with_lists_separated(
            parsed, plural=_plain(header[roles["label"]]) in ("labels", "tags")
        )
    return LabelTable(parsed, [header[at] for at in kept], list(_notes(header, roles, given)))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _roles(header: list[str], given: dict[str, str]) -> dict[str, int]:
    plain = [_plain(title) for title in header]
    roles: dict[str, int] = {}
    for role in sorted(_USUAL, key=lambda role: not given[role]):
        for wanted in [_plain(given[role])] if given[role] else _USUAL[role].split():
            if wanted in plain and plain.index(wanted) not in roles.values():
                roles[role] = plain.index(wanted)
                break
    return roles


def _check(header: list[str], roles: dict[str, int], given: dict[str, str], name: str) -> None:
    for role, wanted in given.items():
        if wanted not in ("", "none") and role not in roles:
            raise InputError(
                f"data.{role}_column={wanted}: {name} has only {first_few(header, 12)}."
            )
    for title in (header[at] for at in roles.values()):
        if list(map(_plain, header)).count(_plain(title)) > 1:
            raise InputError(f"{name} has two columns named {title!r}. Rename one.")


def _notes(header: list[str], roles: dict[str, int], given: dict[str, str]) -> Iterator[str]:
    if "label" in roles and not given["label"]:
        chosen = header[roles["label"]]
        if rivals := [t for t in header if t != chosen and _plain(t) in _USUAL["label"].split()]:
            yield (
                f"Labels come from {chosen!r}, not {first_few(rivals)}; data.label_column chooses."
            )
    if "group" in roles and not given["group"] and _plain(header[roles["group"]]) != "group":
        yield f"Images that share a {header[roles['group']]!r} stay in one split."


def _flag(cell: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(cell))
    except ValueError:
        return None


def _is_one_hot(rows: list[Cells], others: list[int]) -> bool:
    """Every other column must be of 0s and 1s, or `animal,is_dark,is_blurred` would pass."""
    return len(others) > 1 and all(
        2 * sum(_flag(row[at]) is not None for _, row in rows) >= len(rows) for at in others
    )


def _marked(cells: dict[str, str], where: str) -> list[str]:
    if unclear := [title for title, cell in cells.items() if _flag(cell) is None]:
        raise InputError(f"{where}: expected 0 or 1 under {first_few(unclear)}.")
    return [title for title, cell in cells.items() if _flag(cell) and _plain(title) != "unlabeled"]


def _with_lists_separated(rows: list[LabelRow], plural: bool) -> list[LabelRow]:
    """`cat;dog` is two labels. So is `cat, dog` if both also stand alone; `Lion, Asian` is one."""
    alone = {row.labels[0] for row in rows if len(row.labels) == 1}
    lists = {}
    for label in alone:
        is_list = label.startswith("[") and label.endswith("]")
        parts = [
            part.strip(" '\"") for part in re.split(r"[;|,]", label[1:-1] if is_list else label)
        ]
        if plural and len(parts) == 1:
            parts, is_list = label.split(), False
        if (
            len(parts) > 1
            and all(parts)
            and (is_list or re.search(r"[;|]", label) or alone >= set(parts))
        ):
            lists[label] = parts
    return [
        row._replace(labels=lists[row.labels[0]])
        if len(row.labels) == 1 and row.labels[0] in lists
        else row
        for row in rows
    ]
