"""Makes lightweight KFP components that run on Shardline's image and install nothing.

That is the only kind that KFP's subprocess runner, its Docker runner and Vertex AI all accept.
"""

from collections.abc import Callable
from typing import Any

from kfp import dsl

DEFAULT_IMAGE = "shardline-cpu:latest"


def component(function: Callable[..., Any], image: str = DEFAULT_IMAGE) -> Any:
    """Turns a function into a component that runs on `image`."""
    made = dsl.component(function, base_image=image, install_kfp_package=False)
    # Use `exec`: cancelling sends SIGTERM to the first process, and a shell would swallow it.
    container = made.component_spec.implementation.container
    container.command[2] = container.command[2].replace("=true python3", "=true exec python3")
    return made


def on_image(existing: Any, image: str) -> Any:
    """Returns a copy of a component that runs on another image."""
    return component(existing.python_func, image)
