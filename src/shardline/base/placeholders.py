"""Carries users' text through KFP unchanged.

KFP replaces `{{$.…}}` wherever it finds it, Kubernetes does the same with `$(…)`, and neither takes
a name that is not UTF-8. Such text travels percent-encoded; all other text travels as it is.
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
    """Whether KFP would leave it alone."""
    return _UNSAFE.search(text) is None


def quote(value: Value) -> Value:
    """For a parameter: text, or lists and dictionaries of it."""
    return _on_text(
        value,
        lambda text: (
            text if is_safe(text) else _MARK + urllib.parse.quote(text, errors="surrogateescape")
        ),
    )


def unquote(value: Value) -> Value:
    """The inverse of `quote`."""
    return _on_text(
        value,
        lambda text: (
            urllib.parse.unquote(text.removeprefix(_MARK), errors="surrogateescape")
            if text.startswith(_MARK)
            else text
        ),
    )


def quote_uri(uri: str) -> str:
    """For an artifact's URI, which must go on looking like one."""
    return uri.replace("{{$", f"{_URI_MARK}$")


def unquote_uri(uri: str) -> str:
    """The inverse of `quote_uri`."""
    return uri.replace(f"{_URI_MARK}$", "{{$")


def _on_text(value: Value, change: Callable[[str], str]) -> Value:
    changed: Any = value
    if isinstance(value, str):
        changed = change(value)
    elif isinstance(value, list):
        changed = [_on_text(item, change) for item in value]
    elif isinstance(value, dict):
        changed = {_on_text(key, change): _on_text(item, change) for key, item in value.items()}
    return cast(Value, changed)
