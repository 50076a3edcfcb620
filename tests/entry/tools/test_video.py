"""`muster eval --video`."""

import dataclasses
import json
import sys
from pathlib import Path

import av
import gymnasium
import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from muster.collector.envs.adapters import build_adapter
from muster.core.config.settings import EnvSettings
from muster.core.system.errors import ConfigError
from muster.entry.cli import app
from muster.entry.tools.video import Camera
from muster.policy.runtime.snapshot import Snapshot
from muster.worker.env_factory import EnvFactory
from muster.worker.slot import Slot
from tests.support.runs import ROOT

STORED_RUN = ROOT / "tests" / "formats" / "1" / "run"

OWN_ENV = """
import os, threading
from pathlib import Path
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

LOCK = threading.Lock()  # it cannot be pickled, so the env's process has to run this file

class Painter(CartPoleEnv):
    count = 0

    def render(self):
        with LOCK:
            self.state, self.count = self.state * {nudge}, self.count + 1
        if self.count == 4 and not Path("crashed").exists():
            Path("crashed").touch()
            os._exit(1)
        return {frame}

config = dict(env=dict(factory=lambda: Painter()))
"""


def score(policy, *options):
    arguments = ["eval", str(policy), "--episodes", "3", "--seed", "5", "--json", *options]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def frames_of(path):
    with av.open(str(path)) as video:
        return np.array([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)], int)


def store_with_own_env(**blanks):
    Path("painter.py").write_text(OWN_ENV.format(**blanks))
    snapshot = Snapshot.read(STORED_RUN)
    env = snapshot.config["env"] | {"id": None, "factory": {"$code": "<lambda>"}, "max_episode_steps": 6}
    Path("own.safetensors").write_bytes(dataclasses.replace(snapshot, config=snapshot.config | {"env": env}).to_bytes())
    return "own.safetensors", "--config", "painter.py"


def test_a_gif_shows_the_first_episode_without_a_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    result = score(STORED_RUN, "--video", "my films/100% pole.gif")
    env = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    env.reset(seed=5)

    frames = frames_of("my films/100% pole.gif")
    assert result == score(STORED_RUN)
    assert len(frames) == result["lengths"][0] + 1
    assert abs(frames[0] - env.render()).mean() < 0.05 < abs(frames[-1] - env.render()).mean()
    assert len(list(Path("my films").iterdir())) == 1


def test_an_env_that_crashes_and_is_changed_by_rendering_is_filmed_whole_and_scores_the_same():
    policy = store_with_own_env(nudge=2, frame="np.full((33, 47), 20 * self.count, np.uint8)")
    result = score(*policy, "--video", "own.MP4")

    frames = frames_of("own.MP4")
    assert result == score(*policy)
    assert Path("crashed").exists()
    assert frames.shape[1:] == (34, 48, 3)
    assert 1 < len(frames) <= result["lengths"][0]
    np.testing.assert_allclose(np.diff(frames[:, 10, 10, 0]), 20, atol=4)


def test_an_env_that_cannot_render_is_refused_and_leaves_no_file(tmp_path):
    policy = store_with_own_env(nudge=1, frame="None")
    with pytest.raises(ConfigError, match="cannot render: it gave None"):
        score(*policy, "--video", "own.gif")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["own.safetensors", "painter.py"]


@pytest.mark.parametrize(("name", "words"), [("film.avi", r"must end in \.gif or \.mp4"), ("mine.gif", "exists")])
def test_a_bad_name_is_refused_before_the_policy_is_read(name, words):
    Path("mine.gif").write_text("mine")
    with pytest.raises(ConfigError, match=words):
        score("nowhere", "--video", name)
    assert Path("mine.gif").read_text() == "mine"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ConfigError, match=r"\[video\]"):
        score(STORED_RUN, "--video", "film.gif")


class Blind:
    """In the old Gym API."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self):
        return 0

    def step(self, action):
        return 0, 0.0, False, {}


class Old(Blind):
    metadata = {"video.frames_per_second": 100}

    def render(self, mode="human"):
        return np.full((8, 8, 4), 200, np.uint8) if mode == "rgb_array" else None


class Told(Blind):
    def __init__(self, render_mode=None):
        self.picture = np.zeros((200, 300, 3), np.uint8) if render_mode == "rgb_array" else None

    def render(self):
        return self.picture


class Plain(Blind, gymnasium.Env):
    pass


@pytest.fixture
def film(tmp_path, monkeypatch):
    """Starts an env with a camera, in this process."""
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")

    def start(name, limit, spec=None, **env):
        factory = EnvFactory(EnvSettings(**env), spec=spec, camera=lambda env: Camera(env, tmp_path / name, limit))
        adapter = build_adapter(factory, Slot(0, 0, 0, tmp_path, "eval"), build_seed=0)
        adapter.start()
        return adapter

    return start


def test_a_fast_env_in_the_old_api_makes_a_gif_of_its_true_length(film):
    env = film("old.gif", 9, factory=Old)
    for _ in range(9):
        env.step(0)
    with av.open("old.gif") as video:
        assert video.duration / av.time_base == pytest.approx(0.1)
    assert frames_of("old.gif").tolist() == np.full((5, 8, 8, 3), 200).tolist()


@pytest.mark.parametrize("name", ["long.gif", "long.mp4"])
def test_memory_does_not_grow_with_the_episode(film, name):
    env, sizes = film(name, 200, factory=Told), []
    for _ in range(200):
        sizes.append(psutil.Process().memory_info().rss)
        env.step(0)
    assert sizes[-1] - sizes[100] < 100 * env.env.picture.nbytes / 2


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (dict(factory=Blind), "no render method"),
        (dict(factory=Plain), "cannot render. Its render"),
        (dict(id="Plain-v0", spec=gymnasium.envs.registration.EnvSpec("Plain-v0", lambda: Plain())), "no render_mode"),
    ],
)
def test_each_way_of_not_rendering_is_explained(film, env, words):
    with pytest.raises(ConfigError, match=words):
        film("film.gif", None, **env)
