"""Has a Vertex AI endpoint serve one version of a model. Calling it again does no harm."""

import json
from typing import Any

from google.cloud import aiplatform_v1

from shardline import progress
from shardline.cloud.vertex import RETRY, client, encryption, finish, parent
from shardline.errors import InputError
from shardline.settings import Vertex


class Endpoint:
    """The endpoint whose display name is `vertex.endpoint`."""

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
        """Gives this version all the traffic. Creates the endpoint if there is none."""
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
        )
        wanted = next(as_asked, None)
        if wanted is None:
            progress.say(f"Deploying version {number} to the endpoint {vertex.endpoint}.")
            resources = {
                "machine_spec": {"machine_type": vertex.endpoint_machine},
                "min_replica_count": 1,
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
