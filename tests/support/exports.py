"""Policies with random weights that mix many features, and players for their exports."""

import ctypes
import dataclasses
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn
from typer.testing import CliRunner

from muster.core.data.spaces import Spaces
from muster.entry import MusterError
from muster.entry.cli import app
from muster.policy import ActMode, Decision, Preprocessor, Shared
from muster.policy.algorithms import ppo
from muster.policy.observations.normalizers import Normalizer
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot
from tests.support.runs import ROOT

STORED_RUN = ROOT / "tests" / "formats" / "1" / "run"
STEPS, ROWS = 1000, 4
VECTOR = spaces.Box(-3, 5, (3,))
HOSTILE = "*/ int x; /* ??/\n#error é\x1b[2J\\"
STRICT = "-std=c99 -Wall -Wextra -pedantic -Werror -Wshadow -Wdouble-promotion -Wmissing-prototypes -Wvla".split()  # noqa: SIM905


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


class Drifting(Momentum):
    """A collect mode whose memory is as large as eval mode's, but another."""

    def act(self, inputs, command):
        return Decision(inputs.memory, inputs.memory + 1)


def own_policy(mode, collect=None):
    def state(settings, spaces):
        return {"scorer": Shared(nn.Linear(3, 3)), "whitener": Shared(Normalizer((3,)))}

    return dataclasses.replace(ppo.PPO, state=state, learn=Idle, collect=collect or mode, eval=mode)


class Idle(ppo.LearnMode):
    def learn(self, batch, command):
        return {}


@dataclasses.dataclass
class Case:
    observations: spaces.Space
    actions: spaces.Space
    policy: dict
    has_mask_in_info: bool = False
    statistics: dict = dataclasses.field(default_factory=dict)
    """Arrays of the observation normalizer that are not random."""

    def store(self, path):
        """With random weights and statistics: those that training starts from would hide most mistakes."""
        torch.manual_seed(0)
        experiment = Experiment.parse(dict(env=dict(id="Unused-v0"), policy=self.policy))
        described = Spaces.of(self.observations, self.actions, {"action_mask": 1} if self.has_mask_in_info else {})
        state, rng = (
            experiment.policy.build("eval", described, reads_all=True)[0].state.dump(),
            np.random.default_rng(0),
        )
        for arrays in (state[name] for name in state if not name.startswith("$")):
            for name, array in arrays.items():
                if name.endswith(("scale", "running_var")):
                    array[...] = rng.uniform(0.5, 2, array.shape)
                elif array.dtype.kind == "f":
                    array += rng.normal(0, array[0].size ** -0.5 if array.ndim > 1 else 0.3, array.shape)
        for name, value in self.statistics.items():
            state["observation_normalizer"][name][...] = value
        path.write_bytes(
            Snapshot(7, 700, experiment.json | dict(name=HOSTILE), described, state, dict(code=HOSTILE)).to_bytes()
        )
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
        dict(
            type="impala",
            model=dict(hidden=[8], activation="gelu", recurrent=dict(type="gru", size=64)),  # too large to be folded
            eval=dict(sample=True),
        ),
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
            eval=dict(sample=True),
        ),
    ),
    "td3": Case(
        VECTOR,
        spaces.Box(-20, 40, (2,), np.int32),
        dict(
            type="td3",
            model=dict(hidden=[8], activation="silu", recurrent=dict(type="gru", size=4)),
            preprocess=[dict(type=Smooth)],
        ),
    ),
    "efficient_sac": Case(
        spaces.Dict(sensor=spaces.Box(-np.inf, np.inf, (3,), np.float64), hidden=spaces.Dict(wind=VECTOR)),
        spaces.Box(-2, 2, (2,)),
        dict(
            type="efficient_sac",
            model=dict(hidden=[8], critic_only=["hidden"]),
            preprocess=[dict(type="stack", size=2, keys=["hidden"])],
            eval=dict(sample=True),
        ),
    ),
    "efficient_dqn": Case(VECTOR, spaces.Discrete(5), dict(type="efficient_dqn", model=dict(hidden=[16])), True),
    "es": Case(
        spaces.Box(-3, 3, (4,)),  # with these spaces it can also play CartPole, for the manual
        spaces.Discrete(2),
        dict(type="es", model=dict(hidden=[8]), preprocess=[dict(type="delta", join=True), dict(type="normalize")]),
    ),
    "bc": Case(
        spaces.Dict({HOSTILE: VECTOR, "a b": spaces.Box(-1, 1, (2,), np.float64), "a-b": spaces.Discrete(2)}),
        spaces.Dict(gear=spaces.Discrete(6), arm=spaces.Tuple([spaces.Box(-0.1, 0.1, (2,), np.float64)])),
        dict(type="bc", demonstrations="unused", model=dict(hidden=[8], activation="relu"), eval=dict(sample=True)),
    ),
    "iql": Case(
        spaces.Box(1.7e9 - 10, 1.7e9 + 10, (2,), np.float64),
        spaces.Box(-1, 1, (1,)),
        dict(type="iql", experience=["unused"], model=dict(hidden=[8]), preprocess=[dict(type="rescale")]),
    ),
    "own": Case(
        VECTOR,
        spaces.Box(np.float32([-0.1, -np.inf, 0]), np.float32([3, np.inf, np.inf])),
        dict(type=own_policy(Momentum, Drifting), eval=dict(sample=True)),
    ),
}


def leaves(value, name):
    if not isinstance(value, dict | tuple):
        return {name: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, child in children for path, leaf in leaves(child, f"{name}.{key}").items()}


def spoil(observation, space, rng):
    """The observation with one bad reading, or None if the part that is drawn can have none."""
    if isinstance(observation, dict | tuple):
        parts = dict(observation) if isinstance(observation, dict) else dict(enumerate(observation))
        key = list(parts)[rng.integers(len(parts))]
        parts[key] = np.int8([1, 1, 1, 0, 0, 0, 0]) if key == "action_mask" else spoil(parts[key], space[key], rng)
        return None if parts[key] is None else parts if isinstance(observation, dict) else tuple(parts.values())
    spoiled = np.array(observation)
    if spoiled.dtype.kind == "f":
        spoiled.flat[-1] = rng.choice([np.nan, np.inf, -np.inf, 3e38])
    elif spoiled.dtype == np.int64:
        count = np.ravel(getattr(space, "nvec", None) if space.shape else space.n)[0]
        spoiled.flat[0] = np.ravel(space.start)[0] + rng.choice([-1, count, 2**40])
    else:
        return None
    return spoiled


def observe(case):
    """A random observation, without what only critics see."""
    observation = case.observations.sample()
    if isinstance(observation, dict):
        observation.pop("hidden", None)
    return observation


def play(case, agent):
    """Episodes of random observations, some of them bad: a model's inputs, and the outputs that the agent implies."""
    rng, steps, answers = np.random.default_rng(1), [], []
    case.observations.seed(1)
    for t in range(STEPS):
        observation, step = observe(case), {"is_first": t % (STEPS // ROWS) == 0 or rng.random() < 0.05}
        if case.has_mask_in_info:
            step["action_mask"] = ((rng.random(5) < 0.5) | (np.arange(5) == t % 5)) & (t % 50 != 7)
        elif isinstance(observation, dict) and "action_mask" in observation:
            observation["action_mask"][[t % 3, 3 + t % 4]] = 1
        if t % 16 == 5 and (spoiled := spoil(observation, case.observations, rng)) is not None:
            observation = spoiled
        if step["is_first"]:
            agent.reset()
        try:
            answers.append(leaves(agent.act(observation, step.get("action_mask"), deterministic=True), "action"))
        except MusterError:
            answers.append(None)
        step |= leaves(observation, "observation")
        if "observation.action_mask" in step:
            step["action_mask"] = step.pop("observation.action_mask").astype(bool)
        steps.append(step)
    return columns(steps), columns([each for each in answers if each]), np.array([bool(each) for each in answers])


def columns(rows):
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def play_onnx(path, steps, rows):
    """The model's outputs for the steps, which are folded into `rows` rows whose episodes start at different times."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, outputs = onnxruntime.InferenceSession(path, options), []
    folded = {name: array.reshape(rows, -1, *array.shape[1:]) for name, array in steps.items()}
    dtypes = {item: item.type[7:-1].replace("float", "float32") for item in session.get_inputs()}
    given = {item.name: np.zeros((rows, *item.shape[1:]), dtype) for item, dtype in dtypes.items()}
    for t, is_first in enumerate(folded.pop("is_first").T):
        for name, array in given.items():
            if name.startswith("state."):
                array[is_first] = 0
            else:
                array[:] = folded[name][:, t]
        outputs.append(dict(zip([item.name for item in session.get_outputs()], session.run(None, given), strict=True)))
        given |= {name: outputs[-1].pop(f"next_{name}") for name in given if name.startswith("state.")}
    return {name: np.concatenate(array.swapaxes(0, 1)) for name, array in columns(outputs).items()}


def gcc(*arguments):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    result = subprocess.run(["gcc", *STRICT, *arguments, "-lm"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:3000]


def structs(header):
    """The input, output and memory structs of a header, as NumPy dtypes."""
    for body in re.findall(r"(?s)typedef struct {\n(.*?)}", header.read_text()):
        fields = re.findall(r"(?m)^    (\w+?)(?:_t)? (\w+)([\[\]\d]*);", body)
        types = dict(float="f4", char="i1")
        yield np.dtype([(n, types.get(t, t), tuple(map(int, re.findall(r"\d+", s)))) for t, n, s in fields], align=True)


def play_c(library, header, prefix, names, steps):
    """The compiled step's output structs and statuses. `names` are the inputs, in the order of their fields."""
    library, count = ctypes.CDLL(str(library.absolute())), len(steps["is_first"])
    inputs, outputs, memory = (np.zeros(count, dtype) for dtype in structs(header))
    for field, name in zip(inputs.dtype.names, names, strict=True):
        inputs[field] = steps[name]
    memory.view(np.uint8)[:] = 255  # a reset needs nothing of what was there
    statuses = []
    for t, is_first in enumerate(steps["is_first"]):
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in (memory, inputs[t:], outputs[t:])]
        if is_first:
            library[f"{prefix}_reset"](pointers[0], *[t] * ("random" in memory.dtype.names))
        statuses.append(library[f"{prefix}_step"](*pointers))
    return outputs, np.array(statuses)


def command(*arguments):
    """What the `muster` command prints."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def export_case(name, output, *options, snapshot="policy.safetensors"):
    Path("mine.py").write_text(f"from {__name__} import CASES\nconfig = dict(policy=CASES[{name!r}].policy)")
    return command("export", CASES[name].store(Path(snapshot)), "--output", output, "--config", "mine.py", *options)
