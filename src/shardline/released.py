"""The modules that specs compiled by the first release import, under the names that they had.

Those specs' component bodies spell out their steps, and read results by key. Later specs call
`component_api`, and nothing else may use what is here. Importing Shardline installs these modules;
each function imports what it needs only when it is called.
"""

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any


def _lazy(module: str, name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(f"shardline.{module}"), name)(*args, **kwargs)

    return call


class _ByKey:
    """A step's result, whose fields can also be read as `result["field"]`."""

    def __init__(self, result: Any) -> None:
        self._result = result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._result, name)

    def __iter__(self) -> Any:
        return iter(self._result)

    __getitem__ = __getattr__


def _step(module: str, name: str) -> dict[str, Callable[..., Any]]:
    return {name: lambda *args: _ByKey(_lazy(f"steps.{module}", name)(*args))}


def _moved(module: str, *names: str) -> dict[str, Callable[..., Any]]:
    return {name: _lazy(module, name) for name in names}


def _defined(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {function.__name__.lstrip("_"): function}


def _from_parameters(*values: object) -> Any:
    names = ("model_name", "image_size", "epochs", "batch_size", "learning_rate")
    return _lazy("settings.parsing", "from_parameters")(dict(zip(names, values, strict=True)))


def _read(uri: str) -> dict[str, Any]:
    return {"result": _lazy("steps.kfp_artifacts", "read_evaluation")(uri)}


_ARTIFACTS = ("point", "id_of", "fill_dataset", "gcp_resources", "fill_model", "fill_metrics")
_MODULES: dict[str, dict[str, Callable[..., Any]]] = {
    "config_input": _moved("settings.parsing", "build") | _defined(_from_parameters),
    "registry.runs": _moved("registry.journal", "start", "id_for", "join_or_start"),
    "registry.history": _moved("registry.endings", "record_failure"),
    "storage.documents": _defined(_read),
    "steps.artifacts": _moved("steps.kfp_artifacts", *_ARTIFACTS),
    "steps.scan": _step("scanning", "scan"),
    "steps.shard": _step("sharding", "shard"),
    "steps.train": _step("training", "train"),
    "steps.evaluate": _step("evaluating", "evaluate"),
    "steps.promote": _step("promoting", "promote"),
}


def install() -> None:
    """Makes them importable. Those specs also call `storage.absolute`, which has not moved."""
    for name, functions in _MODULES.items():
        module = sys.modules[f"shardline.{name}"] = types.ModuleType(f"shardline.{name}")
        vars(module).update(functions)
