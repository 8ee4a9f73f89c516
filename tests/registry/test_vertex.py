import shutil

import pytest

from shardline import ShardlineError
from shardline.registry import champion, journal
from shardline.steps import promoting
from tests import helpers

SETTINGS = {
    **helpers.CLOUD,
    **helpers.QUICK,
    "vertex.enabled": True,
    "vertex.endpoint": 'the "live" one',
}


@pytest.mark.slow
def test_the_default_version_and_the_endpoint_follow_the_champion(vertex, source, root):
    first = helpers.run(source, root, SETTINGS)["training"]
    (version,) = vertex.versions
    assert version.artifact_uri == f"{first['folder']}/saved_model"
    assert (root / first["folder"] / "saved_model/1/saved_model.pb").is_file()
    assert version.container_spec.image_uri == "registry.example/images/shardline-serving:v1"
    assert version.container_spec.predict_route == "/v1/models/classifier:predict"

    (run,) = journal.all_runs(str(root))
    assert promoting.promote(
        helpers.rejoin(root, run.id), run.result(journal.EVALUATE)
    ).registered.endswith("/shardline@1")
    untrained = SETTINGS | helpers.LINEAR | {"train.learning_rate": 1e-9}
    assert helpers.run(source, root, untrained)["status"] == "kept"
    assert len(vertex.versions) == 1
    assert len(vertex.evaluations["1"]) == 1
    assert vertex.serving() == {"1": 100}

    second = helpers.run(source, root, {**SETTINGS, "train.seed": 1})["training"]
    assert set(vertex.version("shardline").version_aliases) == {
        "default",
        f"model-{second['model']}",
    }
    assert vertex.serving() == {"2": 100}
    assert len(vertex.evaluations["2"][0].metrics.struct_value["confusionMatrix"]["rows"]) == 3

    promoting.rollback(str(shutil.copytree(root, root.with_name("copy"))))
    assert vertex.serving() == {"2": 100}, "a copy of the root steers nothing"
    assert promoting.rollback(str(root)).registered.endswith("/shardline@1")
    assert vertex.version("shardline").version_id == "1"
    assert vertex.serving() == {"1": 100}
    assert len(vertex.versions) == 2


@pytest.mark.slow
@pytest.mark.parametrize("call", [("GET", "operations"), ("POST", "deployModel")])
def test_the_next_run_finishes_a_registration_that_failed_without_repeating_it(
    vertex, source, root, call
):
    vertex.fail(*call, 403)
    with pytest.raises(ShardlineError, match="Vertex AI answered"):
        helpers.run(source, root, SETTINGS)
    assert helpers.run(source, root, SETTINGS)["status"] == "kept"
    assert [method for method, path in vertex.requests if path.endswith(":upload")] == ["POST"]
    assert champion.current(str(root)).number == 1
    assert vertex.serving() == {"1": 100}


@pytest.mark.slow
def test_an_operation_s_own_error_is_reported_and_the_endpoint_has_its_own_account(
    vertex, source, root
):
    accounts = {
        "vertex.service_account": "runs@a.example",
        "vertex.endpoint_service_account": "serves@a.example",
    }
    vertex.operation_error = "The image cannot be pulled."
    with pytest.raises(ShardlineError, match="Vertex AI failed: The image cannot be pulled"):
        helpers.run(source, root, SETTINGS | accounts)
    vertex.operation_error = None
    helpers.run(source, root, SETTINGS | accounts)
    (endpoint,) = vertex.endpoints.values()
    assert [model.service_account for model in endpoint.deployed_models] == ["serves@a.example"]
    assert endpoint.deployed_models[0].dedicated_resources.max_replica_count == 4


@pytest.mark.slow
def test_a_local_run_registers_nothing_though_its_settings_name_a_project(vertex, source, root):
    assert helpers.run(source, root, {**SETTINGS, "vertex.enabled": False})["status"] == "promoted"
    assert vertex.requests == []


def test_with_no_new_data_enabling_vertex_ai_or_an_endpoint_deploys_the_champion(
    vertex, source, root
):
    def run(**changes):
        ended = helpers.run(source, root, SETTINGS | {f"vertex.{k}": v for k, v in changes.items()})
        return ended["status"], len(vertex.versions), len(list(root.glob("models/*")))

    assert run(enabled=False) == ("promoted", 0, 1)
    assert run(endpoint="") == ("unchanged", 1, 1)
    assert vertex.endpoints == {}
    assert run() == ("unchanged", 1, 1)
    assert vertex.serving() == {"1": 100}
    vertex.requests.clear()
    assert run() == ("unchanged", 1, 1)
    assert vertex.requests == []
    run(endpoint_machine="n1-standard-4")
    (endpoint,) = vertex.endpoints.values()
    (deployed,) = endpoint.deployed_models
    assert deployed.dedicated_resources.machine_spec.machine_type == "n1-standard-4"
