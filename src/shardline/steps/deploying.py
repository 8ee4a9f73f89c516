"""Makes the Vertex AI Model Registry, and an endpoint, follow the champion."""

from shardline import keys
from shardline.errors import require_extra
from shardline.records import store
from shardline.records.history import DEPLOYMENT_FILE, Deployment
from shardline.registry import champion, journal
from shardline.settings import Settings


def is_wanted(settings: Settings) -> bool:
    """Only this makes a run talk to the Model Registry."""
    return settings.vertex.enabled and settings.vertex.register_model


def stored(root: str) -> Deployment | None:
    """None for a copy of a root too, which must not steer the original's endpoint."""
    deployment = store.read_if_present(root, DEPLOYMENT_FILE, Deployment)
    return deployment if deployment and deployment.root == root else None


def catch_up(root: str, settings: Settings) -> str | None:
    """`follow_champion`, unless it is not wanted or has been done with these settings."""
    if not is_wanted(settings):
        return None
    last, wanted = stored(root), keys.of_deployment(settings, champion.current(root).model)
    return None if last and last.done == wanted else follow_champion(root, settings)


def follow_champion(root: str, settings: Settings) -> str | None:
    """Returns the champion's version, as a resource name."""
    require_extra("vertex")
    from shardline.cloud import endpoint, model_registry, vertex  # The SDK takes seconds to import.
    from shardline.steps import exporting

    cloud = {key: value for key, value in settings.changed().items() if key in ("vertex", "images")}
    deployment = Deployment(root=root, settings=cloud)
    store.write(root, DEPLOYMENT_FILE, deployment, spare=True)
    with vertex.explaining_errors():
        while model := champion.model(root, (current := champion.current(root)).model):
            evaluation = journal.last_evaluation(root, model.id)
            if not model.is_unpacked:  # Vertex AI copies one folder.
                exporting.unpack(model)
            described = model_registry.Version(
                root, model.id, model.card.dataset, model.path("saved_model"), evaluation
            )
            version = model_registry.ModelRegistry(settings).make_default(described)
            if settings.vertex.endpoint:
                endpoint.Endpoint(settings.vertex).serve(version)
            if champion.current(root) == current:  # Or another run has moved on.
                done = keys.of_deployment(settings, model.id)
                store.write(root, DEPLOYMENT_FILE, deployment.replace(done=done), spare=True)
                return version
    return None
