# Who may do what. `shardline doctor` checks the same, and a test keeps the two alike.

locals {
  members = merge(
    { for member in var.users : member => { who = "user", member = member } },
    { pipeline = { who = "pipeline", member = google_service_account.pipeline.member } },
  )

  # By the resource, and then by who gets the role.
  roles = {
    project = {
      user     = ["roles/aiplatform.user", "roles/serviceusage.serviceUsageConsumer"]
      pipeline = ["roles/aiplatform.user", "roles/dataflow.developer", "roles/dataflow.worker"]
    }
    # The roles for objects lack storage.buckets.get.
    bucket = {
      user     = ["roles/storage.objectUser", "roles/storage.legacyBucketReader"]
      pipeline = ["roles/storage.objectUser", "roles/storage.legacyBucketReader"]
    }
    repository = {
      user     = ["roles/artifactregistry.writer"]
      pipeline = ["roles/artifactregistry.reader"]
    }
    # The pipeline acts as itself to start the training job and Dataflow. Users make tokens for it
    # so that `shardline doctor` can ask what it may do.
    pipeline = {
      user     = ["roles/iam.serviceAccountUser", "roles/iam.serviceAccountTokenCreator"]
      pipeline = ["roles/iam.serviceAccountUser"]
    }
    endpoint = {
      user     = ["roles/iam.serviceAccountUser"]
      pipeline = ["roles/iam.serviceAccountUser"]
    }
  }

  grants = {
    for resource, roles in local.roles : resource => merge([
      for key, one in local.members : {
        for role in roles[one.who] : "${key} ${role}" => { member = one.member, role = role }
      }
    ]...)
  }
}

resource "google_project_iam_member" "project" {
  for_each = local.grants.project

  project = var.project
  member  = each.value.member
  role    = each.value.role
}

resource "google_storage_bucket_iam_member" "bucket" {
  for_each = local.grants.bucket

  bucket = google_storage_bucket.bucket.name
  member = each.value.member
  role   = each.value.role
}

resource "google_artifact_registry_repository_iam_member" "repository" {
  for_each = local.grants.repository

  project    = var.project
  location   = var.region
  repository = google_artifact_registry_repository.repository.name
  member     = each.value.member
  role       = each.value.role
}

resource "google_service_account_iam_member" "pipeline" {
  for_each = local.grants.pipeline

  service_account_id = google_service_account.pipeline.name
  member             = each.value.member
  role               = each.value.role
}

resource "google_service_account_iam_member" "endpoint" {
  for_each = local.grants.endpoint

  service_account_id = google_service_account.endpoint.name
  member             = each.value.member
  role               = each.value.role
}

# Vertex AI's service agent needs this to run an endpoint as an account of ours. The agent must
# exist by then; docs/cloud.md has the command.
data "google_project" "ours" {
  project_id = var.project
}

resource "google_service_account_iam_member" "agent" {
  service_account_id = google_service_account.endpoint.name
  member             = "serviceAccount:service-${data.google_project.ours.number}@gcp-sa-aiplatform.iam.gserviceaccount.com"
  role               = "roles/iam.serviceAccountAdmin"
}

resource "google_storage_bucket_iam_member" "source" {
  for_each = var.source_buckets

  bucket = each.key
  member = google_service_account.pipeline.member
  role   = "roles/storage.objectViewer"
}
