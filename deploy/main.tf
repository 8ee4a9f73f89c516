# From an empty project to one that Shardline can run in. docs/cloud.md has the commands.

terraform {
  required_version = ">= 1.6"

  required_providers {
    google = {
      source  = "registry.terraform.io/hashicorp/google"
      version = ">= 7.0, < 8.0"
    }
  }
}

resource "google_project_service" "api" {
  for_each = toset([
    "aiplatform",
    "artifactregistry",
    "cloudresourcemanager",
    "compute",
    "dataflow",
    "iam",
    "iamcredentials",
    "logging",
    "monitoring",
    "serviceusage",
    "storage",
  ])

  project            = var.project
  service            = "${each.key}.googleapis.com"
  disable_on_destroy = false
}

# In one region, with no versions and no retention policy, or Vertex AI could not mount it.
resource "google_storage_bucket" "bucket" {
  project                     = var.project
  name                        = "${var.project}-${var.name}"
  location                    = var.region
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"

  depends_on = [google_project_service.api]
}

resource "google_artifact_registry_repository" "repository" {
  project       = var.project
  location      = var.region
  repository_id = var.name
  format        = "DOCKER"

  depends_on = [google_project_service.api]
}

resource "google_service_account" "pipeline" {
  project      = var.project
  account_id   = "${var.name}-pipeline"
  display_name = "Shardline's steps, training jobs and Dataflow workers"

  depends_on = [google_project_service.api]
}

# It has no role. Vertex AI lets it read its own copy of the model.
resource "google_service_account" "endpoint" {
  project      = var.project
  account_id   = "${var.name}-endpoint"
  display_name = "Shardline's endpoint"

  depends_on = [google_project_service.api]
}
