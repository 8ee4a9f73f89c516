"""The documented rules that Vertex AI applies to a pipeline job."""

import json
import re

from google.cloud import aiplatform_v1
from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2

_TYPES = {
    "STRING": lambda value: isinstance(value, str),
    "BOOLEAN": lambda value: isinstance(value, bool),
    "NUMBER_INTEGER": lambda value: not isinstance(value, bool | str) and value == int(value),
    "NUMBER_DOUBLE": lambda value: isinstance(value, int | float),
    "STRUCT": lambda value: isinstance(value, dict),
    "LIST": lambda value: isinstance(value, list),
}
_TOPOLOGIES = {
    f"{family}-{size}": shapes.split()
    for family in ("ct5lp-hightpu", "ct6e-standard")
    for size, shapes in (("1t", "1x1"), ("4t", "2x2 2x4 4x4 4x8 8x8 8x16 16x16"), ("8t", "2x4"))
}
OUTPUT_BYTES = 131_072
PIPELINE_ACCOUNT = "whoever-runs-the-pipeline@my-project.example"


class Refused(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Refused(message)


def check_labels(labels):
    for key, value in labels.items():
        require(re.fullmatch(r"[a-z][a-z0-9_-]{0,63}", key), f"label key {key}")
        require(re.fullmatch(r"[a-z0-9_-]{0,64}", value), f"label value {value}")
        require(key != "vertex-ai-pipelines-run-billing-id", "reserved label")


def check_job(job):
    """Takes the job's protobuf message."""
    document = json_format.MessageToDict(job)
    json_format.ParseDict(document["pipelineSpec"], pipeline_spec_pb2.PipelineSpec())
    require(0 < len(job.display_name) <= 128, "displayName")
    require(job.runtime_config.gcs_output_directory.startswith("gs://"), "gcsOutputDirectory")
    check_labels(job.labels)
    require(re.fullmatch(r"(projects/\d+/global/networks/[-a-z0-9]+)?", job.network), "network")
    for task in tasks(document["pipelineSpec"]).values():
        given = task.get("inputs", {}).get("parameters", {}).get("recipients")
        require(not given or len(given["runtimeValue"]["constant"]) <= 3, "over three recipients")
    declared = document["pipelineSpec"]["root"]["inputDefinitions"]["parameters"]
    given = document["runtimeConfig"].get("parameterValues", {})
    require(given.keys() <= declared.keys(), f"unknown parameters {given.keys() - declared.keys()}")
    for name, parameter in declared.items():
        value = given.get(name, parameter.get("defaultValue"))
        require(
            value is not None and _TYPES[parameter["parameterType"]](value), f"parameter {name}"
        )
    require("IfPresent" not in json.dumps(document), "IfPresent may arrive unresolved")


def check_custom_job(payload):
    job = aiplatform_v1.CustomJob.from_json(json.dumps(payload))
    check_labels(job.labels)
    (pool,) = job.job_spec.worker_pool_specs
    machine = pool.machine_spec
    require(pool.replica_count == 1, "one replica")
    require(machine.tpu_topology in _TOPOLOGIES.get(machine.machine_type, [""]), "tpuTopology")
    require(not (machine.tpu_topology and machine.accelerator_count), "v5e has no acceleratorCount")
    if machine.machine_type == "cloud-tpu":
        require(machine.accelerator_type.name in ("TPU_V2", "TPU_V3"), "acceleratorType")
        require(machine.accelerator_count == 8, "acceleratorCount")
    return job


def check_outputs(text):
    require(len(text.encode()) <= OUTPUT_BYTES, "a task's outputs are over 131,072 bytes")
    json_format.Parse(text, pipeline_spec_pb2.ExecutorOutput())


def tasks(spec):
    """Every task of a spec, by name, from all its levels."""
    levels = [spec["root"], *spec["components"].values()]
    return {
        name: task
        for level in levels
        for name, task in level.get("dag", {}).get("tasks", {}).items()
    }


def render(spec, task_name, parameters, artifacts, folder):
    """A task's command line as the service builds it: constants, defaults and placeholders."""
    task = tasks(spec)[task_name]
    component = spec["components"][task["componentRef"]["name"]]
    values = {
        name: parameter["defaultValue"]
        for name, parameter in component["inputDefinitions"]["parameters"].items()
        if "defaultValue" in parameter
    }
    for name, given in task["inputs"]["parameters"].items():
        constant = given.get("runtimeValue", {}).get("constant")
        require(not isinstance(constant, list | dict) or "{{$" not in str(constant), name)
        values[name] = (
            given["runtimeValue"]["constant"] if "runtimeValue" in given else parameters[name]
        )
    if values.get("service_account") == "{{$.pipeline_service_account}}":
        values["service_account"] = PIPELINE_ACCOUNT
    outputs = {"artifacts": {}} | component["outputDefinitions"]

    def described(name, uri, definitions):
        title = definitions["artifacts"][name]["artifactType"]["schemaTitle"]
        return {"artifacts": [{"name": name, "uri": uri, "type": {"schemaTitle": title}}]}

    executor_input = json.dumps(
        {
            "inputs": {
                "parameterValues": values,
                "artifacts": {
                    n: described(n, uri, component["inputDefinitions"])
                    for n, uri in artifacts.items()
                },
            },
            "outputs": {
                "artifacts": {
                    n: described(n, f"{folder}/{n}", outputs) for n in outputs["artifacts"]
                },
                "outputFile": f"{folder}/executor_output.json",
            },
        }
    )

    def parameter(match):
        value = values[match[1]]
        return value if isinstance(value, str) else json.dumps(value)

    container = spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
    return [
        re.sub(r"\{\{\$\.inputs\.parameters\['(\w+)'\]\}\}", parameter, argument).replace(
            "{{$.json_escape[1]}}", json.dumps(executor_input)[1:-1]
        )
        for argument in (*container["command"], *container["args"])
    ]
