"""Somebody is told how a run ended, and can trace a model afterwards."""

import csv
import importlib
import json
import mailbox
import os
import shutil
import socket
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import httpx
import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.handlers import Mailbox

import shardline
from shardline.records import store
from shardline.records.base import Stored
from shardline.registry import journal, outcomes
from shardline.settings import parsing
from shardline.steps import announcing, component_api, forgetting, tracking
from tests import helpers
from tests.fakes.server import Reply, Server
from tests.helpers import CLOUD, QUICK, cli, cli_json, flags, put, until
from tests.training.test_strategies import free_ports

SECRET = "T000-B000-XXSECRETXX"
MLFLOW = Path(__file__).parents[2] / "build/mlflow/bin/mlflow"


LOAD_AND_REGISTER = """
import pathlib, sys, mlflow, pandas
mlflow.set_tracking_uri(sys.argv[1])
(run,) = mlflow.search_runs(experiment_names=["shardline"], output_format="list")
uri = f"runs:/{run.info.run_id}/model"
version = mlflow.register_model(uri, "colours").version
images = pandas.DataFrame({"image": [pathlib.Path(sys.argv[2]).read_bytes()]})
print(mlflow.pyfunc.load_model(f"models:/colours/{version}").predict(images).label[0], version)
"""


class Slack(Server):
    """An incoming webhook wants JSON with `text`."""

    def __init__(self, *failures):
        super().__init__()
        self.messages, self._failures = [], list(failures)

    def answer(self, request):
        if self._failures:
            return Reply(self._failures.pop(0), b"rollup_error", {})
        message = json.loads(request.body)
        if request.headers["content-type"] != "application/json" or not message.get("text"):
            return Reply(400, b"no_text", {})
        self.messages.append(message)
        return Reply(200, b"ok", {})


@pytest.mark.slow
def test_each_outcome_is_posted_once_and_the_secret_is_nowhere(source, root):
    with Slack(500) as slack:
        given = flags(helpers.SMALL | QUICK | {"notify.webhook": f"{slack.url}/services/{SECRET}"})
        runs = [cli("run", source, "--root", root, *given) for _ in range(2)]
        shutil.move(source / "red", source / "<!channel>")
        runs.append(cli("run", source, "--root", root, *given, status=2))
    assert [message["status"] for message in slack.messages] == ["promoted", "unchanged", "failed"]
    assert slack.messages[0]["model"] == slack.messages[2]["champion"]
    assert "&lt;!channel&gt;" in slack.messages[2]["text"]
    written = [*helpers.contents(root).values(), *((d.stdout + d.stderr).encode() for d in runs)]
    assert not any(SECRET.encode() in data for data in written)


def test_a_mistyped_setting_and_a_full_disk_are_reported(source, root, tmp_path):
    with Slack() as slack:
        config = put(
            tmp_path / "daily.yaml",
            f"notify: {{webhook: '{slack.url}'}}\ngate: {{min_acuracy: 1}}".encode(),
        )
        cli("run", source, "--root", root, "--config", config, status=2)
        given = {
            "notify.webhook": str(put(tmp_path / "hook", slack.url.encode())),
            "train.epocs": 1,
        }
        with pytest.raises(shardline.InputError):
            component_api.scan(str(source), str(root), given, "", "", False)
        no_room = ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh"]  # No file can get a byte.
        command = helpers.command_line("run", source, "--root", root, python=sys.executable)
        variables = os.environ | {"SHARDLINE_WEBHOOK": slack.url}
        assert subprocess.run([*no_room, *command], env=variables, check=False).returncode
    assert [message["status"] for message in slack.messages] == ["failed"] * 3
    assert "gate.min_accuracy" in slack.messages[0]["reason"]
    assert "train.epochs" in slack.messages[1]["reason"]


def test_on_a_service_the_step_posts_and_a_refusal_does_not_fail_it(root, tmp_path, capfd):
    with Slack(404) as slack:
        file = put(tmp_path / "hook.txt", f"\ufeff{slack.url}/{SECRET}\r\n".encode())
        for id in ("first", "second", "second"):
            with pytest.raises(shardline.InputError, match="does not exist"):
                component_api.scan(
                    str(tmp_path / "gone"), str(root), {"notify.webhook": str(file)}, id, "", False
                )
    assert [(message["run"], message["status"]) for message in slack.messages] == [
        ("second", "failed")
    ]
    assert SECRET not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("words", "address", "message"),
    [
        (
            ["compile", "--on", "vertex", "-o", "spec.yaml"],
            f"https://127.0.0.1/{SECRET}",
            "into a file",
        ),
        (["run", "photos"], f"127.0.0.1/{SECRET}", "starts with https://"),
    ],
)
def test_an_address_that_cannot_be_used_is_refused_unquoted(tmp_path, words, address, message):
    done = cli(*words, *flags(CLOUD | {"notify.webhook": address}), status=2, cwd=tmp_path)
    assert message in done.stderr
    assert SECRET not in done.stderr + done.stdout


@pytest.mark.slow
@pytest.mark.skipif(
    not MLFLOW.exists(), reason="MLflow's server is not installed; run `make mlflow`"
)
def test_mlflow_gets_the_metrics_the_report_and_a_model_that_loads(source, root, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, quiet = (
        f"http://127.0.0.1:{port}",
        {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
    )
    command = [MLFLOW, "server", "--port", str(port), "--workers", "1"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | quiet, start_new_session=True
    ) as server:
        try:
            ended = helpers.run(source, root, QUICK | {"tracking.mlflow": url})
            until(lambda: server.poll() or socket.socket().connect_ex(("127.0.0.1", port)) == 0)
            assert server.poll() is None, "MLflow's server has stopped"
            for _ in range(2):
                announcing.announce(str(root), ended["id"])
            with httpx.Client(base_url=f"{url}/api/2.0/mlflow", trust_env=False) as client:
                found = client.get("/experiments/get-by-name?experiment_name=shardline").json()
                asked = {"experiment_ids": [found["experiment"]["experiment_id"]]}
                (run,) = client.post("/runs/search", json=asked).json()["runs"]
            loading = [sys.executable, "-c", LOAD_AND_REGISTER, url, source / "red/0.png"]
            assert subprocess.check_output(loading, env=os.environ | quiet).split()[-2:] == [
                b"red",
                b"1",
            ]
            planned = forgetting.plan(str(root), [str(source / "red")], [])
            assert planned.requested.mlflow_runs == [ended["id"]]
            httpx.post(
                f"{url}/api/2.0/mlflow/experiments/delete",
                json=found["experiment"],
                trust_env=False,
            )
            stored = journal.find(str(root), ended["id"])
            with pytest.raises(shardline.ShardlineError, match="was deleted"):
                tracking.log(url, "shardline", stored, outcomes.summary(stored))
        finally:
            os.killpg(server.pid, 9)
    logged = {one["key"]: one["value"] for kind in run["data"].values() for one in kind}
    assert (run["info"]["status"], logged["status"]) == ("FINISHED", "promoted")
    assert (logged["accuracy"], logged["train.epochs"]) == (ended["evaluation"]["accuracy"], "4")
    assert logged["recipe.mode"] == "frozen"
    assert len(list(tmp_path.glob("mlartifacts/**/report.html"))) == 1
    (folder,) = tmp_path.glob("mlartifacts/**/data/model")
    assert shardline.Classifier.load(folder).predict(source / "red/0.png")[0].label == "red"


@pytest.mark.slow
def test_mlflow_needs_no_server(source, root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MLflow keeps the artifacts in the working folder.
    address = "sqlite:///mlflow.db"
    ended = helpers.run(source, root, QUICK | {"tracking.mlflow": address})
    announcing.announce(str(root), ended["id"])
    loading = [sys.executable, "-c", LOAD_AND_REGISTER, address, source / "red/0.png"]
    answer = subprocess.check_output(loading, env=os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"})
    assert answer.split()[-2:] == [b"red", b"1"]


class Moved(Slack):
    """It has moved from /old, and answers a GET as a web server would."""

    def __init__(self, status):
        super().__init__()
        self._status = status

    def answer(self, request):
        if request.path == "/old":
            return Reply(self._status, b"", {"Location": "/new"})
        return super().answer(request) if request.body else Reply(200, b"A page", {})


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirected_webhook_gets_the_message(root, status):
    with Moved(status) as slack:
        settings = parsing.build({"notify.webhook": f"{slack.url}/old"})
        announcing.announce(str(root), "", settings, "No quota.")
    assert [message["reason"] for message in slack.messages] == ["No quota."]


class Service(Server):
    """Takes the JSON messages that `accepts` is true for."""

    def __init__(self, accepts):
        super().__init__()
        self.messages, self._accepts = [], accepts

    def answer(self, request):
        if "Python-urllib" in request.headers["user-agent"] or not self._accepts(
            json.loads(request.body)
        ):
            return Reply(400)
        self.messages.append(request.body.decode())
        return Reply(200, b"{}")


def tell(root, address):
    settings = parsing.build({"notify.webhook": address})
    announcing.announce(str(root), "", settings, "No quota for @everyone and <users/all>.")


def test_teams_gets_a_card_beside_the_usual_keys(root):
    def is_card(message):
        (attachment,) = message["attachments"]
        (block,) = attachment["content"]["body"]
        return attachment["content"]["type"] == "AdaptiveCard" and "No quota" in block["text"]

    with Service(is_card) as teams:
        tell(root, f"{teams.url}/workflows/1/triggers/manual/paths/invoke?sig={SECRET}")
    assert json.loads(*teams.messages)["status"] == "failed"


@pytest.mark.parametrize(
    ("module", "name", "address", "keys"),
    [
        (
            "discord",
            "NotifyDiscord",
            f"https://discord.com/api/webhooks/{'1' * 18}/{'a' * 68}",
            {"content", "tts", "wait", "avatar_url"},
        ),
        (
            "google_chat",
            "NotifyGoogleChat",
            "https://chat.googleapis.com/v1/spaces/A/messages?key=k&token=t",
            {"text"},
        ),
    ],
)
def test_discord_and_google_chat_get_their_own_payloads(
    root, monkeypatch, module, name, address, keys
):
    plugin = getattr(importlib.import_module(f"apprise.plugins.{module}"), name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Service(lambda message: message.keys() <= keys) as service:
        monkeypatch.setattr(plugin, "notify_url", service.url)
        tell(root, address)
    (message,) = service.messages
    assert "No quota" in message
    assert "@everyone" not in message
    assert "<users" not in message


def test_e_mail_arrives_and_an_unknown_kind_of_address_is_refused(root, tmp_path):
    (port,) = free_ports(1)
    server = Controller(Mailbox(tmp_path / "mail"), "127.0.0.1", port, server_hostname="localhost")
    server.start()
    try:
        tell(root, f"mailto://127.0.0.1:{port}?from=a@example.com&to=b@example.com")
    finally:
        server.stop()
    (mail,) = mailbox.Maildir(tmp_path / "mail")
    assert (mail["Subject"], mail["To"]) == ("Shardline: failed", "b@example.com")
    with pytest.raises(shardline.InputError, match="starts with https://"):
        tell(root, f"nonsense://{SECRET}")


def test_a_busy_webhook_gets_the_wait_that_it_asks_for(root, monkeypatch):
    class Busy(Slack):
        def answer(self, request):
            return (
                super().answer(request) if 30 in waits else Reply(429, b"", {"Retry-After": "30"})
            )

    with Busy() as slack, monkeypatch.context() as patch:
        patch.setattr("time.sleep", (waits := []).append)
        tell(root, slack.url)
    assert len(slack.messages) == 1


def shift_in_time(root, run, days):
    """As if the clock had been wrong by so much during this run."""
    for file in (root / "runs" / run).glob("*.json"):
        values = store.read_json(str(root), name := str(file.relative_to(root)))
        time = (datetime.fromisoformat(values["time"]) + timedelta(days)).isoformat()
        store.write(str(root), name, AnyRecord(**values | {"time": time}))


class AnyRecord(Stored, extra="allow"):
    pass


def test_max_age_is_not_fooled_by_a_run_with_a_wrong_clock(source, root):
    def check(status, age="1d"):
        return cli("status", "--root", root, "--max-age", age, status=status).stderr

    shift_in_time(root, helpers.run(source, root, QUICK)["id"], 365)
    assert "in the future" in check(1)
    helpers.run(source, root, QUICK)
    check(0)
    assert "No run has finished" in check(1, "0s")
    (root / "cache/runs.json").unlink(missing_ok=True)
    with pytest.raises(shardline.InputError):
        helpers.run(source / "gone", root, QUICK, id="failed")
    assert "does not exist" in check(1)
    shift_in_time(root, "failed", -365)
    assert "does not exist" in check(1)


def test_max_age_fails_after_a_failed_run_and_while_a_person_is_needed(source, root):
    def check(status):
        return cli("status", "--root", root, "--max-age", "1d", status=status).stderr

    first = helpers.run(source, root, QUICK)["training"]["model"]
    check(0)
    with pytest.raises(shardline.InputError):
        helpers.run(source / "gone", root, QUICK)
    assert "does not exist" in check(1)
    several = QUICK | {"data.multi_label": True}
    second = helpers.run(source, root, several)["training"]["model"]
    assert helpers.run(source, root, several)["status"] == "unchanged"
    assert f"shardline promote {second}" in check(1)
    cli("promote", second, "--root", root, "--reason", "We tag now", env={"LOGNAME": "ann"})
    check(0)

    lineage = cli_json("status", second[:6], "--root", root, "--csv", root / "images.csv")
    assert [(c["who"], c["reason"]) for c in lineage["changes"]] == [("ann", "We tag now")]
    assert (lineage["settings"]["data.multi_label"], lineage["verdict"]["champion"]) == (
        True,
        first,
    )
    rows = list(csv.DictReader((root / "images.csv").read_text().splitlines()))
    assert {row["path"] for row in rows} == set(map(str, source.glob("*/*")))
    assert "by run " in cli("status", first, "--root", root).stdout
