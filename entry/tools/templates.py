"""The text of the configs that `muster new` writes."""

from typing import NamedTuple


class Start(NamedTuple):
    """An algorithm's settings that learn both its Gymnasium env and the template's own."""

    env_id: str
    eval_return: int
    env_steps: int
    lines: str
    is_continuous: bool = False
    system: str = "collectors=2, envs_per_collector=8"


_REPLAY = """\
gamma=0.98,  # the discount
model=dict(hidden=[64, 64]),
collect=dict(warmup_steps=1000),  # random steps before the first update
learn=dict(batch_size=128, learning_rate=3e-3, updates_per_step=0.5, target_rate=0.02),
eval=dict(episodes=20, every_steps=2_000),"""

_UNTUNED = "eval=dict(episodes=10, every_steps=1_000),  # nothing else needs tuning"
_ONE_ENV = "collectors=1, envs_per_collector=1"

STARTS = {
    "ppo": Start(
        "CartPole-v1",
        475,
        200_000,
        """\
gamma=0.98,  # the discount
preprocess=[dict(type="normalize")],  # running statistics, which are stored with the policy
model=dict(hidden=[64, 64]),  # add recurrent=dict(type="lstm") if the agent needs a memory
collect=dict(steps=1024),  # env steps in a batch, over all collectors
learn=dict(epochs=10, batch_size=256, learning_rate=1e-3),
eval=dict(episodes=20, every_steps=5_000),""",
    ),
    "dqn": Start(
        "CartPole-v1",
        475,
        200_000,
        """\
model=dict(hidden=[128, 128]),
collect=dict(steps=256, epsilon=dict(start=1, end=0.04, env_steps=8_000)),  # the chance of a random action
learn=dict(updates_per_step=0.125, batch_size=128, learning_rate=2e-3, n_step=5, target_every_updates=25),
eval=dict(episodes=20, every_steps=2_500),""",
    ),
    "impala": Start(
        "CartPole-v1",
        475,
        1_000_000,
        """\
model=dict(hidden=[64, 64]),  # add recurrent=dict(type="lstm") if the agent needs a memory
collect=dict(steps=512),  # env steps for each update, over all collectors
learn=dict(learning_rate=2e-3),
eval=dict(episodes=20, every_steps=10_000),""",
    ),
    "sac": Start("Pendulum-v1", -200, 30_000, _REPLAY, is_continuous=True),
    "td3": Start("Pendulum-v1", -200, 30_000, _REPLAY, is_continuous=True),
    "efficient_sac": Start("Pendulum-v1", -200, 10_000, _UNTUNED, is_continuous=True, system=_ONE_ENV),
    "efficient_dqn": Start("CartPole-v1", 475, 50_000, _UNTUNED, system=_ONE_ENV),
    "es": Start(
        "CartPole-v1",
        475,
        1_000_000,
        """\
preprocess=[dict(type="normalize")],  # running statistics, which are stored with the policy
model=dict(hidden=[]),  # a linear policy
collect=dict(population=32, sigma=0.1),  # episodes in a generation, and the noise on the weights
eval=dict(episodes=20, every_steps=10_000),""",
    ),
}

CONFIG = '''\
"""A Muster experiment. `muster check` on this file prints every setting, with its default filled in."""
{definitions}
config = dict(
{name}{env}
    policy=dict(
        type="{algorithm}",
{lines}
    ),
    stop=dict(eval_return={eval_return}, env_steps={env_steps:_}),  # the first that is met ends the run
    system=dict({system}),  # processes that play, and the envs in each
)
'''

GYMNASIUM_ENV = '    env=dict(id="{env_id}"),  # any Gymnasium id, or factory=YourEnv'

OWN_ENV = """\
    env=dict(
        factory=MyEnv,  # called once for each env, in the process that steps it
        kwargs=dict(speed=0.1),
        max_episode_steps=50,
        # step_timeout_seconds=60,  # gives each env a process, which is restarted if it crashes or hangs
    ),"""

OWN_EVAL_RETURN = 40

OWN_DEFINITIONS = '''
import gymnasium
import numpy as np


class MyEnv(gymnasium.Env):
    """Move along a line to a target, and stay there. Replace this with your own task."""

    metadata = {{"render_modes": ["rgb_array"], "render_fps": 10}}

    def __init__(self, speed, render_mode=None):  # add a parameter `slot` to get a port and a folder
        self.speed, self.render_mode = speed, render_mode
        self.observation_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = gymnasium.spaces.{action_space}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # seeds self.np_random
        self.position, self.target = self.np_random.uniform(-1, 1, 2)
        return self.observe(), {{}}

    def step(self, action):
        self.position = np.clip(self.position + self.speed * {push}, -1, 1)
        reward = 1 - abs(self.target - self.position)
        terminated = False  # True where the task itself ends. A time limit is the config's max_episode_steps
        return self.observe(), reward, terminated, False, {{}}

    def observe(self):
        return np.array([self.position, self.target], np.float32)

    def render(self):  # only `muster eval --video` needs this
        picture = np.full((40, 220, 3), 255, np.uint8)
        for place, rows, colour in [(self.target, slice(0, 40), (0, 160, 0)), (self.position, slice(14, 26), 0)]:
            left = round(104 + 100 * place)
            picture[rows, left : left + 12] = colour
        return picture

'''

AGENTS_DEFINITIONS = '''
import gymnasium
import numpy as np


class MyEnv:
    """Two agents on a line are paid for being together. This is PettingZoo's parallel API, without its package."""

    def __init__(self, speed):
        self.speed = speed
        self.possible_agents = ["walker_0", "walker_1"]  # with equal spaces they share weights: see policy.groups

    def observation_space(self, agent):
        return gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def action_space(self, agent):
        return gymnasium.spaces.{action_space}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)  # those in play: remove one when it has ended
        self.positions = dict(zip(self.agents, self.random.uniform(-1, 1, 2)))
        return self.observe(), {{}}

    def step(self, actions):
        for agent, action in actions.items():
            self.positions[agent] = np.clip(self.positions[agent] + self.speed * {push}, -1, 1)
        rewards = dict.fromkeys(self.agents, 1 - np.ptp(list(self.positions.values())))
        no = dict.fromkeys(self.agents, False)
        return self.observe(), rewards, no, no, {{}}  # observations, rewards, terminations, truncations, infos

    def observe(self):
        first, second = self.positions.values()
        return {{"walker_0": np.float32([first, second]), "walker_1": np.float32([second, first])}}

'''

DISCRETE = {"action_space": "Discrete(3)  # left, stay, right", "push": "(action - 1)"}
CONTINUOUS = {"action_space": "Box(-1, 1, (1,), np.float32)", "push": "action[0]"}
