"""Turns YAML files, `key=value` pairs and dictionaries into checked settings."""

import contextlib
import difflib
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import pydantic
import yaml

from shardline import storage
from shardline.base.errors import InputError
from shardline.settings import Settings
from shardline.settings.schema import FIELDS

KEYS = list(FIELDS)

_USERS_TEXT = (
    "exclude",
    "ignore_labels",
    "rename_labels",
    "descriptions",
    "slices",
    "recall",
    "normal",
)
"""The settings whose values are always text, so that YAML does not convert `007` or `no`."""
_MAY_HOLD_SECRETS = ("notify.webhook", "tracking.mlflow")

# Each pipeline parameter's setting, and its value for "not given". Vertex AI mishandles None.
_PARAMETERS: dict[str, tuple[str, object]] = {
    "model_name": ("model.name", ""),
    "image_size": ("data.image_size", 0),
    "epochs": ("train.epochs", 0),
    "batch_size": ("train.batch_size", 0),
    "learning_rate": ("train.learning_rate", 0.0),
}


def build(*layers: Mapping[str, object]) -> Settings:
    """Merges layers of values into validated settings. Later layers win.

    Keys may be nested (`train: {epochs: 3}`) or dotted (`train.epochs`).
    """
    nested: dict[str, dict[str, Any]] = {}
    for layer in layers:
        for key, value in flatten(layer):
            if size := re.fullmatch(r"(resources\.\w+)\.(\w+)", key):  # resources.train.cpu
                key, value = size[1], {size[2]: value}
            if key not in KEYS:
                raise InputError(f"Unknown setting {key!r}. {_suggestion(key)}")
            section, name = key.split(".")
            values = nested.setdefault(section, {})
            if section == "resources" and isinstance(value, dict):
                value = dict(values[name]) | value if isinstance(values.get(name), dict) else value
            values[name] = value
    try:
        return Settings.model_validate(nested)
    except pydantic.ValidationError as error:
        raise InputError(_explain(error)) from None


def from_stored(values: Mapping[str, object]) -> Settings:
    """Builds settings from values that another release stored, ignoring unknown keys."""
    return build({key: value for key, value in flatten(values) if key in KEYS})


def from_command_line(
    file: str | None, assignments: Iterable[str] | None, base: Mapping[str, object] | None = None
) -> Settings:
    """Builds settings from `base`, overridden by the `--config` file and then by `--set`."""
    return build(base or {}, _read(file) if file else {}, *map(assignment, assignments or ()))


def webhook_among(file: str | None, assignments: Iterable[str] | None) -> Settings:
    """Returns settings with only the webhook of a command line whose other settings are invalid."""
    given: dict[str, object] = {}
    with contextlib.suppress(InputError):
        given |= flatten(_read(file) if file else {})
    for text in assignments or ():
        with contextlib.suppress(InputError):
            given |= assignment(text)
    return only_webhook(given)


def only_webhook(given: Mapping[str, object]) -> Settings:
    """Returns settings with only the webhook of these, or with nothing if that is invalid too."""
    with contextlib.suppress(InputError):
        return build({k: v for k, v in flatten(given) if k == "notify.webhook"})
    return Settings()


def from_parameters(values: Mapping[str, object]) -> dict[str, object]:
    """Returns the settings that the pipeline's typed parameters override, by dotted key."""
    return {_PARAMETERS[name][0]: value for name, value in values.items() if value}


def to_parameters(settings: Settings) -> tuple[dict[str, object], dict[str, object]]:
    """Returns the pipeline's typed parameter values, and the other non-default settings."""
    others = dict(flatten(settings.changed()))
    return {name: others.pop(key, unset) for name, (key, unset) in _PARAMETERS.items()}, others


def flatten(layer: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Yields each (dotted key, value) pair of nested or dotted settings."""
    for key, value in layer.items():
        if key in Settings.model_fields and (value is None or isinstance(value, Mapping)):
            yield from ((f"{key}.{name}", inner) for name, inner in (value or {}).items())
        else:
            yield str(key), value


def _suggestion(key: str) -> str:
    if key in Settings.model_fields:
        return f"It is a section, with keys such as {next(k for k in KEYS if k.startswith(key))}."
    name = key.rpartition(".")[2]
    nearest = (
        [known for known in KEYS if known.endswith(f".{name}")]
        or difflib.get_close_matches(key.lower(), [*KEYS, *Settings.model_fields], n=1)
        or [k for k in KEYS if difflib.get_close_matches(name, [k.partition(".")[2]], cutoff=0.7)]
    )
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"The sections are {', '.join(Settings.model_fields)}."


def _explain(error: pydantic.ValidationError) -> str:
    """Formats an error as one line per setting, merging pydantic's errors for a union's members."""
    problems: dict[str, list[str]] = {}
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"][: 2 + (problem["loc"][:1] == ("resources",))]))
        value = "" if key in _MAY_HOLD_SECRETS else f"={problem['input']!r}"
        subject = f"setting {key}{value}" if "." in key else "settings"
        message = (
            problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        )
        problems.setdefault(subject, []).append(message.partition(", unable to")[0])
    return "\n".join(
        f"Bad {subject}: {', or '.join([first, *(m.removeprefix('expected ') for m in rest)])}."
        for subject, (first, *rest) in problems.items()
    )


class _Loader(yaml.SafeLoader):
    """A YAML loader that rejects a repeated key, instead of silently dropping the first value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, value in node.value:
            if str(key.value).rpartition(".")[2] in _USERS_TEXT:
                _mark_as_text(value)
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{name!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(name)
        return super().construct_mapping(node, deep)


def _mark_as_text(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode):
        node.tag = _Loader.DEFAULT_SCALAR_TAG
        return
    for child in node.value:
        for part in child if isinstance(child, tuple) else [child]:
            _mark_as_text(part)


def _parse(text: str | bytes, where: str, loader: Any = _Loader) -> Any:
    try:
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"{where} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def _read(file: str) -> Mapping[str, object]:
    try:
        content = _parse(storage.read(storage.absolute(file)), file)
    except OSError as error:
        raise InputError(f"Cannot read the settings file {file}: {error.strerror}.") from None
    if content is not None and not isinstance(content, dict):
        raise InputError(f"{file} should hold `key: value` lines, such as `train.epochs: 5`.")
    return content or {}


def assignment(text: str) -> dict[str, object]:
    """Parses `key=value` into a dictionary with that one setting."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--set expects key=value, such as train.epochs=5; got {text!r}.")
    # Scalars stay text until their setting's type is known, so that `007` can be a name.
    if key == "data.pattern" or not value.startswith(("[", "{")):
        return {key: value}
    is_text = key.rpartition(".")[2] in _USERS_TEXT
    return {key: _parse(value, f"--set {key}", yaml.BaseLoader if is_text else _Loader)}
