"""An exported policy acts as the loaded one does. A graph takes seconds to export, so each case mixes many features."""

import dataclasses
import gc
import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn
from typer.testing import CliRunner

from muster.core.config.source import ConfigSource
from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError
from muster.entry.cli import app
from muster.policy import ActMode, Decision, Preprocessor, Shared, load
from muster.policy.algorithms import ppo
from muster.policy.export.onnx_model import to_onnx
from muster.policy.observations.normalizers import Normalizer
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.loading import read_policy
from muster.policy.runtime.snapshot import Snapshot
from tests.support.runs import ROOT

STORED_RUN = ROOT / "tests" / "formats" / "1" / "run"
STEPS, ROWS = 1000, 4
VECTOR = spaces.Box(-3, 5, (3,))


class Smooth(Preprocessor):
    def start(self, first):
        return first + 1

    def __call__(self, value, memory):
        return (memory + value) / 2, (memory + value) / 2


class Encoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.5))

    def forward(self, observation):
        return self.layers(observation.reshape(len(observation), -1))


class Momentum(ActMode):
    """Reads two components of shared state, and has a memory of its own."""

    memory_size = 3

    def act(self, inputs, command):
        scores = self.state["scorer"](self.state["whitener"](inputs.observation["observation"])) + inputs.memory / 2
        return Decision(scores, scores)


def own_policy(mode):
    def state(settings, spaces):
        return {"scorer": Shared(nn.Linear(3, 3)), "whitener": Shared(Normalizer((3,)))}

    return dataclasses.replace(ppo.PPO, state=state, learn=Idle, collect=mode, eval=mode)


class Idle(ppo.LearnMode):
    def learn(self, batch, command):
        return {}


@dataclasses.dataclass
class Case:
    observations: spaces.Space
    actions: spaces.Space
    policy: dict
    has_mask_in_info: bool = False

    def store(self, path):
        """With random weights and statistics: those that training starts from would hide most mistakes."""
        torch.manual_seed(0)
        experiment = Experiment.parse(dict(env=dict(id="Unused-v0"), policy=self.policy))
        described = Spaces.of(self.observations, self.actions, {"action_mask": 1} if self.has_mask_in_info else {})
        state, rng = experiment.policy.build("learn", described)[0].state.dump(), np.random.default_rng(0)
        for arrays in (state[name] for name in state if not name.startswith("$")):
            for name, array in arrays.items():
                if name.endswith(("scale", "running_var")):
                    array[...] = rng.uniform(0.5, 2, array.shape)
                elif array.dtype.kind == "f":
                    array += rng.normal(0, array[0].size ** -0.5 if array.ndim > 1 else 0.3, array.shape)
        path.write_bytes(Snapshot(7, 700, experiment.json, described, state).to_bytes())
        return path


CASES = {
    "ppo": Case(
        spaces.Dict(
            camera=spaces.Dict(left=spaces.Box(0, 255, (16, 18, 3), np.uint8)),
            state=spaces.Tuple([VECTOR, spaces.Discrete(4, start=-1), spaces.MultiBinary(2)]),
            clock=spaces.Box(0, 9, (), np.float64),
            action=spaces.MultiDiscrete([2, 3]),
            unused=VECTOR,
            action_mask=spaces.MultiBinary(7),
        ),
        spaces.MultiDiscrete([3, 4], start=[-1, 5]),
        dict(
            type="ppo",
            model=dict(hidden=[16], share_encoder=True, recurrent=dict(type="lstm", size=8, layers=2)),
            preprocess=[
                dict(type="select", keys=["camera", "state", "clock", "action"]),
                dict(type="delta", keys=["clock"]),
                dict(type="stack", size=2, keys=["state.2"]),
                dict(type="normalize", clip=1.5),
            ],
        ),
    ),
    "impala": Case(
        VECTOR,
        spaces.MultiBinary(4),
        dict(type="impala", model=dict(hidden=[8], activation="gelu", recurrent=dict(type="gru", size=8))),
    ),
    "dqn": Case(
        spaces.Box(0, 255, (16, 16), np.uint8),
        spaces.Discrete(5, start=2),
        dict(type="dqn", model=dict(hidden=[16]), preprocess=[dict(type="stack", size=3)]),
        has_mask_in_info=True,
    ),
    "sac": Case(
        spaces.Box(0, 255, (6,), np.uint8),
        spaces.Box(np.float32([[-1, 0], [2, -4]]), np.float32([[1, 1], [3, 4]])),
        dict(
            type="sac",
            model=dict(hidden=[8], activation="elu", encoder=Encoder),
            preprocess=[dict(type="select", indices=[4, -1, 0]), dict(type="delta", join=True), dict(type="rescale")],
        ),
    ),
    "td3": Case(
        VECTOR,
        spaces.Box(-20, 40, (2,), np.int32),
        dict(type="td3", model=dict(hidden=[8], activation="silu"), preprocess=[dict(type=Smooth)]),
    ),
    "es": Case(
        spaces.Box(-3, 3, (4,)),  # with these spaces it can also play CartPole, for the manual
        spaces.Discrete(2),
        dict(type="es", model=dict(hidden=[8]), preprocess=[dict(type="delta", join=True), dict(type="normalize")]),
    ),
    "own": Case(
        VECTOR,
        spaces.Box(np.float32([-0.1, -np.inf, 0]), np.float32([3, np.inf, np.inf])),
        dict(type=own_policy(Momentum)),
    ),
}


def leaves(value, name):
    if not isinstance(value, dict | tuple):
        return {name: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, child in children for path, leaf in leaves(child, f"{name}.{key}").items()}


def play(case, agent):
    """The model's inputs for episodes of random observations, and the agent's actions."""
    rng, steps, actions = np.random.default_rng(1), [], []
    case.observations.seed(1)
    for t in range(STEPS):
        observation, step = case.observations.sample(), {"is_first": t % (STEPS // ROWS) == 0 or rng.random() < 0.05}
        if case.has_mask_in_info:
            step["action_mask"] = (rng.random(5) < 0.5) | (np.arange(5) == t % 5)
        elif isinstance(observation, dict):
            observation["action_mask"][[t % 3, 3 + t % 4]] = 1
        if step["is_first"]:
            agent.reset()
        actions.append(agent.act(observation, step.get("action_mask")))
        step |= leaves(observation, "observation")
        if "observation.action_mask" in step:
            step["action_mask"] = step.pop("observation.action_mask").astype(bool)
        steps.append(step)
    return {name: np.array([step[name] for step in steps]) for name in steps[0]}, np.array(actions)


def play_model(path, steps, rows):
    """The same steps, folded into `rows` rows whose episodes start at different times."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, actions = onnxruntime.InferenceSession(path, options), []
    columns = {name: array.reshape(rows, -1, *array.shape[1:]) for name, array in steps.items()}
    state = {
        item.name: np.zeros((rows, *item.shape[1:]), item.type[7:-1].replace("float", "float32"))
        for item in session.get_inputs()
        if item.name.startswith("state.")
    }
    for t, is_first in enumerate(columns.pop("is_first").T):
        for array in state.values():
            array[is_first] = 0
        action, *after = session.run(None, {name: array[:, t] for name, array in columns.items()} | state)
        state = dict(zip(state, after, strict=True))
        actions.append(action)
    return np.concatenate(np.stack(actions, 1))


def export(policy, output, *options):
    return CliRunner().invoke(app, ["export", str(policy), "--output", output, *options], catch_exceptions=False).output


def export_and_compare(case, snapshot, output):
    """Returns what the command said."""
    Path("mine.py").write_text(f"import sys\nconfig = dict(policy=sys.modules[{__name__!r}].CASES[{case!r}].policy)")
    said = export(CASES[case].store(snapshot), output, "--config", "mine.py")
    steps, expected = play(CASES[case], load(snapshot, "mine.py"))

    assert np.unique(expected, axis=0, return_counts=True)[1].max() < 0.9 * STEPS
    for rows in (1, ROWS):
        actions = play_model(output, steps, rows)
        assert (actions.shape, actions.dtype) == (expected.shape, CASES[case].actions.dtype)
        np.testing.assert_allclose(actions, expected, rtol=0, atol=1e-5)
    return said


@pytest.fixture(autouse=True)
def no_trace_log(monkeypatch):
    """Pytest listens to this logger, and torch then spends seconds on describing each graph to it."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])


@pytest.mark.parametrize("case", [name for name in CASES if name != "es"])
def test_a_model_acts_as_the_loaded_policy_and_describes_itself(case):
    if case == "ppo" and torch.__version__ < "2.13":
        pytest.skip("this torch cannot export an LSTM")
    said = export_and_compare(case, Path("policy.safetensors"), "my models/policy.onnx")

    (path,) = Path("my models").iterdir()
    model = onnx.load(path)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    onnx.checker.check_model(model, full_check=True)
    assert (metadata["muster.format"], metadata["muster.version"], metadata["muster.env_steps"]) == ("1", "7", "700")
    assert json.loads(metadata["muster.spaces"])["action"]["shape"] == list(CASES[case].actions.shape)
    assert b'.py"' not in path.read_bytes()
    assert f"out action: {CASES[case].actions.dtype} [batch" in said
    assert ("Scan" in {node.op_type for node in model.graph.node}) == (case == "sac"), "only its encoder calls len"


def manual_examples():
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "deploying.md").read_text("utf-8"), re.DOTALL)


def test_the_manuals_loop_plays_as_load_does_where_torch_and_muster_cannot_be_imported():
    loading, loop = manual_examples()
    Path("runs/cartpole").mkdir(parents=True)
    export_and_compare("es", Path("runs/cartpole/best.safetensors"), "cartpole.onnx")

    exec(loading, names := {})
    script = f"import sys; sys.modules.update(torch=None, muster=None, onnx=None)\n{loop}print(observation.tolist())"
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout

    assert printed.splitlines() == [str(names["total"]), str(names["observation"].tolist())]


def test_sac_exports_a_model_that_samples():
    export(ROOT / "tests" / "formats" / "cf084a0" / "sac", "policy.onnx", "--sample")
    session = onnxruntime.InferenceSession("policy.onnx")
    action, likeliest = session.run(None, {"observation": np.zeros((50, 3), np.float32)})
    assert np.ptp(action) > 0.1 and np.ptp(likeliest) < 1e-5 and np.abs(action).max() <= 2


class Lamps(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (3,), bool), spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        return np.array([False, False, True]), {}

    def step(self, action):
        return np.zeros(3, bool), action, True, False, {}


class Pointing(ActMode):
    def act(self, inputs, command):
        return Decision(inputs.observation["observation"].float().argmax(1))


def test_the_manuals_loop_plays_bool_observations_and_export_leaves_the_process_as_it_was(monkeypatch, request):
    case = Case(Lamps.observation_space, Lamps.action_space, dict(type=own_policy(Pointing)))
    policy = read_policy(case.store(Path("policy.safetensors")), ConfigSource.of(dict(policy=case.policy)))
    request.addfinalizer(gc.enable)
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    gc.disable()
    logging.disable(logging.INFO)
    generator = torch.get_rng_state()

    Path("cartpole.onnx").write_bytes(to_onnx(*policy))
    assert (gc.isenabled(), logging.root.manager.disable) == (False, logging.INFO)
    assert torch.equal(generator, torch.get_rng_state())

    monkeypatch.setattr(gymnasium, "make", lambda _: Lamps())
    exec(manual_examples()[1], names := {})
    assert names["total"] == 2


class Branching(Momentum):
    def act(self, inputs, command):
        if inputs.observation["observation"].sum() > 0:
            return Decision(inputs.memory.argmax(1))
        return Decision(inputs.memory.argmin(1))


class Counting(ActMode):
    steps = 0

    def act(self, inputs, command):
        self.steps += 1
        return Decision(inputs.observation["observation"].argmax(1) * (self.steps % 2))


@pytest.mark.parametrize(
    ("mode", "words"),
    [(Branching, r"test_export.py, line \d+: if inputs.observation"), (Counting, "actions were not the policy's")],
)
def test_what_cannot_be_traced_is_refused(mode, words, tmp_path):
    case = Case(VECTOR, spaces.Discrete(3), dict(type=own_policy(mode)))
    policy = read_policy(case.store(tmp_path / "policy.safetensors"), ConfigSource.of(dict(policy=case.policy)))
    with pytest.raises(ConfigError, match=words):
        to_onnx(*policy)


@pytest.mark.parametrize(
    ("policy", "output", "words"),
    [
        (STORED_RUN, "mine.onnx", "exists already"),
        (STORED_RUN, "policy.pt", r"must end in \.onnx"),
        (STORED_RUN, "mine.onnx/policy.onnx", "Cannot write"),
        ("nowhere", "policy.onnx", "There is no policy"),
    ],
)
def test_a_bad_command_leaves_the_folder_as_it_was(policy, output, words, tmp_path):
    Path("mine.onnx").write_text("mine")
    with pytest.raises(ConfigError, match=words):
        export(policy, output)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.onnx": "mine"}


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ConfigError, match=r"needs onnxscript.*\[onnx\]"):
        export(STORED_RUN, "policy.onnx")
