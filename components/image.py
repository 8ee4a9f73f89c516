"""Components are lightweight ones on our own image, with nothing installed at run time.

That is the one kind that KFP's subprocess runner, its Docker runner and Vertex AI all accept.
"""

from collections.abc import Callable
from typing import Any

from kfp import dsl

DEFAULT_IMAGE = "shardline-cpu:latest"


def component(function: Callable[..., Any], image: str = DEFAULT_IMAGE) -> Any:
    return dsl.component(function, base_image=image, install_kfp_package=False)


def on_image(existing: Any, image: str) -> Any:
    """The same component, running on another image."""
    return component(existing.python_func, image)
