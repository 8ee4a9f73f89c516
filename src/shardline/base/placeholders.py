"""Escapes users' text so that it passes through KFP unchanged.

KFP replaces `{{$.…}}` wherever it finds it, Kubernetes does the same with `$(…)`, and neither
accepts a name that is not UTF-8. Such text is percent-encoded; all other text is left as it is.
"""

import re
import urllib.parse
from collections.abc import Callable
from typing import Any, TypeVar, cast

Value = TypeVar("Value")

_MARK = "shardline-quoted:"
_UNSAFE = re.compile(rf"\{{\{{|\$\(|[\udc80-\udcff]|\A{_MARK}")
_URI_MARK = "%7B%7B"


def is_safe(text: str) -> bool:
    """Returns whether the text can pass through KFP without being escaped."""
    return _UNSAFE.search(text) is None


def quote(value: Value) -> Value:
    """Escapes the unsafe text in a parameter: a string, or nested lists and dictionaries."""
    return _map_strings(
        value,
        lambda text: (
            text if is_safe(text) else _MARK + urllib.parse.quote(text, errors="surrogateescape")
        ),
    )


def unquote(value: Value) -> Value:
    """Restores a value that `quote` escaped."""
    return _map_strings(
        value,
        lambda text: (
            urllib.parse.unquote(text.removeprefix(_MARK), errors="surrogateescape")
            if text.startswith(_MARK)
            else text
        ),
    )


def quote_uri(uri: str) -> str:
    """Escapes KFP placeholders in an artifact's URI, in such a way that it remains a URI."""
    return uri.replace("{{$", f"{_URI_MARK}$")


def unquote_uri(uri: str) -> str:
    """Restores a URI that `quote_uri` escaped."""
    return uri.replace(f"{_URI_MARK}$", "{{$")


def _map_strings(value: Value, change: Callable[[str], str]) -> Value:
    changed: Any = value
    if isinstance(value, str):
        changed = change(value)
    elif isinstance(value, list):
        changed = [_map_strings(item, change) for item in value]
    elif isinstance(value, dict):
        changed = {
            _map_strings(key, change): _map_strings(item, change) for key, item in value.items()
        }
    return cast(Value, changed)
