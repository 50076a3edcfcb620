"""The token, the limits on requests, proxies and TLS."""

import http.client as raw_http
import json
import shutil
import ssl
import stat
import subprocess
import sys
from contextlib import closing

import pytest
from flask import Flask, redirect

from muster.coordinator.app import create_app
from muster.core.http.client import Client, Unreachable
from muster.core.http.server import LOOPBACK, Server, listen
from muster.core.http.token import ensure_token, read_token
from muster.core.protocol.messages import MAX_BODY_BYTES, Stop
from muster.core.system.errors import ConfigError, MusterError
from muster.entry.launch.remote import stop
from tests.machines.cluster import AUTHORIZED, TOKEN, free_port, hold_a_task, plain_config

WRONG = [{}, {"Authorization": f"Bearer {TOKEN}x"}, {"Authorization": TOKEN}, {"Authorization": "Bearer \xe9"}]
OUTSIDE = [
    "../secret.txt",
    "config.json",
    "journal.sqlite",
    "fragments/../../secret.txt",
    "fragments/..%2F..%2Fsecret.txt",
    "fragments/..%5C..%5Csecret.txt",
    "fragments/1.1-0.safetensors%00",
    "fragments/1.1-0.safetensors.partial",
]
MALFORMED = [b"", b"{", b"[]", b"\xff\xfe", b"[" * 100_000, b'{"worker": 5, "signal": "x"}']


def ask(run, method, path, body=None, headers=AUTHORIZED):
    """The status and the body. Unlike requests, this sends the path just as it is written."""
    with closing(raw_http.HTTPConnection(LOOPBACK, run.port, timeout=30)) as connection:
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.read()


@pytest.fixture
def training(cluster):
    """A run that has to be training still, and unharmed, once the test has had its go at it."""
    run = cluster.serve(plain_config())
    cluster.join(run, "learner")
    cluster.join(run, "collector", sees_folder=False)
    run.wait_for_progress()
    yield run
    status = run.wait_for_progress()
    assert (len(status.workers), status.dropped_steps, status.restarts) == (2, 0, 0)


def test_every_route_but_healthz_needs_the_token(training, caplog):
    caplog.set_level("DEBUG")
    rules = {rule.rule for rule in create_app(training.coordinator, TOKEN).url_map.iter_rules()}
    assert len(rules) == 5, "try the new route below"
    routes = [("POST", name) for name in ("join", "ready", "poll", "heartbeat", "recovery", "leave", "stop")]
    routes += [("GET", "status"), ("GET", "nowhere"), *((verb, "files/snapshots/1.1-v0") for verb in ("GET", "PUT"))]
    routes += [("GET", f"code/{'0' * 64}")]

    for headers in WRONG:
        for method, route in routes:
            assert ask(training, method, f"/v1/{route}", b"{}", headers)[0] == 401, (method, route, headers)

    assert ask(training, "GET", "/healthz", headers={})[0] == 200
    assert TOKEN not in caplog.text


def test_no_name_leads_out_of_the_exchange(training, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("private")
    for name in [*OUTSIDE, str(secret).replace("/", "%2F")]:
        for method in ("GET", "PUT"):
            code, body = ask(training, method, f"/v1/files/{name}", b"overwritten")
            assert code in (308, 400, 404) and b"private" not in body, (method, name)
    assert secret.read_text() == "private"

    result = dict(kind="collected", task="1.1", steps=1, fragment="fragments/../../secret.txt")
    code, body = ask(training, "POST", "/v1/poll", json.dumps(dict(worker="w", serial=1, results=[result])))
    assert code == 400 and b"results.0.collected.fragment" in body


def test_malformed_and_oversized_bodies_are_turned_away(training):
    for route in ("join", "ready", "poll", "heartbeat", "recovery", "leave", "stop"):
        for body in MALFORMED:
            code, reply = ask(training, "POST", f"/v1/{route}", body)
            assert code == 400 and json.loads(reply)["error"], (route, body[:20])

    announced = AUTHORIZED | {"Content-Length": str(MAX_BODY_BYTES + 1)}
    assert ask(training, "POST", "/v1/poll", headers=announced)[0] == 413  # before a byte of it is sent
    assert ask(training, "POST", "/v1/poll", b" " * MAX_BODY_BYTES)[0] == 400


def test_a_wide_malformed_body_gives_one_error_for_each_field(cluster):
    run, wide = cluster.serve(plain_config()), {str(key): [] for key in range(999)}
    space = dict(kind="box", shape=[], dtype="float32", low=[[]] * 999, high=[0])
    for route, fields in [
        ("heartbeat", dict(holding=[[]] * 999)),
        ("heartbeat", dict(warnings=wide)),
        ("poll", dict(serial=1, results=[dict(kind="failed", task="1.1")] * 999)),
        ("ready", dict(transport="http", spaces=dict(observation={}, routes={}, action=space))),
    ]:
        code, reply = ask(run, "POST", f"/v1/{route}", json.dumps(dict(worker="w", **fields)))
        assert code == 400 and len(json.loads(reply)["error"].split("; ")) == 1, reply


@pytest.mark.parametrize("query", ["offset=x", "offset=-1", "offset=1&size=9", "size=2", f"size={2**40}"])
def test_an_upload_whose_numbers_make_no_sense_is_turned_away(cluster, query):
    run = cluster.serve(plain_config())
    name = f"fragments/{hold_a_task(cluster, run).id}-0.safetensors"
    assert ask(run, "PUT", f"/v1/files/{name}?{query}", b"data")[0] == 400
    assert not list(run.folder.glob("fragments/*"))


def test_a_wrong_token_is_reported_at_once_and_not_shown(cluster, monkeypatch):
    run = cluster.serve(plain_config())
    monkeypatch.setenv("MUSTER_TOKEN", "another-secret")
    with pytest.raises(ConfigError, match="refused the token in MUSTER_TOKEN") as caught:
        Client(run.url, None, patience_seconds=float("inf")).stop(Stop())
    assert "another-secret" not in str(caught.value)
    with pytest.raises(ConfigError, match="refused the token"):
        stop(str(run.folder))
    assert run.coordinator.status().phase == "running"


def test_the_token_is_made_once_for_its_owner_alone(tmp_path):
    token = ensure_token(tmp_path / "a")
    assert token == ensure_token(tmp_path / "a") == read_token(tmp_path / "a") != ensure_token(tmp_path / "b")
    assert sys.platform == "win32" or stat.S_IMODE((tmp_path / "a" / "token").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "No token. Set MUSTER_TOKEN"),
        ({"MUSTER_TOKEN": "two words"}, "printable ASCII without spaces"),
        ({"MUSTER_TOKEN_FILE": "."}, "Cannot read the token file"),
        ({"MUSTER_TOKEN_FILE": "binary"}, "printable ASCII without spaces"),
    ],
)
def test_an_unusable_token_is_explained(tmp_path, monkeypatch, variables, message):
    (tmp_path / "binary").write_bytes(b"\xff\x00")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        Client("http://127.0.0.1:7470", None)


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1", "http://", "127.0.0.1:port", "127.0.0.1:99999"])
def test_what_is_no_url_is_explained(cluster, url):
    with pytest.raises(ConfigError, match="Write it as http://HOST:PORT"):
        Client(url, None)


@pytest.mark.parametrize(
    ("answer", "kind", "message"),
    [
        ("<html>", ConfigError, "is no coordinator of this Muster version"),
        (redirect("/moved"), ConfigError, "redirects to /moved"),
        (({"detail": "?"}, 404), MusterError, "answered: HTTP 404"),
        (("Bad gateway", 502), Unreachable, "HTTP 502"),
    ],
)
def test_an_answer_from_another_program_is_explained(cluster, answer, kind, message):
    app = Flask(__name__)
    app.get("/v1/status")(lambda: answer)
    with closing(Server(app, listen(LOOPBACK, 0))) as server:
        server.start()
        with pytest.raises(kind, match=message):
            Client(server.url, None).status()


@pytest.fixture
def dead_proxy(monkeypatch):
    """Whatever is sent through the proxy that the environment names fails."""
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://{LOOPBACK}:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("host", [LOOPBACK, "localhost"])
def test_loopback_traffic_passes_a_proxy_by(cluster, dead_proxy, host):
    run = cluster.serve(plain_config())
    assert Client(f"{host}:{run.port}", None).status().run == run.coordinator.ledger.run


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_run_trains_through_a_tls_proxy_once_its_certificate_is_trusted(cluster, dead_proxy, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem -days 2 -subj /CN=test"
    subprocess.run([*command.split(), "-addext", f"subjectAltName=IP:{LOOPBACK}"], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("certificate.pem", "key.pem")
    run = cluster.serve(plain_config(stop=dict(env_steps=256)))
    url = cluster.relay(run, tls).url

    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    with pytest.raises(ConfigError, match=r"is not trusted.*Set REQUESTS_CA_BUNDLE"):
        Client(url, None).status()
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "missing.pem")
    with pytest.raises(ConfigError, match=r"missing\.pem"):
        Client(url, None).status()

    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "certificate.pem"))
    for role in ("learner", "collector"):
        cluster.join(run, role, url=url, sees_folder=False)
    assert url.startswith("https://") and run.finish().env_steps == 256
