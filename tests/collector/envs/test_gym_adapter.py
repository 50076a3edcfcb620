"""Both Gym APIs, and the numbers in `info`."""

import numpy as np
import pytest
from gymnasium import spaces

from muster.core.data.fragment import End, Fragment
from muster.core.system.errors import ConfigError
from muster.entry import train
from tests.support.envs import Counter
from tests.support.hosting import answer, first_episode, open_envs, small_config
from tests.support.runs import metrics
from tests.support.spy import seen_batches, spy_policy


class Old:
    """Observes [episode, seed]. Odd episodes end by a time limit."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)
    episode = given_seed = 0

    def seed(self, seed):
        self.given_seed = seed

    def reset(self):
        self.episode, self.t = self.episode + 1, 0
        return [self.episode, self.given_seed]

    def step(self, action):
        self.t += 1
        info = {"TimeLimit.truncated": self.episode % 2 == 1} if self.t == 3 else {}
        return [self.episode, self.given_seed], 1, self.t == 3, info


def test_an_env_with_the_old_api_trains_and_its_time_limits_are_truncations(tmp_path):
    result = train(small_config(dict(factory=Old), spy_policy(tmp_path / "spy")), serial=True)

    seen = Fragment.join(seen_batches(tmp_path / "spy"))
    episode, seed = seen.observation["observation"][seen.first_rows].T
    is_over = seen.end != End.CUT
    assert result.updates == 2
    assert set(seen.end[is_over & (episode % 2 == 1)]) == {End.TRUNCATED}
    assert set(seen.end[is_over & (episode % 2 == 0)]) == {End.TERMINATED}
    assert len(set(seed) - {0}) == 2


def test_an_old_observation_that_ends_in_a_dict_is_not_taken_for_info():
    class Pair(Old):
        observation_space = spaces.Tuple([spaces.Discrete(9), spaces.Dict(depth=spaces.Discrete(9))])

        def reset(self):
            return 4, {"depth": 7}

    with open_envs(factory=Pair) as envs:
        assert answer(envs).resets.observation == {"0": [4], "1.depth": [7]}


class Telling(Counter):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"t": np.array([self.t]), "won": True if self.t == 3 else None, "word": "high"}


def test_numbers_in_info_are_logged_as_means_over_the_steps_that_have_them(tmp_path):
    env = dict(factory=Telling, info_keys=["t", "won", "absent"])
    train(small_config(env, dict(collect=dict(steps=60)), env_steps=60), dir="run", serial=True)

    (row,) = metrics(tmp_path / "run", "learn")
    assert {name: value for name, value in row.items() if name.startswith("info/")} == {"info/t": 2, "info/won": 1}


def test_an_info_key_that_is_no_number_is_named():
    with (
        open_envs(factory=Telling, info_keys=["word"]) as envs,
        pytest.raises(ConfigError, match=r"info\['word'\] is 'high', not a number"),
    ):
        first_episode(envs)
