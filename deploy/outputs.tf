locals {
  root     = "${google_storage_bucket.bucket.url}/root"
  registry = google_artifact_registry_repository.repository.registry_uri
}

output "settings" {
  description = "Shardline's settings file."
  value = yamlencode({
    "vertex.project"                  = var.project
    "vertex.region"                   = var.region
    "vertex.name"                     = var.name
    "vertex.service_account"          = google_service_account.pipeline.email
    "vertex.endpoint_service_account" = google_service_account.endpoint.email
    "train.accelerator"               = var.accelerator
    "images.cpu"                      = "${local.registry}/shardline-cpu:${var.image_tag}"
    "images.tpu"                      = "${local.registry}/shardline-tpu:${var.image_tag}"
    "images.jax"                      = "${local.registry}/shardline-jax:${var.image_tag}"
    "images.gpu"                      = "${local.registry}/shardline-gpu:${var.image_tag}"
    "images.dataflow"                 = "${local.registry}/shardline-dataflow:${var.image_tag}"
    "images.serving"                  = "${local.registry}/shardline-serving:${var.image_tag}"
  })
}

output "bucket" {
  description = "For the images and the root."
  value       = google_storage_bucket.bucket.url
}

output "root" {
  description = "The value of --root."
  value       = local.root
}

output "registry" {
  description = "The REGISTRY for make push."
  value       = local.registry
}
