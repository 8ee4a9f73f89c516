"""Components are lightweight ones on our own image, with nothing installed at run time.

That is the one kind that KFP's subprocess runner, its Docker runner and Vertex AI all accept.
"""

from collections.abc import Callable
from typing import Any

from kfp import dsl

DEFAULT_IMAGE = "shardline-cpu:latest"


def component(function: Callable[..., Any], image: str = DEFAULT_IMAGE) -> Any:
    """Makes a function a component that runs on this image."""
    made = dsl.component(function, base_image=image, install_kfp_package=False)
    # A container's first process gets the SIGTERM of a cancellation, and a shell would swallow it.
    container = made.component_spec.implementation.container
    container.command[2] = container.command[2].replace("=true python3", "=true exec python3")
    return made


def on_image(existing: Any, image: str) -> Any:
    """The same component, running on another image."""
    return component(existing.python_func, image)
