"""Runs a compiled spec as a cluster does, after KFP's driver and launcher (backend/src/v2).

Each step has a disk of its own. All that outlasts it is what the launcher uploads, and what it
wrote to a volume that the spec mounts.
"""

import graphlib
import json
import os
import re
import shutil
import subprocess
import uuid
from pathlib import Path

from tests import forked
from tests.fakes.vertex_rules import require

_BUCKET = "minio://mlpipeline/v2/artifacts"
_MOVE_ARTIFACTS = """
import sys
if "kfp.dsl.executor_main" in sys.orig_argv:
    from kfp.dsl.types import artifact_types
    artifact_types._MINIO_LOCAL_MOUNT_PREFIX = {!r}
"""


class Cluster:
    """`paths` are the places where the pods may mount something; outside a step they are empty."""

    def __init__(self, folder, paths, claims, secrets=None, version=(2, 18)):
        self.version = version
        self.folder, self._paths, self._claims, self._secrets = folder, paths, claims, secrets or {}
        self.artifacts, self.pods = {}, {}

    def run(self, spec, platform, parameters, name="A run"):
        """Returns the names of the steps that ran."""
        self._spec, self._id, self.pods = spec, str(uuid.uuid4()), {}
        self._configs = (
            platform.get("platforms", {}).get("kubernetes", {}).get("deploymentSpec", {})
        )
        job = self._id if self.version >= (2, 5) else "the same for all runs of a schedule"
        self._whole = {
            "{{$.pipeline_job_name}}": name,
            "{{$.pipeline_job_uuid}}": job.replace(" ", "-"),
        }
        self._dag(spec["root"], _defaults(spec["root"]) | parameters)
        return list(self.pods)

    def stored(self, artifact):
        """Where the bucket keeps it."""
        return self.folder / "bucket" / artifact["uri"].removeprefix("minio://")

    def _dag(self, component, given):
        tasks, outputs = component["dag"]["tasks"], {}
        order = {name: task.get("dependentTasks", ()) for name, task in tasks.items()}
        for name in graphlib.TopologicalSorter(order).static_order():
            task, inputs = tasks[name], tasks[name].get("inputs", {})
            values = {
                k: self._value(v, given, outputs) for k, v in inputs.get("parameters", {}).items()
            }
            require(not task.get("cachingOptions"), f"{name} would be cached")
            if condition := task.get("triggerPolicy", {}).get("condition"):
                key, constant = re.fullmatch(
                    r"inputs.parameter_values\['(.+)'\] != '(.*)'", condition
                ).groups()
                if values[key] == constant:
                    continue
            inner = self._spec["components"][task["componentRef"]["name"]]
            if "dag" in inner:
                self._dag(inner, values)
            else:
                sources = {
                    k: v["taskOutputArtifact"] for k, v in inputs.get("artifacts", {}).items()
                }
                artifacts = {
                    k: self.artifacts[v["producerTask"]][v["outputArtifactKey"]]
                    for k, v in sources.items()
                }
                outputs[name] = self._pod(name, inner, _defaults(inner) | values, artifacts)

    def _value(self, source, given, outputs):
        if "componentInputParameter" in source:
            return given[source["componentInputParameter"]]
        if produced := source.get("taskOutputParameter"):
            return outputs[produced["producerTask"]][produced["outputParameterKey"]]
        constant = source["runtimeValue"]["constant"]
        if isinstance(constant, str):  # A placeholder is filled in only if it is the whole text.
            constant = self._whole.get(constant, constant)
            require("{{$." not in constant, f"a step would get the text {constant}")
        return constant

    def _pod(self, name, component, values, inputs):
        label, disk = component["executorLabel"], self.folder / "pods" / f"{self._id}-{name}"
        container = self._spec["deploymentSpec"]["executors"][label]["container"]
        config = self._configs.get("executors", {}).get(label, {})
        self.pods[name] = container | config

        def local(artifact):
            return disk / "minio" / artifact["uri"].removeprefix("minio://")

        prefix, definitions = (
            f"{_BUCKET}/{self._id}/{name}/",
            component.get("outputDefinitions", {}),
        )
        made = {
            key: {"name": "", "uri": prefix + key, "type": kind["artifactType"], "metadata": {}}
            for key, kind in definitions.get("artifacts", {}).items()
        }
        for folder in (disk / "tmp", *(local(artifact).parent for artifact in made.values())):
            folder.mkdir(parents=True, exist_ok=True)
        for artifact in inputs.values():
            _copy(self.stored(artifact), local(artifact))
        result = disk / "tmp/output_metadata.json"
        executor_input = {
            "inputs": {"parameterValues": values, "artifacts": _listed(inputs)},
            "outputs": {"artifacts": _listed(made), "outputFile": str(result)},
        }
        as_doubles = json.dumps(json.loads(json.dumps(executor_input), parse_int=float))
        command = [
            part.replace("{{$}}", as_doubles)
            for part in (*container["command"], *container["args"])
        ]
        self._execute(command, disk, container, config)

        written = json.loads(result.read_text())
        for key, listed in written.get("artifacts", {}).items():
            made[key] |= {k: v for k, v in listed["artifacts"][0].items() if v}
        for key, artifact in made.items():
            # The launcher refuses a bucket's URI outside its own, and leaves any other unread.
            require(artifact["uri"].startswith(prefix), f"{key} points at {artifact['uri']}")
            _copy(local(artifact), self.stored(artifact))
        shutil.rmtree(disk)
        self.artifacts[name], parameters = made, written.get("parameterValues", {})
        require(
            parameters.keys() >= definitions.get("parameters", {}).keys(), "an output is missing"
        )
        return parameters

    def _execute(self, command, disk, container, config):
        (disk / "sitecustomize.py").write_text(_MOVE_ARTIFACTS.format(f"{disk}/minio/"))
        variables = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")}
        variables |= {
            "PATH": forked.first_on_path(),
            "PYTHONPATH": f"{disk}{os.pathsep}{os.environ['PYTHONPATH']}",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:1",  # Should the secret fail to replace it.
            "AWS_EC2_METADATA_DISABLED": "true",
            "KFP_POD_NAME": f"{self._id}-retry-system-container-impl-{len(self.pods)}",
            **dict.fromkeys(("HOME", "TMPDIR"), str(disk / "tmp")),
            **{pair["name"]: pair["value"] for pair in container.get("env", ())},
        }
        for use in config.get("secretAsEnv", ()):
            secret = self._secrets[use["secretName"]]
            wanted = [key for key in use["keyToEnv"] if key["secretKey"] in secret]
            may_lack = use.get("optional") and self.version >= (2, 15)  # Earlier drivers drop it.
            require(may_lack or wanted == use["keyToEnv"], "the pod never starts")
            variables |= {key["envVar"]: secret[key["secretKey"]] for key in wanted}
        for use in config.get("secretAsVolume", ()):  # The pod's root folder is its disk.
            (mounted := disk / use["mountPath"].lstrip("/")).mkdir(parents=True)
            for key, value in self._secrets[use["secretName"]].items():
                (mounted / key).write_text(value)
            variables = {
                k: str(mounted) if v == use["mountPath"] else v for k, v in variables.items()
            }
        for mount in config.get("pvcMount", ()):
            Path(mount["mountPath"]).symlink_to(self._claims[mount["constant"]])
        try:
            done = subprocess.run(command, cwd=disk, env=variables, capture_output=True, text=True)
            require(not done.returncode, done.stderr[-2000:])
        finally:
            for path in self._paths:
                path.unlink() if path.is_symlink() else shutil.rmtree(path, ignore_errors=True)


def _defaults(component):
    declared = component.get("inputDefinitions", {}).get("parameters", {})
    return {name: p["defaultValue"] for name, p in declared.items() if "defaultValue" in p}


def _listed(artifacts):
    return {key: {"artifacts": [artifact]} for key, artifact in artifacts.items()}


def _copy(source, target):
    """A step need not write a file for an artifact."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.exists():
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target)
