"""The rest of a Google Cloud project: IAM, enabled APIs, a bucket's settings and a registry."""

import hashlib
import json
import re
import urllib.parse

from tests.fakes.server import as_json, error
from tests.fakes.vertex import PARENT, FakeVertex

PIPELINE, ENDPOINT = (f"{name}@my-project.iam.gserviceaccount.com" for name in ("runs", "serves"))
_RESOURCES = {
    "project": "/v1/projects/my-project:testIamPermissions",
    "repository": f"/v1/{PARENT}/repositories/images:testIamPermissions",
    "pipeline": f"/v1/projects/-/serviceAccounts/{PIPELINE}:testIamPermissions",
    "endpoint": f"/v1/projects/-/serviceAccounts/{ENDPOINT}:testIamPermissions",
    "bucket": "/storage/v1/b/bucket/iam/testPermissions",
    "source": "/storage/v1/b/photos/iam/testPermissions",
}


def _each(prefix, names):
    return {f"{prefix}.{name}" for name in names.split()}


# Part of each predefined role, from the reference of IAM's roles.
ROLES = {
    "aiplatform.user": _each(
        "aiplatform",
        "customJobs.create customJobs.get endpoints.create endpoints.deploy metadataStores.get "
        "models.upload pipelineJobs.create pipelineJobs.get schedules.create schedules.delete",
    ),
    "artifactregistry.reader": _each("artifactregistry.repositories", "downloadArtifacts get"),
    "artifactregistry.writer": _each(
        "artifactregistry.repositories", "downloadArtifacts get uploadArtifacts"
    ),
    "dataflow.developer": _each("dataflow.jobs", "cancel create get list"),
    "dataflow.worker": _each("dataflow.workItems", "lease sendMessage update"),
    "iam.serviceAccountTokenCreator": _each("iam.serviceAccounts", "get getAccessToken signBlob"),
    "iam.serviceAccountUser": _each("iam.serviceAccounts", "actAs get list"),
    "serviceusage.serviceUsageConsumer": _each("serviceusage.services", "get list use"),
    "storage.legacyBucketReader": {"storage.buckets.get", "storage.objects.list"},
    "storage.objectUser": _each("storage.objects", "create delete get list update"),
    "storage.objectViewer": _each("storage.objects", "get list"),
}


class FakeProject(FakeVertex):
    """`grants` are (who, resource, role). Cloud Storage's objects are those of `storage`."""

    def __init__(self, storage):
        super().__init__()
        self._storage, self._blobs = storage, {}
        self.grants, self.apis, self.images = set(), set(), {}
        self.bucket = {"location": "US-CENTRAL1"}

    def _held(self, who, resource):
        """Roles on the project reach everything in it."""
        roles = (r for w, on, r in self.grants if w == who and on in (resource, "project"))
        return set().union(*(ROLES[role.removeprefix("roles/")] for role in roles))

    def answer(self, request):
        who = "pipeline" if request.headers.get("authorization") == "Bearer as-pipeline" else "user"
        for resource in (name for name, path in _RESOURCES.items() if path == request.path):
            query = urllib.parse.parse_qs(urllib.parse.urlsplit(request.target).query)
            asked = (json.loads(request.body) if request.method == "POST" else query)["permissions"]
            held = sorted(self._held(who, resource).intersection(asked))
            return as_json({"permissions": held} if held else {})
        if request.path == f"/v1/projects/-/serviceAccounts/{PIPELINE}:generateAccessToken":
            may = "iam.serviceAccounts.getAccessToken" in self._held(who, "pipeline")
            return as_json({"accessToken": "as-pipeline"}) if may else error(403, "denied")
        if match := re.fullmatch(
            r"/v1/projects/my-project/services/(\w+)\.googleapis\.com", request.path
        ):
            return as_json({"state": "ENABLED" if match[1] in self.apis else "DISABLED"})
        if match := re.fullmatch(r"/storage/v1/b/([^/]+)", request.path):
            return as_json(self.bucket) if match[1] == "bucket" else error(404, "no such bucket")
        if request.path.startswith(("/v2/", "/token")):
            return self._registry(request)
        return (self._storage if "storage/" in request.path else super()).answer(request)

    def push(self, name, version, user="", architectures=("amd64",)):
        def store(document):
            digest = f"sha256:{hashlib.sha256(json.dumps(document).encode()).hexdigest()}"
            self._blobs[digest] = document
            return {"digest": digest}

        config = {"User": user, "Labels": version and {"org.opencontainers.image.version": version}}
        platforms = [{"os": "linux", "architecture": name} for name in architectures]
        manifests = [{"config": store(p | {"config": config})} for p in platforms]
        listed = [store(m) | {"platform": p} for m, p in zip(manifests, platforms, strict=True)]
        self.images[name] = {"manifests": listed} if listed[1:] else manifests[0]

    def _registry(self, request):
        if request.path == "/token":
            return as_json({"token": "anyone"})
        if "authorization" not in request.headers:
            refusal = error(401, "authentication required")
            refusal.headers["WWW-Authenticate"] = (
                f'Bearer realm="{self.url}/token",service="registry"'
            )
            return refusal
        *_, name, _, reference = request.path.split("/")
        found = self._blobs.get(reference) or self.images.get(f"{name}:{reference}")
        return as_json(found) if found else error(404, "MANIFEST_UNKNOWN")
