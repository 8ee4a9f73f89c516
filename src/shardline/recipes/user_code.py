"""Finds the user's own model function, named as `package.module:function`."""

import ast
import hashlib
import importlib
import importlib.util
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

from shardline.base.errors import InputError
from shardline.settings import catalog


def _add_cwd_to_path() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def identity(name: str) -> str:
    """Returns a hash of the user's model code for a `model.name`; empty for built-in models.

    It covers the function's top-level package, and the user's modules which that imports, but no
    installed libraries. Nothing is imported to compute it.
    """
    hashes = (
        _hash_of(part.removeprefix(catalog.USER_BACKBONE_PREFIX))
        for part in name.split(catalog.JOINED_BY)
        if catalog.describe(part).is_users_classifier
    )
    return "".join(hashes)


def _hash_of(name: str) -> str:
    _add_cwd_to_path()
    top = name.partition(":")[0].partition(".")[0]
    files = {top: _files_of(top, even_installed=True)}
    if not files[top]:
        raise InputError(
            f"model.name={name}: there is no module {top!r} in the current folder, on PYTHONPATH "
            "or installed."
        )
    unread = list(files[top])
    while unread:
        for module in _imported_by(unread.pop()) - files.keys():
            files[module] = _files_of(module)
            unread += files[module]
    combined = hashlib.sha256()
    for module in (top, *sorted(files.keys() - {top})):
        for file in files[module]:
            combined.update(file.name.encode(errors="replace") + b"\0" + file.read_bytes())
    return combined.hexdigest()[:16]


def _files_of(module: str, *, even_installed: bool = False) -> list[Path]:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return []
    places = [Path(folder) for folder in spec.submodule_search_locations or ()]
    single = [Path(spec.origin)] if spec.has_location and spec.origin else []
    if not even_installed and any(map(_is_installed, places + single)):
        return []
    return [file for folder in places for file in sorted(folder.rglob("*.py"))] or single


def _is_installed(path: Path) -> bool:
    in_library = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(in_library) or path.is_relative_to(sysconfig.get_path("stdlib"))


def _imported_by(file: Path) -> set[str]:
    """Returns the top-level modules that a file imports, also by calls like
    `import_module("a")`."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # Loading the model will say so.
        return set()
    names = set()
    for node in nodes:
        match node:
            case ast.Import(aliases):
                names |= {alias.name for alias in aliases}
            case ast.ImportFrom(str(module), _, 0):
                names.add(module)
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(_, "import_module"),
                [ast.Constant(str(module)), *_],
            ):
                names.add(module)
    return {name.partition(".")[0] for name in names} - {"", "shardline"}


def load(name: str) -> Any:
    """Imports and returns the object that `package.module:attribute` names."""
    _add_cwd_to_path()
    module, _, attribute = name.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise InputError(f"model.name={name} cannot be loaded: {error}") from error
