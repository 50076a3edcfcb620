"""An exported policy acts as the loaded one does. A graph takes seconds to trace, so each case mixes many features."""

import gc
import json
import logging
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces

from muster.entry import ConfigError, export
from muster.policy import ActMode, Decision, load
from muster.policy.export import verified
from tests.support.exports import (
    CASES,
    HOSTILE,
    ROWS,
    STEPS,
    STORED_RUN,
    VECTOR,
    Case,
    Momentum,
    columns,
    command,
    export_case,
    gcc,
    leaves,
    observe,
    own_policy,
    play,
    play_c,
    play_onnx,
)
from tests.support.runs import ROOT

TRACES = {}


@pytest.fixture(autouse=True)
def no_trace_log(monkeypatch):
    """Pytest listens to this logger, and torch then spends seconds on describing each graph to it."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])


@pytest.fixture
def trace_once(monkeypatch):
    """Lets all exports of a case in this file share one trace."""
    trace = verified.trace

    def share(case):
        def shared(graph):
            if case not in TRACES:
                TRACES[case] = trace(graph)
            return TRACES[case]

        monkeypatch.setattr(verified, "trace", shared)

    return share


def assert_acts_alike(found, expected, is_valid):
    """`found` has the outputs for all steps, in their order. Those of a model that samples end with the likeliest."""
    for actions, wanted in zip(found[-len(expected) :], expected.values(), strict=True):
        np.testing.assert_allclose(actions[is_valid], wanted, rtol=0, atol=1e-5, strict=False)
        assert actions.shape[1:] == wanted.shape[1:]


def assert_samples_alike(case, agent, model, step_in_c, count=2000):
    """Draws many first actions for one observation. Then one episode in C, where only the generator's state moves."""
    observation = observe(case)
    agent.reset()
    expected = columns([leaves(action, "action") for action in agent.act_batch([observation] * count)])
    steps = columns([leaves(observation, "observation") | dict(is_first=True)] * count)
    in_c, _ = step_in_c(steps)
    for drawn in (play_onnx(model, steps, count).values(), [in_c[field] for field in in_c.dtype.names]):
        for found, wanted in zip(drawn, expected.values(), strict=False):
            assert wanted.std(0).max() > 0.01
            for statistic in (np.mean, np.std):
                assert (abs(statistic(found, 0) - statistic(wanted, 0)) <= 0.15 * wanted.std(0) + 0.01).all()
    steps["is_first"][1:] = False
    assert np.ptp(step_in_c(steps)[0][in_c.dtype.names[0]][-100:], axis=0).any()


@pytest.mark.parametrize("name", CASES)
def test_onnx_and_c_act_as_the_loaded_policy_and_refuse_the_same_readings(name, trace_once):
    if name == "ppo" and torch.__version__ < "2.13":
        pytest.skip("this torch cannot export an LSTM")
    trace_once(name)
    said = export_case(name, path := Path("my models/policy.onnx"))
    agent = load("policy.safetensors", "mine.py")
    steps, expected, is_valid = play(CASES[name], agent)
    assert all(np.unique(part, axis=0, return_counts=True)[1].max() < 0.9 * STEPS for part in expected.values())
    assert 0.9 < is_valid.mean() < 1 or name == "sac", "only its observations cannot be bad"

    *actions, valid = play_onnx(path, steps, ROWS).values()
    assert (valid == is_valid).all()
    assert_acts_alike(actions, expected, is_valid)
    assert [part.dtype for part in actions[: len(expected)]] == [part.dtype for part in expected.values()]
    model = onnx.load(path)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    onnx.checker.check_model(model, full_check=True)
    assert (metadata["muster.format"], metadata["muster.version"], metadata["muster.env_steps"]) == ("1", "7", "700")
    assert json.loads(metadata["muster.spaces"])["observation"] and metadata["muster.name"] == HOSTILE
    assert b'.py"' not in path.read_bytes() and said.endswith("out valid: bool [batch]\n")
    assert ("Scan" in {node.op_type for node in model.graph.node}) == (name == "sac"), "only its encoder calls len"

    said = export_case(name, source := Path("my models/2 robots' arm.c"))
    inputs = [value.name for value in model.graph.input if not value.name.startswith("state.")]
    gcc("-fstack-usage", "-shared", "-fPIC", source, "-o", "policy.so")
    step_in_c = partial(play_c, Path("policy.so"), source.with_suffix(".h"), "policy_2_robots_arm", inputs)
    outputs, statuses = step_in_c(steps)
    assert ((statuses == 0) == is_valid).all() and not any(outputs[~is_valid].tobytes())
    assert set(statuses) == {0, *dict(ppo=[1, 2], dqn=[2], efficient_dqn=[1, 2], sac=[]).get(name, [1])}
    assert_acts_alike([outputs[field] for field in outputs.dtype.names], expected, is_valid)
    code, header = source.read_text("ascii"), source.with_suffix(".h").read_text("ascii")
    assert ("keeps float64" in said) == bool(re.search(r"\bdouble\b", code)) == (name == "iql")
    assert not re.search(r"malloc|stdio|stdlib|(?m:^ +static (?!const))", code)
    assert sorted(each.suffix for each in source.parent.iterdir()) == [".c", ".h", ".onnx"]
    frames = {name: int(size) for name, size in re.findall(r":(\w+)\t(\d+)", next(Path().glob("*.su")).read_text())}
    stack = frames.pop("policy_2_robots_arm_step") + frames.pop("run_graph", 0) + max(frames.values())
    assert stack <= int(re.search(r"_STACK_BYTES (\d+)", header)[1]) < 1.5 * stack + 1000
    assert "hidden" not in header + command("info", "policy.safetensors"), "only critics see it"
    weights = [tensor.raw_data for tensor in model.graph.initializer if len(tensor.raw_data) > 999]
    assert len(weights) == len(set(weights)), "the likeliest action and a sampled one share the network"
    if name in ("impala", "td3"):
        assert [node.op_type for node in model.graph.node].count("GRU") == 1, "the actor's, and only once"
    if name in ("impala", "sac", "efficient_sac", "bc"):
        assert_samples_alike(CASES[name], agent, path, step_in_c)


def test_a_collect_mode_with_a_memory_of_its_own_keeps_it_beside_eval_modes(trace_once):
    trace_once("own")
    export_case("own", "policy.onnx")
    agent = load("policy.safetensors", "mine.py")
    steps = dict(observation=np.zeros((3, 3), np.float32), is_first=np.array([True, False, False]))
    assert play_onnx("policy.onnx", steps, 1)["action"][:, 1].tolist() == [0, 1, 2]
    assert [agent.act(np.zeros(3), deterministic=each)[1] for each in (False, True, False)][::2] == [0, 2]


def test_float32_leaves_no_float64_and_keeps_actions_within_float64_bounds(trace_once):
    trace_once("bc")
    export_case("bc", "policy.onnx", "--float32")
    steps, expected, is_valid = play(CASES["bc"], load("policy.safetensors", "mine.py"))
    *actions, valid = play_onnx("policy.onnx", steps, ROWS).values()

    assert (valid == is_valid).all() and 0.1 - 1e-7 < np.abs(actions[1][valid].astype(float)).max() <= 0.1
    assert_acts_alike(actions, expected, is_valid)
    model = onnx.shape_inference.infer_shapes(onnx.load("policy.onnx"), check_type=True, strict_mode=True)
    assert "double" not in onnx.printer.to_text(model) and "double" in onnx.printer.to_text(TRACES["bc"])


@pytest.mark.parametrize("output", ["policy.onnx", "policy.c"])
def test_float32_is_refused_where_the_bounds_need_more_digits(output, trace_once, tmp_path):
    trace_once("iql")
    with pytest.raises(ConfigError, match="--float32 would change"):
        export_case("iql", f"out/{output}", "--float32")
    assert not list(Path("out").iterdir())


CLOCK = {"parts.0.mean": [1.7e9, 0], "parts.0.scale": 10, "parts.0.variance": 100}
SPREAD = np.repeat([5e5, 0.01], 3)
ODOMETER = {"parts.0.mean": 2 * SPREAD, "parts.0.scale": SPREAD, "parts.0.variance": SPREAD**2}


@pytest.mark.parametrize(
    ("preprocess", "statistics"),
    [
        ([dict(type="select", indices=[2, 0]), dict(type="normalize")], CLOCK),
        ([dict(type="delta")], {}),
        ([dict(type="delta", join=True), dict(type="normalize")], ODOMETER),
    ],
    ids=["only the normalizer knows the size", "nothing knows it", "it ranges widely in small steps"],
)
def test_float32_is_refused_for_an_unbounded_timestamp(preprocess, statistics):
    policy = dict(type="td3", model=dict(hidden=[4]), preprocess=preprocess)
    case = Case(spaces.Box(-np.inf, np.inf, (3,), np.float64), spaces.Box(-1, 1, (1,)), policy, statistics=statistics)
    with pytest.raises(ConfigError, match="--float32 would change"):
        command("export", case.store(Path("policy.safetensors")), "--output=policy.onnx", "--float32")


def manual_examples(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / "deploying.md").read_text("utf-8"), re.DOTALL)


def test_the_manuals_loop_plays_as_load_does_where_torch_and_muster_cannot_be_imported(trace_once):
    loading, loop = manual_examples("python")
    trace_once("es")
    Path("runs/cartpole").mkdir(parents=True)
    export_case("es", "cartpole.onnx", snapshot="runs/cartpole/best.safetensors")

    exec(loading, names := {})
    script = f"import sys; sys.modules.update(torch=None, muster=None, onnx=None)\n{loop}print(observation.tolist())"
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout

    assert printed.splitlines() == [str(names["total"]), str(names["observation"].tolist())]


def test_the_manuals_c_program_plays_as_load_does_beside_a_second_policy(trace_once):
    trace_once("es")
    for output in ("other.c", "cartpole.c"):
        export_case("es", output)
    Path("play.c").write_text('#include "other.h"\n' + manual_examples("c")[0])
    gcc("play.c", "cartpole.c", "other.c", "-o", "play")

    agent, env, steps, done = load("policy.safetensors"), gymnasium.make("CartPole-v1"), 0, False
    env.reset()
    env.unwrapped.state = observation = np.array([0, 0, 0.05, 0])
    while not done:
        observation, _, terminated, truncated, _ = env.step(agent.act(observation))
        steps, done = steps + 1, terminated or truncated
    assert subprocess.check_output([Path("play").absolute()], text=True) == f"{steps} steps\n"
    with pytest.raises(AssertionError, match="removes the check for NaN"):
        gcc("-ffast-math", "-fsyntax-only", "cartpole.c")


def test_a_snapshot_an_onnx_file_and_a_c_comment_say_the_same_and_text_stays_text(trace_once):
    trace_once("es")
    Path("run").mkdir()
    final = dict(eval_score="eval_length", final_eval_return=12.5, final_eval_score=3)
    Path("run/summary.json").write_text(json.dumps(final | dict(final_eval=dict(version=7, seeds=[5, 6]))))
    start = dict(env_steps=0, code=dict(sha256=HOSTILE), git=dict(commit="abc"), command=["mine"])
    Path("run/provenance.json").write_text(json.dumps(dict(starts=[start])))
    for output in ("policy.onnx", "policy.c"):
        export_case("es", output, snapshot="run/best.safetensors")

    of_run, of_model = (json.loads(command("info", path, "--json")) for path in ("run", "policy.onnx"))
    assert [port["name"] for port in of_model.pop("outputs")][::3] == ["action", "valid"]
    assert of_model.pop("inputs")[0] == dict(name="observation", dtype="float32", shape=["batch", 4])
    assert of_run["provenance"].pop("command") == ["mine"] and of_run["provenance"]["git"] == dict(commit="abc")
    assert of_model == {key: of_run[key] for key in of_model} and of_model["score"]["mean_return"] == 12.5
    name, *lines = command("info", "run").splitlines()
    shared = [line for line in lines if not line.startswith(("  code:", "  command:"))]
    assert name.endswith(r"??/\n#error é\x1b[2J" + "\\") and "Algorithm: es" in lines
    for file in ("policy.c", "policy.h"):
        assert {f" * {line}" for line in shared} < set(Path(file).read_text().partition("*/")[0].splitlines())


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
    case.store(Path("policy.safetensors"))
    request.addfinalizer(gc.enable)
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    gc.disable()
    logging.disable(logging.INFO)
    generator = torch.get_rng_state()

    export("policy.safetensors", "cartpole.onnx", config=dict(policy=case.policy))
    assert (gc.isenabled(), logging.root.manager.disable) == (False, logging.INFO)
    assert torch.equal(generator, torch.get_rng_state())

    monkeypatch.setattr(gymnasium, "make", lambda _: Lamps())
    exec(manual_examples("python")[1], names := {})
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


class Searching(ActMode):
    def act(self, inputs, command):
        observation = inputs.observation["observation"]
        return Decision(observation.argmax(1) * (observation.nonzero().sum() > -1))


@pytest.mark.parametrize(
    ("mode", "output", "words"),
    [
        (Branching, "policy.onnx", r"test_export.py, line \d+: if inputs.observation"),
        (Counting, "policy.onnx", "actions were not the policy's"),
        (Searching, "policy.c", "cannot be written as C.*NonZero"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(mode, output, words):
    case = Case(VECTOR, spaces.Discrete(3), dict(type=own_policy(mode)))
    with pytest.raises(ConfigError, match=words):
        export(case.store(Path("policy.safetensors")), f"out/{output}", config=dict(policy=case.policy))
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize(
    ("policy", "output", "words"),
    [
        (STORED_RUN, "mine.onnx", "exists already"),
        (STORED_RUN, "mine.c", r"mine\.h exists already"),
        (STORED_RUN, "policy.pt", r"must end in \.onnx or \.c"),
        (STORED_RUN, "policy.C", "for C[+][+]"),
        (STORED_RUN, "mine.onnx/policy.c", "Cannot write"),
        (STORED_RUN, "what??!.c", "cannot #include"),
        ("nowhere", "policy.onnx", "There is no policy"),
    ],
)
def test_a_bad_command_leaves_the_folder_as_it_was(policy, output, words, tmp_path):
    mine = {"mine.onnx": "model", "mine.h": "header"}
    for name, text in mine.items():
        Path(name).write_text(text)
    with pytest.raises(ConfigError, match=words):
        export(policy, output)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == mine


@pytest.mark.parametrize(("module", "extra"), [("onnxscript", "onnx"), ("emx_onnx_cgen", "c")])
def test_a_missing_extra_is_named(module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"needs {module}.*\[{extra}\]"):
        export(STORED_RUN, f"policy.{extra}")
