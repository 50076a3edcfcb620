"""Recording, cloning, and demonstrations in a replay."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from muster.core.data.spaces import Spaces
from muster.entry import ConfigError, MusterError, evaluate, train
from muster.learner.demonstrations import read_demonstrations
from muster.policy import load
from muster.policy.runtime.actor import Actor
from muster.policy.runtime.configured import ConfiguredPolicy
from tests.support.hosting import small_config
from tests.support.runs import metrics
from tests.support.turns import Turns

minari = pytest.importorskip("minari")
pytest.importorskip("jax", reason="Minari's collector needs it")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


class Lock(gymnasium.Env):
    """Eight digits in a row open it, and a wrong one ends the try. Random play opens it once in 6,561."""

    observation_space, action_space = spaces.Discrete(9), spaces.Discrete(4, start=1)

    def reset(self, seed=None, options=None):
        self.place = 0
        return 0, self.info()

    def info(self):
        return dict(action_mask=np.arange(1, 5) != self.digit() % 4 + 1)

    def digit(self):
        return (3, 1, 4, 1, 2, 2, 4, 3, 1)[self.place]

    def step(self, action):
        assert self.info()["action_mask"][action - 1]
        self.place += (is_right := action == self.digit())
        return self.place, float(self.place == 8), self.place == 8 or not is_right, False, self.info()


class Recall(gymnasium.Env):
    """It shows a number once, and three steps later pays for repeating it."""

    observation_space, action_space = spaces.Box(0, 100, (1,)), spaces.Box(10, 20, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.number, self.steps = self.np_random.choice([12.0, 18.0]), 0
        return np.float32([5 * self.number]), {}

    def digit(self):
        return np.float32([self.number if self.steps == 3 else 15])

    def step(self, action):
        self.steps += 1
        return np.float32([0]), -abs(action[0] - self.number) * (self.steps == 4), self.steps == 4, False, {}


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """By Minari's own collector. Returns the dataset's id."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "my data"))

    def record(kind, episodes=10, **options):
        env = minari.DataCollector(kind(), **dict(record_infos=True) | options)
        for seed in range(episodes):
            env.reset(seed=seed)
            while not env.step(env.unwrapped.digit())[2]:
                pass
        env.create_dataset("shown-v0")
        return "shown-v0"

    return record


def cloning(kind, name, updates=150, **policy):
    policy = (
        dict(type="bc", demonstrations=name, learn=dict(batch_size=32, learning_rate=1e-2), eval=dict(episodes=6))
        | policy
    )
    return small_config(dict(factory=kind), policy) | dict(stop=dict(updates=updates))


def test_a_clone_opens_the_lock_and_ppo_keeps_its_actor_while_the_critic_catches_up(recorded, tmp_path):
    result = train(cloning(Lock, recorded(Lock)), dir="clone", serial=True)
    assert (result.stop_reason, result.updates, result.final_eval_return) == ("updates", 150, 1)
    assert metrics(tmp_path / "clone", "learn")[-1]["held_out_loss"] < 0.05
    with pytest.raises(MusterError, match="no critic"):
        load("clone").value(0, np.ones(4))

    config = small_config(dict(factory=Lock), dict(init_from="clone", learn=dict(learning_rate=3e-3)), env_steps=640)
    train(config, dir="ppo", serial=True)
    before, after = (load(name).probabilities(3, np.ones(4)) for name in ("clone", "ppo"))
    assert (before == after).all() and load("ppo").value(7, np.ones(4)) == pytest.approx(1, abs=0.1)
    train(config | dict(stop=dict(env_steps=768)), dir="ppo", serial=True, resume=True)
    assert ["critic_warmup" in row for row in metrics(tmp_path / "ppo", "learn")] == [True] * 10 + [False] * 2


@pytest.mark.parametrize(
    "policy",
    [
        dict(model=dict(hidden=[16], recurrent=dict(size=16, sequence_length=4)), preprocess=[dict(type="normalize")]),
        dict(preprocess=[dict(type="stack", size=4), dict(type="normalize")]),
    ],
    ids=["recurrent", "stacked"],
)
def test_a_clone_remembers_and_a_new_learner_changes_nothing(policy, recorded, tmp_path):
    config = cloning(Recall, recorded(Recall, 20), **policy)
    config["system"]["deterministic"], config["checkpoint"] = True, dict(every_updates=1000)
    for name in ("whole", "replaced"):
        with Turns(config, tmp_path / name) as turns:
            turns.run(until=lambda: turns.ledger.version == 1)
            if name == "replaced":
                turns.replace("learner")
            status = turns.run()
    assert len({(tmp_path / name / "final.safetensors").read_bytes() for name in ("whole", "replaced")}) == 1
    assert status.final_eval_return > -1 and status.updates == 150


@pytest.mark.parametrize(
    "policy",
    [
        dict(type="dqn", learn=dict(n_step=3, target_every_updates=10, replay=dict(prioritized=True))),
        dict(type="sac", model=dict(hidden=[32]), learn=dict(initial_temperature=0.01, target_rate=0.2)),
    ],
    ids=["dqn", "discrete sac"],
)
def test_a_sparse_task_is_learned_with_demonstrations_and_by_dqn_not_without(policy, recorded):
    """SAC's entropy is a reward for staying alive, which here leads to the goal."""
    learn = dict(batch_size=32, updates_per_step=0.5, learning_rate=3e-3) | policy["learn"]
    policy = policy | dict(
        gamma=0.9, collect=dict(steps=64, warmup_steps=64), learn=learn, eval=dict(episodes=1, every_steps=128)
    )
    results = [
        train(small_config(dict(factory=Lock), policy | dict(demonstrations=name), env_steps=768), serial=True)
        for name in [recorded(Lock, 3), None][: 1 + (policy["type"] == "dqn")]
    ]
    assert [result.best_eval_return for result in results] == [1, 0][: len(results)]


def test_each_cut_piece_starts_from_the_memory_that_acting_would_have(recorded):
    model = dict(recurrent=dict(size=4, sequence_length=3))
    policy = ConfiguredPolicy.parse(dict(type="bc", demonstrations=recorded(Lock, 2), model=model))
    shape = Spaces.of(Lock.observation_space, Lock.action_space, dict(action_mask=None))
    mode, _ = policy.build("learn", shape, demonstrations=read_demonstrations("shown-v0", policy, shape))
    actor, env, memories = Actor(policy, "eval", shape, 1), np.zeros(1, int), []
    actor.mode.state.load(mode.state.dump())
    for place in range(8):
        actor.observe(env, dict(observation=np.array([place]), action_mask=np.ones((1, 4), bool)), first=not place)
        memories.append(actor.act(env, {}).memory[0])
    pieces = mode.pieces()
    assert pieces.length.tolist() == [3, 3, 2] * 2 and pieces.observation["observation"][:8].tolist() == [
        0,
        1,
        2,
        3,
        3,
        4,
        5,
        6,
    ]
    assert pieces.memory == pytest.approx(np.array(memories[::3] * 2), abs=1e-6)


class Nested(gymnasium.Env):
    observation_space = spaces.Dict(
        eye=spaces.Box(0, 255, (32, 32, 3), np.uint8), body=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])
    )
    action_space = spaces.Dict(gear=spaces.Discrete(3, start=-1), wheel=spaces.Box(0, 5, (2,)))

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action["wheel"].sum() + action["gear"]), False, False, {}


@pytest.mark.parametrize(
    "env", [dict(factory=Lock), dict(factory=Nested, max_episode_steps=3)], ids=["masks", "nested"]
)
def test_recorded_episodes_are_the_envs_own_for_minari_and_can_be_cloned(env, tmp_path, monkeypatch):
    config = small_config(env, envs=1, env_steps=64)
    train(config, dir="run", serial=True)
    scores = evaluate("run", 3, 7, config=config, sample=True, record="my data/played-v0")

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "my data"))
    dataset, again = minari.load_dataset("played-v0"), env["factory"]()
    assert (dataset.observation_space, dataset.action_space) == (again.observation_space, again.action_space)
    assert [episode.rewards.sum() for episode in dataset] == pytest.approx(scores["returns"])
    assert all(episode.terminations[-1] != episode.truncations[-1] for episode in dataset)
    if "max_episode_steps" in env:
        assert (dataset[1].observations["eye"][0] == again.reset(seed=8)[0]["eye"]).all()
        assert dataset[1].rewards == pytest.approx(dataset[1].actions["wheel"].sum(1) + dataset[1].actions["gear"])
    assert (
        train(
            cloning(None, tmp_path / "my data" / "played-v0", 3, eval=dict(episodes=1)) | dict(env=env), serial=True
        ).updates
        == 3
    )
    with pytest.raises(ConfigError, match="exists already"):
        evaluate("run", config=config, record="my data/played-v0")


@pytest.mark.parametrize(
    ("kind", "column", "value", "words"),
    [
        (Recall, "observations", np.nan, "episode 1, step 2: its 'observation' is NaN"),
        (Recall, "rewards", np.inf, "episode 1, step 2: its reward is NaN or infinite"),
        (Recall, "actions", 20.5, "episode 1, step 2: its action is out of the bounds"),
        (Lock, "actions", 0, "episode 1, step 2: its action is out of the bounds"),
        (Lock, "actions", 1, "episode 1, step 2: its action_mask rules its action out"),
    ],
)
def test_a_bad_step_is_refused_with_its_place(kind, column, value, words, recorded, tmp_path):
    name = recorded(kind, 2)
    with pytest.importorskip("h5py").File(next(tmp_path.rglob("*.hdf5")), "r+") as file:
        file[f"episode_1/{column}"][2] = value
    with pytest.raises(ConfigError, match=words):
        train(cloning(kind, name), serial=True)


def test_other_spaces_missing_masks_and_a_changed_dataset_are_refused(recorded):
    name = recorded(Lock, 2, record_infos=False)
    for kind, given, words in [
        (Recall, name, "other spaces"),
        (Lock, name, "no action_mask"),
        (Lock, "shwon", "no Minari dataset"),
    ]:
        with pytest.raises(ConfigError, match=words):
            train(cloning(kind, given), serial=True)
    minari.delete_dataset(name)
    train(cloning(Lock, recorded(Lock, 2), 5), dir="run", serial=True)
    minari.delete_dataset(name)
    with pytest.raises(ConfigError, match="not the ones that the run began with"):
        train(cloning(Lock, recorded(Lock, 3), 10), dir="run", serial=True, resume=True)
