"""The simulators' Python client, against a stand-in for the collector."""

import shutil
import ssl
import subprocess
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from flask import Flask, request

from clients.muster_client import Link, Refused, serve
from muster.core.http.server import LOOPBACK, Server, listen
from tests.machines.cluster import Relay


class Plain(gymnasium.Env):
    """It observes its seed and its attributes."""

    help, wind, seeded = 0, 1, None

    def reset(self, **kwargs):
        self.seeded = kwargs.get("seed", self.seeded)
        return [self.seeded, self.help, self.wind], {}

    def step(self, action):
        return [0, 0, 0], 0, action == 1, False, {}


def reset(seed=0, **controls):
    return dict(reset=dict(seed=seed, evaluation=False, controls=controls))


@pytest.fixture
def play(monkeypatch):
    """Gives an env these orders, and returns the entries that it sends."""

    def play(env, *orders):
        sent, replies = [], iter([[order] for order in orders])
        monkeypatch.setattr(Link, "exchange", lambda _, entries: sent.extend(entries) or next(replies, None))
        monkeypatch.setattr(Link, "close", lambda _: None)
        serve(env)
        return sent[1:]

    return play


def test_a_control_lasts_only_while_resets_name_it(play):
    env = gymnasium.Wrapper(Plain())
    sent = play(env, reset(help=5), reset(help=6, wind=2), reset(wind=3), reset(), reset(help=7))
    assert [entry["observation"][1:] for entry in sent] == [[5, 1], [6, 2], [0, 3], [0, 1], [7, 1]]
    assert env.unwrapped.help == 0, "or the next run would take 7 for the env's own value"
    with pytest.raises(AttributeError, match="hlep"):
        play(env, reset(hlep=1))


def test_a_property_that_writes_in_place_gets_its_own_value_back(play):
    gravity = np.array([0.0, -9.8])

    class Falling(Plain):
        wind = property(lambda _: gravity, lambda _, value: np.copyto(gravity, value))

    play(Falling(), reset(wind=[1, 1]), reset())
    assert gravity.tolist() == [0, -9.8]


class OldApi(Plain):
    def seed(self, seed):
        self.seeded = seed

    def reset(self):
        return super().reset()[0]


class OldApiWithKeywords(OldApi):
    def reset(self, **ignored):
        return super().reset()


@pytest.mark.parametrize("env", [Plain(), gymnasium.Wrapper(Plain()), OldApi(), OldApiWithKeywords()])
def test_every_kind_of_reset_is_seeded(play, env):
    assert play(env, reset(seed=42))[0]["observation"][0] == 42


def test_a_wrappers_masks_are_sent_until_the_episode_terminates(play):
    class Masker(gymnasium.Wrapper):
        def action_masks(self):
            return np.array([True, False])

    sent = play(gymnasium.Wrapper(Masker(Plain())), reset(), dict(action=0), dict(action=1))
    assert [entry["info"].get("action_mask") for entry in sent] == [[True, False], [True, False], None]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_an_https_url_is_dialled_with_tls_and_with_its_path(monkeypatch):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem -days 2 -subj /CN=test"
    subprocess.run([*command.split(), "-addext", f"subjectAltName=IP:{LOOPBACK}"], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("certificate.pem", "key.pem")
    app, listener = Flask(__name__), listen(LOOPBACK, 0)
    app.post("/sims/v1/step")(lambda: dict(state="running", envs=[request.headers["Authorization"]]))

    with closing(Server(app, listener)) as server, closing(Relay(listener.getsockname()[1], tls)) as proxy:
        server.start()
        with pytest.raises(Refused, match=r"not trusted.*SSL_CERT_FILE"):
            Link(f"{proxy.url}/sims", "key", patience_seconds=1).exchange([{}])
        monkeypatch.setenv("SSL_CERT_FILE", "certificate.pem")
        with closing(Link(f"{proxy.url}/sims/", "key", patience_seconds=1)) as link:
            assert link.exchange([{}]) == ["Bearer key"]


@pytest.mark.parametrize("url", ["wss://127.0.0.1:7480", "htps://127.0.0.1:7480", "http://"])
def test_any_other_scheme_is_refused_before_the_key_is_sent(url):
    with pytest.raises(ValueError, match="http://HOST:PORT"):
        Link(url, "key")
