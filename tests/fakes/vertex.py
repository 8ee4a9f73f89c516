"""Vertex AI's REST API. Every request is parsed into the SDK's own message types, and checked."""

import itertools
import json
import re

from google.cloud import aiplatform_v1 as api
from google.protobuf import json_format

from tests.fakes import vertex_rules as rules
from tests.fakes.server import Server, as_json, error
from tests.fakes.vertex_rules import require

PARENT = "projects/my-project/locations/us-central1"
_TYPES = "type.googleapis.com/google.cloud.aiplatform.v1"


def parse(kind, request):
    """Refuses unknown fields."""
    return json_format.Parse(request.body or b"{}", kind.pb()())


def reply(message):
    return as_json(json_format.MessageToDict(message))


class FakeVertex(Server):
    def __init__(self):
        super().__init__()
        self.violations = []
        self.jobs, self.schedules, self.endpoints = {}, {}, {}
        self.versions, self.evaluations = [], {}
        self.on_poll = lambda job: None
        self.custom_jobs, self.operation_error = {}, None
        self._operations, self._numbers = {}, itertools.count(1)

    def answer(self, request):
        routes = [
            ("GET", r"(?:\w+/[\w-]+/)?operations/(\d+)", self._get_operation),
            ("POST", "customJobs", self._create_custom_job),
            ("GET", r"customJobs/(\d+)", self._get_custom_job),
            ("POST", "pipelineJobs", self._create_job),
            ("GET", "pipelineJobs/(.+)", self._get_job),
            ("POST", "schedules", self._create_schedule),
            ("GET", "schedules", self._list_schedules),
            ("POST", r"schedules/(\d+):(pause|resume)", self._switch_schedule),
            ("DELETE", r"schedules/(\d+)", self._delete_schedule),
            ("POST", "models:upload", self._upload_model),
            ("POST", "models/([^/]+):mergeVersionAliases", self._merge_aliases),
            ("POST", "models/([^/]+)/evaluations:import", self._import_evaluation),
            ("GET", "models/([^/]+)/evaluations", self._list_evaluations),
            ("GET", "models/([^/]+)", lambda _, name: reply(self.version(name))),
            ("POST", "endpoints", self._create_endpoint),
            ("GET", "endpoints", self._list_endpoints),
            ("POST", r"endpoints/(\d+):deployModel", self._deploy),
            ("POST", r"endpoints/(\d+):undeployModel", self._undeploy),
            ("PATCH", r"endpoints/(\d+)", self._update_endpoint),
        ]
        try:
            for method, pattern, handler in routes:
                match = re.fullmatch(f"/v1/{PARENT}/{pattern}", request.path)
                if match and method == request.method:
                    with self.lock:
                        return handler(request, *match.groups())
            raise rules.Refused(f"no such call: {request.method} {request.path}")
        except KeyError as missing:
            return error(404, f"{missing} not found")
        except (rules.Refused, json_format.ParseError) as refusal:
            self.violations.append(str(refusal))
            return error(400, str(refusal))

    def _later(self, effect, kind, owner=""):
        """An operation, which takes effect only when it has been looked at three times."""
        number = str(next(self._numbers))
        operation = {
            "name": f"{PARENT}/{owner}operations/{number}",
            "metadata": {"@type": f"{_TYPES}.{kind}OperationMetadata", "genericMetadata": {}},
        }
        self._operations[number] = operation, [effect, lambda: None, lambda: None]
        return as_json(operation)

    def _get_operation(self, _, number):
        operation, polls = self._operations[number]
        if len(polls) == 1 and self.operation_error:
            operation["error"], polls[0] = (
                {"code": 9, "message": self.operation_error},
                lambda: None,
            )
        if polls:
            polls.pop()()
        if not polls and "error" not in operation:
            # The service may be newer than the client, whose parser refuses a type that it lacks.
            operation["response"] = {"@type": f"{_TYPES}.NewerResponse"}
        return as_json(operation if polls else operation | {"done": True})

    def _create_custom_job(self, request):
        job, number = parse(api.CustomJob, request), str(next(self._numbers))
        rules.check_custom_job(json_format.MessageToDict(job))
        job.name, job.state = f"{PARENT}/customJobs/{number}", api.JobState.JOB_STATE_QUEUED
        self.custom_jobs[number] = job
        return reply(job)

    def _get_custom_job(self, _, number):
        self.on_poll(self.custom_jobs[number])
        return reply(self.custom_jobs[number])

    def _create_job(self, request):
        job, id = parse(api.PipelineJob, request), request.query["pipelineJobId"]
        require(re.fullmatch(r"[a-z][-a-z0-9]{0,126}", id), "pipelineJobId")
        rules.check_job(job)
        if id in self.jobs:
            return error(409, "already exists")
        job.name, job.state = (
            f"{PARENT}/pipelineJobs/{id}",
            api.PipelineState.PIPELINE_STATE_PENDING,
        )
        self.jobs[id] = job
        return reply(job)

    def _get_job(self, _, id):
        self.on_poll(self.jobs[id])
        return reply(self.jobs[id])

    def _create_schedule(self, request):
        schedule, number = parse(api.Schedule, request), next(self._numbers)
        create = schedule.create_pipeline_job_request
        require(re.fullmatch(r"((CRON_)?TZ=\S+ )?(\S+ ){4}\S+", schedule.cron), "cron")
        require(schedule.display_name and schedule.max_concurrent_run_count, "required fields")
        require(create.parent == PARENT and not create.pipeline_job_id, "createPipelineJobRequest")
        rules.check_job(create.pipeline_job)
        schedule.name, schedule.state = f"{PARENT}/schedules/{number}", api.Schedule.State.ACTIVE
        schedule.create_time.seconds = number
        self.schedules[str(number)] = schedule
        return reply(schedule)

    def _listing(self, request, key, resources):
        """One to a page."""
        match = re.fullmatch(r'(?:display_?[nN]ame=(".*"))?', request.query.get("filter", ""))
        require(match, "filter")
        found = [
            r for r in resources.values() if not match[1] or r.display_name == json.loads(match[1])
        ]
        start = int(request.query.get("pageToken", 0))
        more = {"nextPageToken": str(start + 1)} if start + 1 < len(found) else {}
        return as_json(
            {key: list(map(json_format.MessageToDict, found[start : start + 1])), **more}
        )

    def _list_schedules(self, request):
        return self._listing(request, "schedules", self.schedules)

    def _switch_schedule(self, request, number, verb):
        parse(api.ResumeScheduleRequest, request)
        schedule, state = (
            self.schedules[number],
            api.Schedule.State["PAUSED" if verb == "pause" else "ACTIVE"],
        )
        require(schedule.state != state, f"{verb} twice")
        schedule.state = state
        return as_json({})

    def _delete_schedule(self, _, number):
        name = self.schedules[number].name
        return self._later(lambda: self.schedules.pop(name.rpartition("/")[2]), "Delete")

    def version(self, name):
        id, _, wanted = name.rpartition("/")[2].partition("@")
        for version in self.versions:
            if version.name.endswith(f"/{id}") and (wanted or "default") in (
                version.version_id,
                *version.version_aliases,
            ):
                return version
        raise KeyError(name)

    def _give(self, version, aliases):
        for alias in aliases:
            require(re.fullmatch(r"[a-z][a-z0-9-]{0,126}[a-z0-9]", alias), f"alias {alias}")
            for other in self.versions:
                if alias in other.version_aliases:
                    other.version_aliases.remove(alias)
            version.version_aliases.append(alias)

    def _upload_model(self, request):
        upload = parse(api.UploadModelRequest, request)
        model = upload.model
        require(bool(upload.model_id) != bool(upload.parent_model), "modelId or parentModel")
        require(
            bool(upload.model_id) != bool(self.versions), "the model exists, or its parent does not"
        )
        require(re.fullmatch(r"([a-z_][a-z0-9_-]{0,62})?", upload.model_id), "modelId")
        require(
            model.display_name and model.artifact_uri and model.container_spec.image_uri, "model"
        )
        rules.check_labels(model.labels)

        def add():
            model.name = upload.parent_model or f"{PARENT}/models/{upload.model_id}"
            model.version_id = str(len(self.versions) + 1)
            self.versions.append(model)
            self._give(model, [*model.version_aliases, *(["default"] if upload.model_id else [])])

        return self._later(add, "UploadModel", f"models/{upload.model_id or 'parent'}/")

    def _merge_aliases(self, request, name):
        self._give(
            self.version(name), parse(api.MergeVersionAliasesRequest, request).version_aliases
        )
        return reply(self.version(name))

    def _import_evaluation(self, request, name):
        evaluation = parse(api.ImportModelEvaluationRequest, request).model_evaluation
        require("@" in name and evaluation.metrics_schema_uri.startswith("gs://"), "evaluation")
        self.evaluations.setdefault(self.version(name).version_id, []).append(evaluation)
        return reply(evaluation)

    def _list_evaluations(self, request, name):
        found = self.evaluations.get(self.version(name).version_id, [])
        return self._listing(request, "modelEvaluations", dict(enumerate(found)))

    def _create_endpoint(self, request):
        endpoint, number = parse(api.Endpoint, request), str(next(self._numbers))
        endpoint.name = f"{PARENT}/endpoints/{number}"
        return self._later(
            lambda: self.endpoints.update({number: endpoint}),
            "CreateEndpoint",
            f"endpoints/{number}/",
        )

    def _list_endpoints(self, request):
        return self._listing(request, "endpoints", self.endpoints)

    def _route(self, endpoint, split):
        require(sum(split.values()) == 100, "traffic must add up to 100")
        require(split.keys() <= {deployed.id for deployed in endpoint.deployed_models}, "traffic")
        endpoint.traffic_split.clear()
        endpoint.traffic_split.update(split)

    def _deploy(self, request, number):
        deploy, endpoint = parse(api.DeployModelRequest, request), self.endpoints[number]
        deployed, version = deploy.deployed_model, self.version(deploy.deployed_model.model)
        require(deployed.dedicated_resources.min_replica_count, "minReplicaCount")
        deployed.id, deployed.model, deployed.model_version_id = (
            str(next(self._numbers)),
            version.name,
            version.version_id,
        )

        def add():
            endpoint.deployed_models.append(deployed)
            self._route(
                endpoint,
                {deployed.id if id == "0" else id: n for id, n in deploy.traffic_split.items()},
            )

        return self._later(add, "DeployModel", f"endpoints/{number}/")

    def _undeploy(self, request, number):
        id, endpoint = (
            parse(api.UndeployModelRequest, request).deployed_model_id,
            self.endpoints[number],
        )
        require(not endpoint.traffic_split.get(id), "a model with traffic cannot be undeployed")
        (deployed,) = (deployed for deployed in endpoint.deployed_models if deployed.id == id)
        return self._later(
            lambda: endpoint.deployed_models.remove(deployed),
            "UndeployModel",
            f"endpoints/{number}/",
        )

    def _update_endpoint(self, request, number):
        require(request.query["updateMask"] == "trafficSplit", "updateMask")
        self._route(self.endpoints[number], dict(parse(api.Endpoint, request).traffic_split))
        return reply(self.endpoints[number])

    def serving(self):
        """The versions on the one endpoint, each with its share of the traffic."""
        (endpoint,) = self.endpoints.values()
        return {
            d.model_version_id: endpoint.traffic_split.get(d.id, 0)
            for d in endpoint.deployed_models
        }
