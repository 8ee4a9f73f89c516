"""The REST API of Kubeflow Pipelines for several users, after its v2beta1 description."""

import json
import re
import uuid

import kfp_server_api as api
from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2

from tests.fakes.server import Server, as_json, error
from tests.fakes.vertex_rules import Refused, require

NAMESPACE = "team"


class FakeKubeflow(Server):
    def __init__(self):
        super().__init__()
        self.violations, self.on_poll = [], lambda run: None
        self.version, self.tokens = "2.18.0", []
        self.stored = {"experiments": {}, "runs": {}, "recurringruns": {}}

    def answer(self, request):
        match = re.fullmatch(r"/apis/v2beta1/(\w+)(?:/([\w-]+))?(?::(\w+))?", request.path)
        kind, id, verb = match.groups()
        self.tokens.append(request.headers.get("authorization"))
        try:
            with self.lock:
                if kind == "healthz":
                    return as_json(
                        {"commit_sha": "0", "tag_name": self.version, "multi_user": True}
                    )
                if id:
                    return self._one(request.method, kind, id, verb)
                if request.method == "POST":
                    return self._create(kind, json.loads(request.body))
                return self._list(kind, request.query)
        except KeyError as missing:
            return error(404, f"{missing} not found")
        except (Refused, json_format.ParseError) as refusal:
            self.violations.append(str(refusal))
            return error(400, str(refusal))

    def _one(self, method, kind, id, verb):
        item = self.stored[kind][id]
        if method == "DELETE":
            del self.stored[kind][id]
        elif verb:
            item["status"] = {"enable": "ENABLED", "disable": "DISABLED"}[verb]
        elif kind == "runs":
            self.on_poll(item)
        return as_json(item if method == "GET" else {})

    def _list(self, kind, query):
        """One to a page."""
        if query.get("namespace") != NAMESPACE:
            return error(400, "Namespace cannot be empty in multi-user mode")
        wanted = [
            p["stringValue"] for p in json.loads(query.get("filter", "{}")).get("predicates", ())
        ]
        found = [
            item for item in self.stored[kind].values() if wanted in ([], [item["display_name"]])
        ]
        start = int(query.get("page_token") or 0)
        more = {"next_page_token": str(start + 1)} if start + 1 < len(found) else {}
        return as_json({kind.replace("gr", "gR"): found[start : start + 1], **more})

    def _create(self, kind, item):
        name = {"experiments": "experiment", "runs": "run", "recurringruns": "recurring_run"}[kind]
        model = getattr(api, f"V2beta1{name.title().replace('_', '')}")
        require(item.keys() <= set(model.attribute_map.values()) and item["display_name"], name)
        if kind == "experiments":
            require(item.get("namespace") == NAMESPACE, "namespace")
        else:
            require(item["experiment_id"] in self.stored["experiments"], "experiment_id")
            _check_spec(item)
        if kind == "recurringruns":
            cron = item["trigger"]["cron_schedule"]["cron"].split()
            require(len(cron) == 6 and "7" not in cron[5], "cron")
            require(1 <= int(item["max_concurrency"]) <= 10, "max_concurrency")
            item["status"] = f"{item['mode']}D"
        id, count = str(uuid.uuid4()), len(self.requests)
        time = f"2030-01-01T00:{count // 60:02}:{count % 60:02}Z"
        self.stored[kind][id] = item | {f"{name}_id": id, "created_at": time}
        return as_json(self.stored[kind][id])


def documents(item):
    """The pipeline's and the platform's. The second is left out where it is empty."""
    spec = item["pipeline_spec"]
    return spec.get("pipeline_spec", spec), spec.get("platform_spec", {})


def numbers(version):
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _check_spec(item):
    pipeline, platform = documents(item)
    json_format.ParseDict(pipeline, pipeline_spec_pb2.PipelineSpec())
    json_format.ParseDict(platform, pipeline_spec_pb2.PlatformSpec())
    declared = pipeline["root"]["inputDefinitions"]["parameters"]
    require(item["runtime_config"]["parameters"].keys() <= declared.keys(), "unknown parameters")
