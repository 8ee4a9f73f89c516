"""The images that Google's services run, where the settings leave them out."""

from shardline.settings.schema import Images

UNPRIVILEGED_VARIABLE = "SHARDLINE_UNPRIVILEGED_IMAGE"
"""Set in our images that do not run as the superuser."""


def _beside_cpu(images: Images, kind: str) -> str:
    """Where `make push` puts it."""
    repository, _, name = images.cpu.partition("@")[0].rpartition("/")
    return f"{repository}/shardline-{kind}:{name.partition(':')[2] or 'latest'}"


def for_serving(images: Images) -> str:
    """Of the Model Registry's versions."""
    return images.serving or _beside_cpu(images, "serving")


def for_dataflow(images: Images, is_cpu_unprivileged: bool) -> str:
    """A worker must be the superuser, who owns the folders that Dataflow mounts."""
    return images.dataflow or (
        _beside_cpu(images, "dataflow") if is_cpu_unprivileged else images.cpu
    )
