"""`policy.compile` and `policy.precision` learn what plain torch learns, or say why they have no effect."""

import re
import shutil
import warnings

import numpy as np
import pytest
import torch

from muster.core.data.spaces import Spaces
from muster.policy import tape
from muster.policy.runtime.advice import advice_on_updates
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.tape import kernels
from tests.policy.tape.test_tape import CASES
from tests.support.lessons import CHOICES, VECTOR, assert_same_state, train_on_noise


@pytest.fixture(autouse=True)
def warnings_fail(monkeypatch):
    monkeypatch.setattr(tape, "warn", warnings.warn)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "policy.|.* cannot be used")
        yield


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that the compiler would get. They are run as they are, since compiling takes long."""
    given = []
    monkeypatch.setattr("torch._inductor.standalone_compile", lambda graph, *_, **__: given.append(graph) or graph)
    return given


@pytest.mark.parametrize(("case", "count"), [("ppo-box", 1), ("dqn", 1), ("sac", 1), ("efficient_sac", 2)])
def test_a_whole_update_is_one_graph_that_does_what_plain_torch_does(case, count, graphs, monkeypatch):
    monkeypatch.setattr(kernels, "_ONEDNN_FROM", 2**12 if torch.backends.mkldnn.is_available() else np.inf)
    observation, action, policy = CASES[case]
    plain, plain_metrics = train_on_noise(policy | dict(tape=False), observation, action)

    compiled, metrics = train_on_noise(policy | dict(compile=True), observation, action)

    assert len(graphs) == count
    assert_same_state(compiled, plain)
    assert metrics == pytest.approx(plain_metrics, rel=1e-3, abs=1e-5)


def test_an_untaped_call_splits_the_graph_and_sees_what_came_before(graphs):
    def function(x):
        doubled = (2 * x).T
        tape.untaped(torch.Tensor.add_)(doubled[0], 1)
        return doubled.sum(1)

    mode, _ = ConfiguredPolicy.parse(dict(type="ppo", compile=True)).build("learn", Spaces.of(VECTOR, CHOICES, {}))
    compiled, inputs = tape.taped(mode, function), torch.arange(12.0).view(2, 3, 2)
    torch.testing.assert_close(list(map(compiled, inputs)), list(map(function, inputs)))
    assert len(graphs) == 2


@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
def test_a_compiled_update_learns_what_plain_torch_does(monkeypatch):
    # Probing for vector instructions and precompiling headers take seconds, and would test only torch.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)
    observation, action, policy = CASES["dqn"]
    policy = policy | dict(model=dict(hidden=[], dueling=False))
    assert_same_state(*(train_on_noise(policy | dict(compile=each), observation, action)[0] for each in (True, False)))


def test_a_compiler_that_fails_leaves_the_update_to_a_tape_and_says_so(monkeypatch):
    monkeypatch.setattr("torch._inductor.standalone_compile", None)
    observation, action, policy = CASES["dqn"]
    with pytest.warns(UserWarning, match="policy.compile has no effect, since torch could not compile") as told:
        state, _ = train_on_noise(policy | dict(compile=True), observation, action)
    assert len(told) == 1
    assert_same_state(state, train_on_noise(policy, observation, action)[0])


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        (dict(type="impala", compile=True), "compile has no effect, since this algorithm has no taped update"),
        (dict(type="dqn", compile=True, model=dict(recurrent={})), "compile has no effect, since the model is recurr"),
        (dict(type="dqn", precision="bfloat16"), "precision has no effect, since the device has no bfloat16"),
    ],
)
def test_a_setting_that_has_no_effect_says_why(policy, words, monkeypatch):
    monkeypatch.setattr(tape, "has_bfloat16", lambda device: False)
    with pytest.warns(UserWarning, match=words):
        ConfiguredPolicy.parse(policy).build("learn", Spaces.of(VECTOR, CHOICES, {}))


@pytest.mark.parametrize("way", [dict(tape=False), {}, dict(compile=True)])
def test_bfloat16_rounds_the_wide_products_and_keeps_the_weights_in_float32(way, graphs, monkeypatch):
    monkeypatch.setattr(tape, "has_bfloat16", lambda device: True)
    observation, action, policy = CASES["dqn"]
    policy = policy | dict(model=dict(hidden=[128, 128]))
    _, exact = train_on_noise(policy, observation, action)

    state, rounded = train_on_noise(policy | way | dict(precision="bfloat16"), observation, action)

    assert {array.dtype for array in state["network"].values()} == {np.dtype("float32")}
    assert 1e-6 < abs(rounded["loss"] / exact["loss"] - 1) < 0.05


@pytest.mark.parametrize(
    ("policy", "named"),
    [
        (dict(type="efficient_sac"), ["precision", "compile"]),
        (dict(type="sac", compile=True), ["precision"]),
        (dict(type="sac", precision="bfloat16", model=dict(recurrent={})), []),
        (dict(type="ppo"), []),
        (dict(type="impala", model=dict(hidden=[512])), []),
    ],
)
def test_the_advice_names_the_settings_that_are_off_and_would_work(policy, named):
    assert re.findall(r"policy\.(\w+)", advice_on_updates(ConfiguredPolicy.parse(policy))) == named
