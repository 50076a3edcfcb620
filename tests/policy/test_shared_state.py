"""Whatever a mode needs travels with the weights."""

import dataclasses
import json
import shutil

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TransformObservation, TransformReward

from muster.core.system.errors import ConfigError, MusterError
from muster.entry import train
from muster.policy import Shared, load
from muster.policy.algorithms import ppo
from muster.policy.runtime.snapshot import Snapshot
from tests.support.envs import Counter, Offset
from tests.support.policies import VERSION, ActVersion, CountVersions, Tally
from tests.support.runs import metrics, summary
from tests.support.turns import Turns


def test_collectors_in_their_own_processes_have_the_learners_value_statistics(tmp_path):
    config = dict(
        env=dict(factory=lambda: TransformReward(gymnasium.make("CartPole-v1"), lambda reward: 1000 * reward)),
        policy=dict(
            type="tests.support.policies:REPORTING",
            report_dir=str(tmp_path),
            collect=dict(steps=128),
            eval=dict(episodes=1, every_steps=128),
        ),
        stop=dict(env_steps=768),
        system=dict(collectors=1),
    )
    train(config, dir=tmp_path / "run")

    learned = np.loadtxt(tmp_path / "learn")  # a row per version: its fingerprint, count, mean and variance
    assert learned[:, 1].tolist() == [128, 256, 384, 512, 640, 768]
    assert learned[:, 2].min() > 1000
    for mode, versions in (("collect", 4), ("eval", 1)):
        seen = {tuple(row) for row in np.loadtxt(tmp_path / mode) if row[0] in learned[:, 0]}
        assert len(seen) >= versions
        assert seen <= set(map(tuple, learned))


class ReadsBaseline(ActVersion):
    def act(self, inputs, command):
        self.state["baseline"]
        return super().act(inputs, command)


class ReadsOwnBaseline(ActVersion):
    def act(self, inputs, command):
        return super().act(inputs, command | {"baseline": self.baseline})


class KeepsBaseline(CountVersions):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.baseline = Tally()


def learn_only(settings, spaces):
    return {"version": Shared(Tally()), "baseline": Shared(Tally(), read_by=[])}


@pytest.mark.parametrize(
    ("mode", "changes"),
    [
        ("collect", dict(collect=ReadsBaseline, state=learn_only)),
        ("collect", dict(collect=ReadsBaseline, learn=KeepsBaseline)),
        ("collect", dict(collect=ReadsOwnBaseline, learn=KeepsBaseline)),
        ("eval", dict(eval=ReadsBaseline, state=learn_only)),
    ],
    ids=["declared for learn alone", "never declared", "an attribute of learn mode", "in eval mode"],
)
def test_reading_state_that_only_learn_mode_has_is_refused_before_any_training(tmp_path, mode, changes):
    config = dict(env=dict(factory=Counter), policy=dict(type=dataclasses.replace(VERSION, **changes)))
    with pytest.raises(ConfigError, match=rf"{mode} mode reads .*baseline.*read_by=\['{mode}'\]"):
        train(config, dir=tmp_path / "run", serial=True)
    assert (summary(tmp_path / "run")["env_steps"], summary(tmp_path / "run")["version"]) == (0, -1)


def test_observation_statistics_count_each_sample_once(tmp_path):
    acted_on = []

    class Watched(gymnasium.Wrapper):
        def reset(self, **options):
            self.latest, info = super().reset(**options)
            return self.latest, info

        def step(self, action):
            acted_on.append(self.latest)
            self.latest, *rest = super().step(action)
            return self.latest, *rest

    class Echo:
        """Delivers every result twice."""

        def __init__(self, link):
            self.link = link

        def __getattr__(self, name):
            return getattr(self.link, name)

        def poll(self, message):
            self.link.poll(message.model_copy(update={"wants_task": False}))
            return self.link.poll(message)

    config = dict(
        env=dict(factory=lambda slot: Watched(Offset(slot, means=(0, 100, 1000)))),
        policy=dict(
            type="ppo", preprocess=[dict(type="normalize")], collect=dict(steps=90), eval=dict(every_steps=None)
        ),
        stop=dict(env_steps=450),
        system=dict(collectors=3, envs_per_collector=1),
    )
    with Turns(config, tmp_path / "run", wrap_link=Echo) as turns:
        status = turns.run()

    statistics = Snapshot.read(tmp_path / "run").state["observation_normalizer"]
    assert set(np.round(acted_on, -2).ravel()) == {0, 100, 1000}
    assert statistics["parts.0.count"] == status.env_steps == len(acted_on) == 450
    np.testing.assert_allclose(statistics["parts.0.mean"], np.mean(acted_on, 0), rtol=1e-12)
    np.testing.assert_allclose(statistics["parts.0.variance"], np.var(acted_on, 0), rtol=1e-12)
    assert ["policy_loss" in row for row in metrics(tmp_path / "run", "learn")] == [False, True, True, True, True]


SHIFTED = """
import gymnasium, numpy as np
from gymnasium.wrappers import TransformObservation

def make():
    space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    return TransformObservation(gymnasium.make("CartPole-v1"), lambda x: x * 100 + 1000, space)

config = dict(
    env=dict(factory=make),
    policy=dict(
        type="ppo",
        preprocess=[dict(type="normalize")],
        collect=dict(steps=512),
        learn=dict(learning_rate=2e-3),
        eval=dict(episodes=3, every_steps=2048),
    ),
    stop=dict(env_steps=4096),
)
"""


def test_the_best_file_alone_repeats_the_runs_own_evaluation(tmp_path, muster):
    (tmp_path / "shifted.py").write_text(SHIFTED)
    result = train("shifted.py", dir="run", serial=True)
    (best,) = (row for row in metrics(tmp_path / "run", "eval") if row["version"] == result["best_version"])
    shutil.move("run/best.safetensors", "elsewhere.safetensors")
    shutil.rmtree("run")

    options = ["--config", "shifted.py", "--episodes", 3, "--seed", best["seeds"][0], "--json"]
    command = muster("eval", "elsewhere.safetensors", *options)
    agent, returns = load("elsewhere.safetensors"), []
    env = TransformObservation(gymnasium.make("CartPole-v1"), lambda x: x * 100 + 1000, None)
    for seed in best["seeds"]:
        agent.reset()
        (observation, _), is_over = env.reset(seed=seed), False
        returns.append(0)
        while not is_over:
            observation, reward, *ends, _ = env.step(agent.act(observation))
            returns[-1], is_over = returns[-1] + reward, any(ends)

    assert best["eval_return"] > 100
    assert returns == best["returns"] == json.loads(command.finish())["returns"]


def test_a_loaded_policy_explores_only_when_asked_and_needs_its_own_code(tmp_path):
    own = dataclasses.replace(ppo.PPO)
    config = dict(
        env=dict(id="CartPole-v1"), policy=dict(type=own, eval=dict(every_steps=None)), stop=dict(env_steps=16)
    )
    train(config, dir="run", serial=True)

    with pytest.raises(ConfigError, match=r"policy\.type is your own code.*config="):
        load("run")
    agent = load("run", config=config)
    assert len({agent.act(np.ones(4)) for _ in range(50)}) == 1
    assert {agent.act(np.ones(4), deterministic=False) for _ in range(50)} == {0, 1}
    with pytest.raises(MusterError, match=r"shape \(3,\), but its space has \(4,\)"):
        agent.act(np.ones(3))
