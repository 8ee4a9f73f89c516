"""The pipeline on the user's own Kubeflow Pipelines cluster."""
