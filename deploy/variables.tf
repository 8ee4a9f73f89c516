variable "project" {
  description = "The id of a project with billing enabled."
  type        = string
}

variable "users" {
  description = "Who pushes images, submits runs and manages schedules, such as user:sam@example.com."
  type        = set(string)
}

variable "alert_emails" {
  description = "Who is told when a run fails. Nobody is told of the others."
  type        = set(string)
  default     = []
}

variable "region" {
  description = "It must offer the accelerator for training."
  type        = string
  default     = "us-central1"
}

variable "name" {
  description = "Names the pipeline, its schedule, its model and what this module makes."
  type        = string
  default     = "shardline"

  validation {
    # A service account's id has at most 30 characters.
    condition     = can(regex("^[a-z]([a-z0-9-]{0,19}[a-z0-9])?$", var.name))
    error_message = "Use at most 21 lowercase letters, digits and hyphens, starting with a letter."
  }
}

variable "source_buckets" {
  description = "The names of other buckets that hold images. The pipeline may only read them."
  type        = set(string)
  default     = []
}

variable "accelerator" {
  description = "The value of train.accelerator: cpu, gpu, or a TPU such as v5e-4, v6e-1 or v6e-16."
  type        = string
  default     = "v5e-1"
}

variable "image_tag" {
  description = "The TAG that is given to make push."
  type        = string
  default     = "v1"
}
