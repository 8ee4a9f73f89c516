"""The real server, asked as its clients ask it."""

import contextlib
import gzip
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from shardline.registry import champion, models
from shardline.steps import exporting, promoting
from tests import helpers
from tests.fakes.server import Reply, Server
from tests.helpers import COLOURS, picture, until
from tests.serving.server import PREDICT, instance, serving

RED = picture(0, COLOURS["red"])


@pytest.fixture(scope="module")
def client(promoted):
    with serving("--root", promoted, "--max-body-mb", 0.1, "--max-requests", 2) as client:
        yield client


def counted(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return sum(s.value for f in families for s in f.samples if (s.name, s.labels) == (name, labels))


@pytest.mark.slow
def test_rows_and_columns_hold_what_the_saved_model_answers(client, promoted, photos):
    served = helpers.serve(promoted, photos)
    instances = [instance(file.read_bytes()) for file in photos]
    rows = client.post(PREDICT, json={"instances": instances}).json()["predictions"]
    columnar = {"inputs": {"image_bytes": [one["image_bytes"] for one in instances]}}
    columns = client.post(PREDICT, content=json.dumps(columnar)).json()["outputs"]
    for name, values in served.items():
        assert [row[name] for row in rows] == columns[name]
        assert columns[name] == [pytest.approx(value, abs=1e-4) for value in values]
    assert str(client.base_url).startswith("http://127.0.0.1:")


def test_uploads_of_every_format_are_answered_and_a_bad_one_stops_no_other(client):
    formats = ("JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM")
    files = [("file", (name, picture(1, COLOURS["green"], format=name))) for name in formats]
    before = counted(client, "shardline_images_total", outcome="unreadable")
    bad, *good = client.post("/predict", files=[("a", ("<é>", b"junk")), *files]).json()[
        "predictions"
    ]
    assert bad["source"] == "<é>"
    assert bad["error"][:12] == "not an image"
    assert [(row["source"], row["label"]) for row in good] == [(name, "green") for name in formats]
    assert client.post(PREDICT, content=RED).json()["predictions"][0]["label"] == "red"
    assert counted(client, "shardline_images_total", outcome="unreadable") == before + 1


def test_a_nameless_part_and_a_data_url_are_answered_and_gzip_is_named(client):
    url = "data:image/png;base64," + instance(RED)["image_bytes"]["b64"]
    replies = [
        client.post(PREDICT, files={"note": (None, "hello"), "image": (None, RED)}),
        client.post(PREDICT, content=url),
        client.post(PREDICT, json={"instances": [{"b64": url}]}),
        client.post(PREDICT, json={"instances": [url]}),
    ]
    assert [[row["label"] for row in r.json()["predictions"]] for r in replies] == [["red"]] * 4
    packed = gzip.compress(RED)
    assert "gzip" in client.post(PREDICT, content=packed).json()["predictions"][0]["error"]
    refused = client.post(PREDICT, content=packed, headers={"Content-Encoding": "gzip"})
    assert refused.status_code == 415
    assert "gzip" in refused.json()["error"]


@pytest.mark.parametrize("key", ["image", "content"])
def test_the_usual_key_and_automl_s_hold_an_image(client, key):
    body = {"instances": [{key: instance(RED)["image_bytes"]["b64"]}]}
    assert client.post(PREDICT, json=body).json()["predictions"][0]["label"] == "red"


def test_kserve_s_name_and_its_second_protocol(promoted):
    def outputs(reply):
        assert reply.json()["model_name"] == "pets"
        return {output["name"]: output for output in reply.json()["outputs"]}

    tensor = {"name": "image_bytes", "datatype": "BYTES", "shape": [2]}
    with serving("--root", promoted, "--model_name=pets") as client:
        assert client.post("/v1/models/pets:predict", content=RED).status_code == 200
        assert client.get("/v2/health/live").json()["live"]
        assert client.get("/v2/models/pets/ready").json()["ready"]
        texts = [instance(data)["image_bytes"]["b64"] for data in (RED, b"junk")]
        asked = {"id": "7", "inputs": [tensor | {"data": texts}]}
        in_json = client.post("/v2/models/pets/infer", json=asked)
        raw = b"".join(len(data).to_bytes(4, "little") + data for data in (RED, b"junk"))
        head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(raw)}}]})
        in_binary = client.post(
            "/v2/models/pets/infer",
            content=head.encode() + raw,
            headers={"Inference-Header-Content-Length": str(len(head))},
        )
        pixels = {"inputs": [tensor | {"datatype": "FP32", "data": [0, 1]}]}
        assert "FP32" in client.post("/v2/models/pets/infer", json=pixels).json()["error"]
        declared = client.get("/v2/models/pets").json()["outputs"]
        versioned = f"/v2/models/pets/versions/{in_json.json()['model_version']}"
        assert client.get(f"{versioned}/config").json()["input"][0]["data_type"] == "TYPE_STRING"
        assert client.get("/v2/models/pets/versions/2/ready").status_code == 404
        some = [{"name": "label"}, {"name": "probability"}]
        some.append({"name": "error", "parameters": {"binary_data": False}})
        mixed = asked | {"outputs": some, "parameters": {"binary_data_output": True}}
        binary = client.post(f"{versioned}/infer", json=mixed)
        unknown = client.post(f"{versioned}/infer", json=asked | {"outputs": [{"name": "x"}]})
    assert (unknown.status_code, "probabilities" in unknown.text) == (400, True)
    length = int(binary.headers["Inference-Header-Content-Length"])
    label, probability, error = json.loads(binary.content[:length])["outputs"]
    assert (label["parameters"], probability["parameters"]) == tuple(
        {"binary_data_size": size} for size in (11, 8)
    )
    assert error == outputs(in_json)["error"]
    expected = np.array(outputs(in_json)["probability"]["data"], "<f4").tobytes()
    assert binary.content[length:] == b"\3\0\0\0red\0\0\0\0" + expected
    found = outputs(in_json)
    assert in_json.json()["id"] == "7"
    assert found == outputs(in_binary)
    assert list(found) == [output["name"] for output in declared]
    assert found["label"]["data"] == ["red", ""]
    assert found["error"]["data"][1].startswith("not an image")
    assert found["probabilities"]["shape"] == [2, 3]


def test_the_port_is_open_while_the_model_is_fetched(promoted, gcs):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    root, probes = gcs.upload(promoted, "root"), []

    def probe(_request):
        with socket.socket() as connection:
            probes.append(connection.connect_ex(("127.0.0.1", port)))

    gcs.fault = probe
    with serving("--root", root, "--port", port):
        assert set(probes) == {0}


class Photo(Server):
    def answer(self, request):
        return Reply(200, RED, {"Content-Type": "image/png"})


def test_a_path_or_a_url_is_never_fetched(client, photos):
    with Photo() as other:
        named = [str(photos[0]), other.url, {"image_bytes": other.url}, {"url": other.url}]
        instances = [*named, {"b64": "é"}, instance(str(photos[0]).encode()), instance(RED)]
        *bad, good = client.post(PREDICT, json={"instances": instances}).json()["predictions"]
    assert [sorted(row) for row in bad] == [["error", "needs_review", "reason"]] * 6
    assert good["label"] == "red"
    assert other.requests == []


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"{", 400),
        (b"[" * 50_000, 400),
        (b'{"instances": []}', 400),
        (b'{"instances": 1}', 400),
        (b'{"instances": [1], "signature_name": "embed"}', 400),
        (json.dumps({"instances": [1] * 257}).encode(), 413),
        (bytes(100_001), 413),
        ([bytes(60_000)] * 2, 413),
    ],
    ids=range(9),
)
def test_a_bad_request_gets_its_status_and_a_reason(client, body, status):
    reply = client.post(PREDICT, content=body if isinstance(body, bytes) else iter(body))
    assert reply.status_code == status
    assert list(reply.json()) == ["error"]


def connected(client, text):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), 60)
    connection.sendall(text.encode())
    return connection


def begun(client, size):
    return connected(client, f"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Length: {size}\r\n\r\n")


def test_size_and_overload_are_refused_before_the_body_while_health_still_answers(client):
    with begun(client, 10**9) as huge:
        assert huge.recv(12) == b"HTTP/1.1 413"
    assert client.get("/v1/models/classifier").json()["ready"]
    assert client.get("/v1/models/other").status_code == 404
    many = {"instances": [instance(RED)] * 40}
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda _: client.post(PREDICT, json=many), range(24)))
    assert {reply.status_code for reply in replies} == {200, 429}
    until(lambda: counted(client, "shardline_requests_under_way") == 0)


def test_slow_clients_keep_nobody_else_out_and_are_answered_in_the_end(client):
    with contextlib.ExitStack() as stack:
        slow = [stack.enter_context(begun(client, len(RED))) for _ in range(40)]
        for connection in slow:
            connection.sendall(RED[:10])
        assert client.post(PREDICT, content=RED).status_code == 200
        for connection in slow:
            connection.sendall(RED[10:])
            assert connection.recv(12) == b"HTTP/1.1 200"


def test_a_connection_that_never_finishes_its_headers_is_closed(client):
    half, whole = "POST /predict HTTP/1.1\r\nHost", "GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
    with (
        connected(client, "") as silent,
        connected(client, half) as halting,
        connected(client, whole) as reused,
        begun(client, len(RED)) as uploading,
        connected(client, whole) as idle,
    ):
        assert reused.recv(12) == b"HTTP/1.1 200"
        reused.sendall(half.encode())
        assert silent.recv(1) == halting.recv(1) == b""
        assert reused.makefile("rb").read().endswith(b"}")
        uploading.sendall(RED)
        assert uploading.recv(12) == b"HTTP/1.1 200"
        idle.sendall(whole.replace("Host", "Connection: close\r\nHost").encode())
        assert idle.makefile("rb").read().count(b"HTTP/1.1 200") == 2, "a load balancer reuses it"


def test_it_follows_the_champion_without_losing_a_request_and_outlasts_a_damaged_one(root):
    earlier, later = (entry.model for entry in champion.history(str(root)))
    is_over = threading.Event()
    with serving("--root", root) as client, ThreadPoolExecutor(3) as pool:

        def model():
            return (
                client.post(PREDICT, content=RED)
                .raise_for_status()
                .json()["predictions"][0]["model"]
            )

        load = [
            pool.submit(lambda: {model() for _ in iter(is_over.is_set, True)}) for _ in range(3)
        ]
        try:
            promoting.rollback(str(root))
            until(lambda: model() == earlier)
            promoting.promote_by_hand(str(root), later)
            until(lambda: model() == later)
            client.process.send_signal(signal.SIGSTOP)
            promoting.promote_by_hand(str(root), earlier)
            (root / "models" / earlier / "head.npz").write_bytes(b"junk")
            client.process.send_signal(signal.SIGCONT)
            until(lambda: counted(client, "shardline_failed_model_changes_total"))
        finally:
            is_over.set()
        assert set.union(*(future.result() for future in load)) == {earlier, later}
        assert model() == later
        assert (
            "head.npz fails its checksum"
            in [client.process.stderr.readline() for _ in range(3)][-1]
        )


def test_as_vertex_ai_starts_it_and_its_own_client_asks_it(root, gcs):
    from google.auth.credentials import AnonymousCredentials
    from google.cloud.aiplatform_v1.services import prediction_service

    exporting.unpack(model := models.load(str(root)))
    folder = Path(model.path("saved_model"))
    endpoint = "projects/1/locations/us-central1/endpoints/2"
    variables = {
        "AIP_STORAGE_URI": gcs.upload(folder, "artifacts"),
        "AIP_HEALTH_ROUTE": "/v1/endpoints/2/deployedModels/3",
        "AIP_PREDICT_ROUTE": f"/v1/{endpoint}:predict",
    }
    with serving(env=variables) as client:
        assert client.get(variables["AIP_HEALTH_ROUTE"]).status_code == 200
        large = instance(RED + bytes(500_000))  # A batch job sends 64 images at a time.
        assert client.post(
            variables["AIP_PREDICT_ROUTE"], json={"instances": [large] * 64}
        ).is_success
        transport = prediction_service.transports.PredictionServiceRestTransport(
            host=client.base_url.netloc.decode(),
            credentials=AnonymousCredentials(),
            url_scheme="http",
        )
        vertex = prediction_service.PredictionServiceClient(transport=transport)
        reply = vertex.predict(endpoint=endpoint, instances=[instance(RED), instance(b"junk")])
    assert reply.predictions[0]["label"] == "red"
    assert reply.predictions[1]["error"]
    assert reply.predictions[1]["needs_review"] is True
