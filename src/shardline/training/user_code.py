"""Finds the user's own model function, named as `package.module:function`."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardline import catalog
from shardline.errors import InputError


def _allow_current_folder() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def identity(name: str) -> str:
    """A hash of the Python files of the function's top-level package, which is not imported."""
    if catalog.kind(name) != "user":
        return ""
    _allow_current_folder()
    top = name.partition(":")[0].partition(".")[0]
    spec = importlib.util.find_spec(top)
    if spec is None:
        raise InputError(
            f"model.name={name}: there is no module {top!r} in the current folder, on PYTHONPATH "
            "or installed."
        )
    folders = spec.submodule_search_locations or []
    files = [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
    combined = hashlib.sha256()
    for file in files or [Path(str(spec.origin))]:
        combined.update(file.name.encode(errors="replace") + b"\0" + file.read_bytes())
    return combined.hexdigest()[:16]


def load(name: str) -> Callable[..., Any]:
    _allow_current_folder()
    module, _, attribute = name.partition(":")
    try:
        function: Callable[..., Any] = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise InputError(f"model.name={name} cannot be loaded: {error}") from error
    return function
