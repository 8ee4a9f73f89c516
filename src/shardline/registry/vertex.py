"""Makes the Vertex AI Model Registry, and an endpoint, follow the champion.

Every step looks before it acts, so calling this again finishes whatever was cut short.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import Any

from google.api_core import exceptions, retry
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError
from google.cloud import aiplatform_v1
from requests import RequestException

from shardline import progress, storage
from shardline.config import Settings, Vertex
from shardline.errors import InputError, ShardlineError
from shardline.registry import champion, runs
from shardline.registry.champion import SETTINGS_FILE
from shardline.registry.models import Model
from shardline.storage import documents
from shardline.storage.documents import Document

ENDPOINT_VARIABLE = "SHARDLINE_VERTEX_ENDPOINT"
RETRY = retry.Retry(initial=0.5, timeout=300)
"""For calls that are safe to repeat."""

_METRICS_SCHEMA = (
    "gs://google-cloud-aiplatform/schema/modelevaluation/classification_metrics_1.0.0.yaml"
)


def client(kind: Any, vertex: Vertex) -> Any:
    """A generated client: unlike the high-level SDK, it never creates a bucket or edits its IAM."""
    endpoint = os.environ.get(ENDPOINT_VARIABLE) or f"{vertex.region}-aiplatform.googleapis.com"
    credentials = AnonymousCredentials() if endpoint.startswith("http://") else None
    return kind(
        transport="rest", credentials=credentials, client_options={"api_endpoint": endpoint}
    )


def parent(vertex: Vertex) -> str:
    if not vertex.project or not vertex.region:
        raise InputError("Set vertex.project and vertex.region.")
    return f"projects/{vertex.project}/locations/{vertex.region}"


def encryption(vertex: Vertex) -> Document | None:
    return {"kms_key_name": vertex.encryption_key} if vertex.encryption_key else None


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
    try:
        yield
    except GoogleAuthError as error:
        raise ShardlineError(
            f"Vertex AI needs credentials: run `gcloud auth application-default login`. ({error})"
        ) from error
    except (exceptions.GoogleAPIError, RequestException) as error:
        raise ShardlineError(f"Vertex AI answered: {str(error)[:600]}") from error


def serving_image(settings: Settings) -> str:
    """By default the one that `make push` puts beside the CPU image."""
    repository, _, name = settings.images.cpu.partition("@")[0].rpartition("/")
    tag = name.partition(":")[2] or "latest"
    return settings.images.serving or f"{repository}/shardline-serving:{tag}"


def follow_champion(root: str, settings: Settings) -> str | None:
    """Returns the champion's version, as a resource name."""
    cloud = {key: value for key, value in settings.changed().items() if key in ("vertex", "images")}
    documents.write(storage.join(root, SETTINGS_FILE), {"root": root, "settings": cloud})
    with explaining_errors():
        while True:
            entry = champion.entry(root)
            model = champion.model(root, entry["model"])
            if model is None:
                return None
            version = _Registry(settings).make_default(model)
            if settings.vertex.endpoint:
                _Endpoint(settings.vertex).serve(version)
            if champion.entry(root)["number"] == entry["number"]:  # Or another run has moved on.
                return version


def _wait(api: Any, operation: str) -> Any:
    pause = 0.1
    while not (latest := api.get_operation({"name": operation}, retry=RETRY)).done:
        time.sleep(pause := min(15, 2 * pause))
    return latest


def finish(api: Any, started: Any) -> None:
    if (error := _wait(api, started.operation.name).error).code:
        raise ShardlineError(f"Vertex AI failed: {error.message}")


class _Registry:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._vertex = settings, settings.vertex
        self._name = f"{parent(self._vertex)}/models/{self._vertex.name}"
        self._api = client(aiplatform_v1.ModelServiceClient, self._vertex)

    def _get(self, name: str) -> Any:
        with contextlib.suppress(exceptions.NotFound):
            return self._api.get_model(name=name, retry=RETRY)
        return None

    def make_default(self, model: Model) -> str:
        alias = f"{self._name}@model-{model.id}"
        found = self._get(alias) or self._upload(model, alias)
        version = f"{found.name.partition('@')[0]}@{found.version_id}"
        self._import_evaluation(model, version)
        if "default" not in found.version_aliases:
            self._api.merge_version_aliases(name=version, version_aliases=["default"], retry=RETRY)
        return version

    def _upload(self, model: Model, alias: str) -> Any:
        # An upload shows in the registry only once it is done, so its operation is noted first.
        note = storage.join(model.root, "registry", f"{documents.digest(alias)}.json")
        if earlier := documents.read_if_present(note):
            with contextlib.suppress(exceptions.NotFound):
                _wait(self._api, earlier["operation"])
            if found := self._get(alias):
                return found
        progress.say(f"Registering model {model.id} as a version of {self._vertex.name}.")
        place = (
            {"parent_model": self._name}
            if self._get(self._name)
            else {"model_id": self._vertex.name}
        )
        started = self._api.upload_model(
            {"parent": parent(self._vertex), "model": self._describe(model), **place}
        )
        documents.write(note, {"operation": started.operation.name})
        finish(self._api, started)
        return self._api.get_model(name=alias, retry=RETRY)

    def _describe(self, model: Model) -> Document:
        return {
            "display_name": self._vertex.name,
            "version_aliases": [f"model-{model.id}"],
            "version_description": f"Shardline model {model.id}, dataset {model.card['dataset']}",
            "artifact_uri": model.path("saved_model"),
            "labels": self._vertex.labels,
            "encryption_spec": encryption(self._vertex),
            "container_spec": {
                "image_uri": serving_image(self._settings),
                "command": ["/usr/bin/tensorflow_model_server"],
                "args": [
                    "--model_name=classifier",
                    "--model_base_path=$(AIP_STORAGE_URI)",
                    "--rest_api_port=8080",
                ],
                "ports": [{"container_port": 8080}],
                "health_route": "/v1/models/classifier",
                "predict_route": "/v1/models/classifier:predict",
            },
        }

    def _import_evaluation(self, model: Model, version: str) -> None:
        evaluation = runs.last_evaluation(model.root, model.id)
        if evaluation is None or list(
            self._api.list_model_evaluations(parent=version, retry=RETRY)
        ):
            return
        accuracy, matrix = evaluation["accuracy"], evaluation["confusion"]
        metrics = {
            # With one label per image, precision and recall over all classes are the accuracy.
            "confidenceMetrics": [
                {"confidenceThreshold": 0, "precision": accuracy, "recall": accuracy}
            ],
            "logLoss": evaluation["log_loss"],
            "confusionMatrix": {
                "annotationSpecs": [
                    {"id": str(number), "displayName": name}
                    for number, name in enumerate(matrix["labels"])
                ],
                "rows": matrix["rows"],
            },
        }
        described = aiplatform_v1.ModelEvaluation(
            display_name=f"test split of {evaluation['dataset']}",
            metrics_schema_uri=_METRICS_SCHEMA,
        )
        described.metrics = metrics
        self._api.import_model_evaluation(parent=version, model_evaluation=described)


class _Endpoint:
    def __init__(self, vertex: Vertex) -> None:
        self._vertex = vertex
        self._api = client(aiplatform_v1.EndpointServiceClient, vertex)

    def _find(self) -> Any:
        request = {
            "parent": parent(self._vertex),
            "filter": f"display_name={json.dumps(self._vertex.endpoint)}",
        }
        found = list(self._api.list_endpoints(request, retry=RETRY))
        if len(found) > 1:
            raise InputError(
                f"{len(found)} endpoints are named {self._vertex.endpoint!r}; rename the others."
            )
        return found[0] if found else None

    def serve(self, version: str) -> None:
        vertex, api = self._vertex, self._api
        if self._find() is None:
            described = {
                "display_name": vertex.endpoint,
                "labels": vertex.labels,
                "encryption_spec": encryption(vertex),
            }
            finish(api, api.create_endpoint(parent=parent(vertex), endpoint=described))
        endpoint = self._find()
        name, _, number = version.partition("@")
        ours = [d for d in endpoint.deployed_models if d.model.partition("@")[0] == name]
        wanted = next((deployed for deployed in ours if deployed.model_version_id == number), None)
        if wanted is None:
            progress.say(f"Deploying version {number} to the endpoint {vertex.endpoint}.")
            resources = {
                "machine_spec": {"machine_type": vertex.endpoint_machine},
                "min_replica_count": 1,
            }
            deployed = {
                "model": version,
                "dedicated_resources": resources,
                "service_account": vertex.service_account,
            }
            finish(
                api,
                api.deploy_model(
                    endpoint=endpoint.name, deployed_model=deployed, traffic_split={"0": 100}
                ),
            )
        elif endpoint.traffic_split.get(wanted.id) != 100:
            change = {"name": endpoint.name, "traffic_split": {wanted.id: 100}}
            api.update_endpoint(
                endpoint=change, update_mask={"paths": ["traffic_split"]}, retry=RETRY
            )
        # Our earlier versions would go on costing money. Other people's models are left alone.
        for earlier in (deployed for deployed in ours if deployed is not wanted):
            finish(api, api.undeploy_model(endpoint=endpoint.name, deployed_model_id=earlier.id))
