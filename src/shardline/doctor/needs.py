"""What a Google Cloud project must offer. The Terraform module in deploy/ grants exactly this."""

from typing import Literal, NamedTuple

APIS = ("aiplatform", "artifactregistry", "compute", "dataflow", "storage")
"""Of a run. The module also enables those for these checks and for its alert."""

Principal = Literal["user", "pipeline"]
Resource = Literal["project", "bucket", "source", "repository", "pipeline", "endpoint"]
"""The last two are those service accounts."""


class Need(NamedTuple):
    """The permissions that are checked, and the narrowest predefined role that has them."""

    who: Principal
    on: Resource
    role: str
    permissions: tuple[str, ...]


def _each(prefix: str, names: str) -> tuple[str, ...]:
    return tuple(f"{prefix}.{name}" for name in names.split())


_OBJECTS = _each("storage.objects", "create delete get list")
_ACT_AS = ("iam.serviceAccounts.actAs",)

NEEDS = (
    Need(
        "user",
        "project",
        "roles/aiplatform.user",
        _each("aiplatform", "pipelineJobs.create pipelineJobs.get schedules.create"),
    ),
    Need(
        "user", "project", "roles/serviceusage.serviceUsageConsumer", ("serviceusage.services.use",)
    ),
    Need("user", "bucket", "roles/storage.objectUser", _OBJECTS),
    Need("user", "bucket", "roles/storage.legacyBucketReader", ("storage.buckets.get",)),
    Need(
        "user",
        "repository",
        "roles/artifactregistry.writer",
        ("artifactregistry.repositories.uploadArtifacts",),
    ),
    Need("user", "pipeline", "roles/iam.serviceAccountUser", _ACT_AS),
    Need(
        "user",
        "pipeline",
        "roles/iam.serviceAccountTokenCreator",
        ("iam.serviceAccounts.getAccessToken",),
    ),
    Need("user", "endpoint", "roles/iam.serviceAccountUser", _ACT_AS),
    Need(
        "pipeline",
        "project",
        "roles/aiplatform.user",
        _each("aiplatform", "customJobs.create metadataStores.get models.upload endpoints.deploy"),
    ),
    Need(
        "pipeline", "project", "roles/dataflow.developer", _each("dataflow.jobs", "create cancel")
    ),
    Need("pipeline", "project", "roles/dataflow.worker", ("dataflow.workItems.lease",)),
    Need("pipeline", "bucket", "roles/storage.objectUser", _OBJECTS),
    Need("pipeline", "bucket", "roles/storage.legacyBucketReader", ("storage.buckets.get",)),
    Need("pipeline", "source", "roles/storage.objectViewer", _each("storage.objects", "get list")),
    Need(
        "pipeline",
        "repository",
        "roles/artifactregistry.reader",
        ("artifactregistry.repositories.downloadArtifacts",),
    ),
    Need("pipeline", "pipeline", "roles/iam.serviceAccountUser", _ACT_AS),
    Need("pipeline", "endpoint", "roles/iam.serviceAccountUser", _ACT_AS),
)
OPTIONAL_ROLES = (
    "roles/artifactregistry.writer",
    "roles/iam.serviceAccountTokenCreator",
    "roles/serviceusage.serviceUsageConsumer",
)
"""For pushing images and for these checks. A run does without."""
