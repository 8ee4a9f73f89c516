"""Registers a model as the default version in the Vertex AI Model Registry, and deploys it.

Every step first checks the current state, so calling it again finishes an interrupted deployment.
"""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from google.api_core import exceptions
from google.cloud import aiplatform_v1

from shardline.base import progress
from shardline.base.errors import DamagedError, InputError
from shardline.cloud import vertex
from shardline.cloud.vertex import RETRY, client, encryption, finish, parent, wait
from shardline.records import keys, store
from shardline.records.base import Stored
from shardline.records.runs import EvaluateResult
from shardline.settings import Settings, Vertex

_METRICS_SCHEMA = (
    "gs://google-cloud-aiplatform/schema/modelevaluation/classification_metrics_1.0.0.yaml"
)


@dataclass(frozen=True)
class Version:
    """A Shardline model, as it is registered in the Model Registry."""

    root: str
    id: str
    dataset: str
    artifact_uri: str
    evaluation: EvaluateResult | None


class _Upload(Stored):
    operation: str


class ModelRegistry:
    """A client for the registered model that `vertex.name` names."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._vertex = settings, settings.vertex
        self._name = f"{parent(self._vertex)}/models/{self._vertex.name}"
        self._api = client(aiplatform_v1.ModelServiceClient, self._vertex)

    def _get(self, name: str) -> Any:
        with contextlib.suppress(exceptions.NotFound):
            return self._api.get_model(name=name, retry=RETRY)
        return None

    def make_default(self, model: Version) -> str:
        """Makes a model the default version, and returns that version's resource name.

        The model and its evaluation are uploaded first, unless the registry already has them.
        """
        alias = f"{self._name}@model-{model.id}"
        found = self._get(alias) or self._upload(model, alias)
        version = f"{found.name.partition('@')[0]}@{found.version_id}"
        self._import_evaluation(model, version)
        if "default" not in found.version_aliases:
            self._api.merge_version_aliases(name=version, version_aliases=["default"], retry=RETRY)
        return version

    def _upload(self, model: Version, alias: str) -> Any:
        # An upload shows in the registry only once it is done, so its operation is stored first.
        note = f"registry/{keys.digest(alias)}.json"
        with contextlib.suppress(DamagedError):
            earlier = store.read(model.root, note, _Upload)
            with contextlib.suppress(exceptions.NotFound):
                wait(earlier.operation)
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
        store.write(model.root, note, _Upload(operation=started.operation.name))
        finish(started)
        return self._api.get_model(name=alias, retry=RETRY)

    def _describe(self, model: Version) -> dict[str, Any]:
        return {
            "display_name": self._vertex.name,
            "version_aliases": [f"model-{model.id}"],
            "version_description": f"Shardline model {model.id}, dataset {model.dataset}",
            "artifact_uri": model.artifact_uri,
            "labels": self._vertex.labels,
            "encryption_spec": encryption(self._vertex),
            "container_spec": {
                "image_uri": vertex.serving_image(self._settings.images),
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

    def _import_evaluation(self, model: Version, version: str) -> None:
        evaluation = model.evaluation
        if evaluation is None or list(
            self._api.list_model_evaluations(parent=version, retry=RETRY)
        ):
            return
        accuracy, matrix = evaluation.accuracy, evaluation.confusion
        metrics: dict[str, object] = {
            # With one label per image, precision and recall over all classes are the accuracy.
            "confidenceMetrics": [
                {"confidenceThreshold": 0, "precision": accuracy, "recall": accuracy}
            ],
            "logLoss": evaluation.log_loss,
            "confusionMatrix": {
                "annotationSpecs": [
                    {"id": str(number), "displayName": name}
                    for number, name in enumerate(matrix.labels)
                ],
                "rows": matrix.rows,
            },
        }
        if evaluation.mean_average_precision is not None:
            metrics = {"auPrc": evaluation.mean_average_precision, "logLoss": evaluation.log_loss}
        described = aiplatform_v1.ModelEvaluation(
            display_name=f"test split of {evaluation.dataset}",
            metrics_schema_uri=_METRICS_SCHEMA,
        )
        described.metrics = metrics
        self._api.import_model_evaluation(parent=version, model_evaluation=described)


class Endpoint:
    """A client for the endpoint whose display name is `vertex.endpoint`."""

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
        """Deploys a version with all the traffic, and undeploys the model's other versions.

        Creates the endpoint if there is none.
        """
        vertex, api = self._vertex, self._api
        if self._find() is None:
            described = {
                "display_name": vertex.endpoint,
                "labels": vertex.labels,
                "encryption_spec": encryption(vertex),
            }
            finish(api.create_endpoint(parent=parent(vertex), endpoint=described))
        endpoint = self._find()
        name, _, number = version.partition("@")
        ours = [d for d in endpoint.deployed_models if d.model.partition("@")[0] == name]
        as_asked = (
            deployed
            for deployed in ours
            if deployed.model_version_id == number
            and deployed.service_account == vertex.endpoint_service_account
            and deployed.dedicated_resources.machine_spec.machine_type == vertex.endpoint_machine
            and deployed.dedicated_resources.max_replica_count == vertex.endpoint_max_replicas
        )
        wanted = next(as_asked, None)
        if wanted is None:
            progress.say(f"Deploying version {number} to the endpoint {vertex.endpoint}.")
            resources = {
                "machine_spec": {"machine_type": vertex.endpoint_machine},
                "min_replica_count": 1,
                "max_replica_count": vertex.endpoint_max_replicas,
            }
            deployed = {
                "model": version,
                "dedicated_resources": resources,
                "service_account": vertex.endpoint_service_account,
            }
            finish(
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
            finish(api.undeploy_model(endpoint=endpoint.name, deployed_model_id=earlier.id))
