"""Cloud Storage: gcp-storage-emulator, behind a front that adds what it lacks.

That is paging, offsets, generation preconditions, latency, faults, and a TLS proxy for TensorFlow,
whose own client has Google's addresses built in.
"""

import datetime
import http.client
import ipaddress
import json
import re
import ssl
import time
import urllib.parse

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from gcp_storage_emulator.server import create_server

from shardline import storage
from shardline.base import machine
from tests.fakes.server import Reply, Server, as_json, error

BUCKET = "bucket"


class FakeStorage(Server):
    def __init__(self, folder):
        super().__init__()
        self.page_size, self.latency, self.is_requester_pays = 1000, 0.0, False
        self._emulator = create_server("127.0.0.1", 0, in_memory=True, default_bucket=BUCKET)
        certificate = _self_signed(folder / "loopback.pem")
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(certificate)
        self.environment = {
            "STORAGE_EMULATOR_HOST": self.url,
            "https_proxy": self.url,
            "no_proxy": "127.0.0.1,localhost",
            "CURL_CA_BUNDLE": str(certificate),
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "loopback",
        }

    def __enter__(self):
        self._emulator.start()
        return super().__enter__()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._emulator.stop()

    def upload(self, folder, name):
        uri = f"gs://{BUCKET}/{name}"

        def send(file):
            storage.write(f"{uri}/{file.name}", (folder / file.name).read_bytes())

        list(machine.in_threads(send, storage.walk(str(folder)), 4))
        return uri

    def answer(self, request):
        time.sleep(self.latency)
        if self.is_requester_pays and "userProject" not in request.query:
            return error(400, "Bucket is a requester pays bucket but no user project provided.")
        with self.lock:
            if request.query.get("ifGenerationMatch") == "0" and self._exists(request):
                return error(412, "Precondition Failed")
            reply = self._forward(request.method, request.target, request.body, request.headers)
        if reply.status == 200 and request.method == "GET" and request.path.endswith("/o"):
            return self._page(json.loads(reply.body), request.query)
        return reply

    def _forward(self, method, target, body=b"", headers=()):
        connection = http.client.HTTPConnection(*self._emulator._api._httpd.server_address)
        connection.request(method, target, body, dict(headers))
        response = connection.getresponse()
        ours = ("content-length", "connection", "server", "date")
        headers = {name: value for name, value in response.getheaders() if name.lower() not in ours}
        if "Location" in headers:  # A resumable upload must come back through us.
            headers["Location"] = re.sub(r"^http://[^/]*", self.url, headers["Location"])
        return Reply(response.status, response.read(), headers)

    def _exists(self, request):
        name = json.loads(re.search(rb"\{.*\}", request.body)[0])["name"]
        target = f"/storage/v1/b/{BUCKET}/o/{urllib.parse.quote(name, safe='')}"
        return self._forward("GET", target).status == 200

    def _page(self, listing, query):
        """In name order. Each listing starts with an empty page, as the service's may."""
        if "pageToken" not in query:
            return as_json({"nextPageToken": "after:"})
        named = {
            **{item["name"]: item for item in listing["items"]},
            **dict.fromkeys(listing["prefixes"]),
        }
        names = sorted(name for name in named if name > query["pageToken"].removeprefix("after:"))
        start, end = query.get("startOffset", ""), query.get("endOffset")
        names = [name for name in names if start <= name and (end is None or name < end)]
        page = names[: min(self.page_size, int(query.get("maxResults", 1000)))]
        return as_json(
            {
                "items": [named[name] for name in page if named[name]],
                "prefixes": [name for name in page if not named[name]],
                **({"nextPageToken": f"after:{page[-1]}"} if len(page) < len(names) else {}),
            }
        )


def _self_signed(path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "loopback")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    hosts = [x509.DNSName("*.googleapis.com"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName(hosts), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.write_bytes(private + certificate.public_bytes(pem))
    return path
