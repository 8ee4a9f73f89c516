"""The Terraform module, and the images."""

import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

from shardline.pipelines.doctor import VERSION_LABEL
from shardline.pipelines.vertex import doctor
from shardline.settings import parsing
from tests.pipelines import terraform


def test_the_module_is_valid_under_google_s_provider(tmp_path):
    tofu = shutil.which("tofu")
    plugins = Path(tofu or "").parent.parent / "plugins"
    if not tofu or not list(plugins.glob("*/hashicorp/google")):
        pytest.skip("it needs conda-forge's opentofu and terraform-provider-google on the PATH")
    copy = shutil.copytree(
        terraform.FOLDER, tmp_path / "deploy", ignore=shutil.ignore_patterns(".*")
    )
    # Never `plan`, for which the provider would go to Google.
    for command in (["fmt", "-check"], ["init", f"-plugin-dir={plugins}"], ["validate"]):
        variables = os.environ | {"CHECKPOINT_DISABLE": "1"}
        done = subprocess.run(
            [tofu, *command, "-no-color"], cwd=copy, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_module_grants_the_roles_that_doctor_names_and_no_others():
    assert terraform.grants() == {(need.who, need.on, need.role) for need in doctor.NEEDS}
    assert terraform.apis() > set(doctor.APIS)


def test_vertex_ai_s_service_agent_may_run_an_endpoint_as_its_own_account():
    grant = terraform.resources()["google_service_account_iam_member", "agent"]
    assert grant["role"] == "roles/iam.serviceAccountAdmin"
    assert grant["member"].endswith("@gcp-sa-aiplatform.iam.gserviceaccount.com")
    assert "google_service_account.endpoint" in grant["service_account_id"]


def test_its_output_has_only_real_settings_and_its_alert_only_failed_runs():
    keys = terraform.settings_keys()
    assert (
        {"vertex.project", "vertex.service_account", "images.dataflow"}
        < set(keys)
        < set(parsing.KEYS)
    )
    alert = str(terraform.resources()["google_monitoring_alert_policy", "failed_run"])
    assert re.findall(r"PIPELINE_STATE_(\w+)", alert) == ["FAILED"]


def test_the_images_name_this_version_and_those_for_a_cluster_are_not_the_superuser_s():
    text = (terraform.FOLDER.parent / "images/Dockerfile").read_text()
    assert f"LABEL {VERSION_LABEL}={metadata.version('shardline')}\n" in text
    users = {
        re.search(r" AS (\w+)", stage)[1]: re.findall(r"^USER (\d+)", stage, re.M)
        for stage in text.split("\nFROM ")[1:]
    }
    assert users["cpu"] == ["1000"]
    assert users["gpu"] == ["1000"]
    assert users["dataflow"] == ["0"]
