resource "google_monitoring_notification_channel" "email" {
  for_each = var.alert_emails

  project      = var.project
  display_name = each.key
  type         = "email"
  labels       = { email_address = each.key }

  depends_on = [google_project_service.api]
}

# A run that finds nothing new, or keeps a model out, has not failed.
resource "google_monitoring_alert_policy" "failed_run" {
  project               = var.project
  display_name          = "A run of ${var.name} failed"
  combiner              = "OR"
  notification_channels = [for channel in google_monitoring_notification_channel.email : channel.id]

  conditions {
    display_name = "The pipeline job ended FAILED"

    condition_matched_log {
      filter = <<-FILTER
        resource.type="aiplatform.googleapis.com/PipelineJob"
        jsonPayload.state="PIPELINE_STATE_FAILED"
        (resource.labels.pipeline_job_id:"${var.name}" OR jsonPayload.pipelineName:"${var.name}")
      FILTER
    }
  }

  alert_strategy {
    auto_close = "1800s"

    notification_rate_limit {
      period = "300s"
    }
  }

  documentation {
    content = "`shardline status --root ${local.root}` says why."
  }

  depends_on = [google_project_service.api]
}
