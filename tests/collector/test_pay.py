"""Every reward that PettingZoo's own loop hands out is in the return, and is learned by the agent's latest action."""

import numpy as np
import pytest
from gymnasium import spaces

from muster.entry import ConfigError, episodes, train
from tests.support.hosting import small_config
from tests.support.runs import metrics
from tests.support.spy import seen_batches, spy_policy
from tests.support.turns import Turns

pettingzoo = pytest.importorskip("pettingzoo")


class Mission:
    """The scout ends after one step. Two steps later the whole team is paid ten times the scout's action."""

    possible_agents = ["scout", "base"]

    def observation_space(self, agent):
        return spaces.Discrete(8)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return dict(scout=7, base=0), {}

    def step(self, actions):
        self.steps, self.report = self.steps + 1, actions.get("scout", getattr(self, "report", 0))
        ended = {agent: agent == "scout" or self.steps == 3 for agent in self.agents}
        self.agents = [agent for agent in self.agents if not ended[agent]]
        rewards = dict.fromkeys(self.possible_agents, 10.0 * self.report * (self.steps == 3))
        return dict.fromkeys(ended, self.steps), rewards, ended, {}, {}


class Scripted(pettingzoo.AECEnv):
    """Two players make four moves, and are paid at the moment that `when` names."""

    metadata, possible_agents = {"name": "scripted"}, ["p_0", "p_1"]

    def __init__(self, when):
        self.when = when

    def observation_space(self, agent):
        return spaces.Discrete(5)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = list(self.possible_agents), "p_0", 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            stale = dict(self.rewards)
            self._was_dead_step(action)
            if self.agents and self.when == "as the other leaves":
                self.rewards["p_1"] = 4
                self._accumulate_rewards()
            elif self.when == "at the end, without clearing":
                self.rewards = {agent: stale[agent] for agent in self.agents}
            self.agent_selection = "p_1"
            return
        self._cumulative_rewards[self.agent_selection] = 0
        self.moves += 1
        self.terminations = dict.fromkeys(self.agents, self.moves == 4)
        self.agent_selection = self.possible_agents[self.moves % 2]
        if self.when == "only in last()":
            self._cumulative_rewards[self.agent_selection] += self.moves
        elif self.when == "at the end, without clearing" and self.moves == 4:
            self.rewards = dict(p_0=3, p_1=5)
            self._accumulate_rewards()


def test_pay_after_an_agents_end_goes_to_its_last_action(tmp_path):
    policy = spy_policy(tmp_path / "spy", collect=dict(steps=32))
    train(small_config(dict(factory=Mission), policy), serial=True)
    scouted = [
        (action, reward)
        for batch in seen_batches(tmp_path / "spy")
        for shown, action, reward in zip(
            batch.observation["observation"][batch.rows], batch.action, batch.reward, strict=True
        )
        if shown == 7
    ]
    assert len(scouted) >= 40 and set(scouted) == {(0, 0), (1, 10)}


def test_an_agents_last_step_and_own_info_are_stored_though_the_episode_never_ends():
    class Endless(Mission):
        def step(self, actions):
            self.agents = ["base"]
            infos = dict(scout=dict(cost=1), base=dict(cost=100))
            return dict(base=0), dict.fromkeys(actions, -5), dict(scout=True), {}, infos

    config = small_config(dict(factory=Endless, info_keys=["cost"]), envs=1, env_steps=256)
    train(config, dir="run", serial=True)
    found = [(each["end"], each["reward"].sum(), set(each["info"]["cost"])) for each in episodes("run")]
    assert found == [("terminated", -5, {1}), ("cut", -5 * 256, {100})]


@pytest.mark.parametrize("when", ["as the other leaves", "only in last()", "at the end, without clearing"])
def test_a_game_in_turns_pays_what_pettingzoos_loop_hands_out(when, tmp_path):
    game, total = Scripted(when), 0
    game.reset()
    for _ in game.agent_iter():
        _, reward, is_over, _, _ = game.last()
        total += reward
        game.step(None if is_over else 0)

    env = dict(factory=Scripted, kwargs=dict(when=when))
    train(small_config(env, spy_policy(tmp_path / "spy"), envs=1), dir="run", serial=True)
    assert total > 0 and {row["episode_return"] for row in metrics(tmp_path / "run", "learn")} == {total / 2}
    learned = sum(batch.reward.sum() for batch in seen_batches(tmp_path / "spy"))
    assert learned == total * 128 / 4 - (when == "only in last()") * 32  # p_1's first pay comes before it has acted


def test_a_game_in_turns_that_was_made_parallel_trains(tmp_path):
    from pettingzoo.classic import tictactoe_v3
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    env = dict(factory=lambda: turn_based_aec_to_parallel(tictactoe_v3.env()))
    result = train(small_config(env), dir="run", serial=True)
    assert not result.env_restarts and 5 <= metrics(tmp_path / "run", "learn")[-1]["episode_length"] <= 9


def test_a_state_that_is_no_array_is_named_and_the_observations_stand_in():
    from pettingzoo.classic import rps_v2

    env = dict(factory=rps_v2.env)
    with pytest.raises(ConfigError, match="central_critic='observations'"):
        train(small_config(env, dict(model=dict(central_critic=True))), serial=True)
    assert train(small_config(env, dict(model=dict(central_critic="observations"))), serial=True).updates


def test_the_state_is_stored_once_for_each_env_step(tmp_path):
    class Crowd(Mission):
        possible_agents = [f"bot_{index}" for index in range(50)]

        def reset(self, seed=None, options=None):
            self.agents = self.possible_agents
            return dict.fromkeys(self.agents, 0), {}

        def step(self, actions):
            return self.reset()[0], {}, {}, {}, {}

        def state(self):
            return np.zeros(1000, np.float32)

    config = small_config(dict(factory=Crowd), dict(model=dict(central_critic=True, hidden=[4])), envs=1, env_steps=64)
    with Turns(config, tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.env_steps == 64)
        (fragment,) = (tmp_path / "run" / "fragments").iterdir()
        assert fragment.stat().st_size < 3 * 64 * 4000
