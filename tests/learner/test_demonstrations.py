"""Recording, cloning, and demonstrations in a replay."""

import dataclasses
import re
import tracemalloc

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from muster.core.data.fragment import ranges
from muster.core.data.spaces import Spaces
from muster.entry import ConfigError, MusterError, evaluate, train
from muster.learner import sources
from muster.learner.trainer import Trainer
from muster.policy import BC, load
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.driver import Driver
from muster.policy.runtime.experiment import Experiment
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
    variant = dataclasses.replace(BC, learn=type("Variant", (BC.learn,), {}))
    result = train(own := cloning(Lock, recorded(Lock), type=variant), dir="clone", serial=True)
    assert (result.stop_reason, result.updates, result.final_eval_return) == ("updates", 150, 1)
    assert metrics(tmp_path / "clone", "learn")[-1]["held_out_loss"] < 0.05
    with pytest.raises(MusterError, match="no critic"):
        load("clone", own).value(0, np.ones(4))

    config = small_config(dict(factory=Lock), dict(init_from="clone", learn=dict(learning_rate=3e-3)), env_steps=640)
    train(config, dir="ppo", serial=True)
    before, after = (agent.probabilities(3, np.ones(4)) for agent in (load("clone", own), load("ppo")))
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
        dict(type="efficient_dqn", model=dict(hidden=[32]), learn=dict(updates_per_step=0.25, target_rate=0.2)),
    ],
    ids=["dqn", "discrete sac", "efficient_dqn"],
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


def trainer_for(kind, policy, **options):
    experiment = Experiment.parse(dict(env=dict(factory=kind), policy=policy))
    spaces = Spaces.of(kind.observation_space, kind.action_space, kind().reset(seed=0)[1])
    return Trainer(experiment, spaces, torch.device("cpu"), **options)


def test_each_drawn_piece_starts_from_the_memory_that_acting_would_have(recorded):
    policy = dict(type="bc", demonstrations=recorded(Lock, 2), model=dict(recurrent=dict(size=4, sequence_length=3)))
    mode = trainer_for(Lock, policy).modes[""]
    actor, env, memories = Driver(ConfiguredPolicy.parse(policy), "eval", mode.spaces, 1), np.zeros(1, int), []
    actor.mode.state.load(mode.state.dump())
    for place in range(8):
        actor.observe(env, dict(observation=np.array([place]), action_mask=np.ones((1, 4), bool)), first=not place)
        memories.append(actor.act(env, {}).memory[0])
    pieces = mode.draw(np.arange(2), 100, np.random.RandomState(0)).fragment
    places = pieces.observation["observation"][pieces.first_rows]
    assert set(zip(places.tolist(), pieces.length.tolist(), strict=True)) == {(0, 3), (3, 3), (6, 2)}
    assert pieces.memory == pytest.approx(np.array(memories)[places], abs=1e-6)


class Pictures(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 255, (32, 32, 3), np.uint8), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def digit(self):
        return 0

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), 0.0, self.steps == 2, False, {}


@pytest.mark.parametrize("is_lossy", [False, True])
def test_images_are_read_as_the_env_showed_them_or_else_their_loss_is_announced(is_lossy, recorded):
    name, warnings = recorded(Pictures, 1, jpeg_encoding=is_lossy), []
    mode = trainer_for(Pictures, dict(type="bc", demonstrations=name), warn=warnings.append).modes[""]
    is_same = (mode.episodes().observation["observation"][0] == Pictures().reset(seed=0)[0]).all()
    assert (not is_same, ["jpeg_encoding=False" in text for text in warnings]) == (is_lossy, [True] * is_lossy)


class Wide(Recall):
    observation_space = spaces.Box(0, 100, (1024,))

    def reset(self, seed=None, options=None):
        return np.zeros(1024, np.float32), {}


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A dataset of 16 MiB, in episodes of many lengths. Each observation is its episode's number and its step."""
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    monkeypatch.setattr(sources, "_CHUNK_BYTES", 2**20)
    storage = MinariStorage.new(tmp_path / "large", Wide.observation_space, Wide.action_space)
    storage.update_metadata({"dataset_id": "large-v0", "minari_version": minari.__version__})
    episodes = []
    for number, steps in enumerate(np.random.default_rng(0).permutation(np.arange(32, 96)).tolist()):
        seen, flags = np.zeros((steps + 1, 1024), np.float32), np.zeros(steps, bool)
        seen[:, 0], seen[:, 1] = number, np.arange(steps + 1)
        done = dict(actions=np.full((steps, 1), 15.0), rewards=flags * 1.0, terminations=flags, truncations=flags)
        episodes.append(EpisodeBuffer(observations=seen, **done))
    storage.update_episodes(episodes)
    return "large"


def peak_mib(work):
    """The result, and the most that Python and NumPy held for it."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def test_a_dataset_is_held_once_and_refused_if_that_does_not_fit(large, monkeypatch):
    policy = dict(type="sac", demonstrations=large, model=dict(hidden=[]), learn=dict(replay=dict(size=128)))
    policy["preprocess"] = [dict(type="stack", size=2)]
    trainer, peak = peak_mib(lambda: trainer_for(Wide, policy))
    steps = trainer.modes[""].state.context.dataset(large)
    stacks, time = steps.observation["observation"][steps.rows + 1], ranges(0 * steps.length, steps.length)
    assert (stacks[:, 0, 1] == time).all() and (stacks[:, 1, 1] == time + 1).all()
    assert (np.repeat(steps.stream, steps.length) == stacks[:, :, 0].T).all()

    monkeypatch.setattr(sources, "memory_limit", lambda: (2**20, "this machine has"))
    with pytest.raises(ConfigError, match=r"policy\.demonstrations, large: its 4,128 observations need") as refusal:
        trainer_for(Wide, policy)
    assert 32 < peak < int(re.search(r"need (\d+) MiB", str(refusal.value))[1]) + 1 < 40


@pytest.mark.parametrize("recurrent", [None, dict(size=4)])
def test_a_lesson_of_cloning_copies_only_what_it_draws(recurrent, large):
    policy = dict(type="bc", demonstrations=large, model=dict(hidden=[4], recurrent=recurrent))
    mode = trainer_for(Wide, policy | dict(learn=dict(batch_size=16, held_out_share=0))).modes[""]
    _, peak = peak_mib(lambda: mode.learn(None, dict(round_updates=2, learning_rate=1e-3)))
    assert peak < 4


class Paths(gymnasium.Env):
    """Its parts have names that HDF5 would take for paths."""

    observation_space = spaces.Dict({"walker/joints": spaces.Box(0, 1, (2,)), ".": spaces.Discrete(2)})
    action_space = spaces.Dict({"arm/left": spaces.Discrete(2), "arm/right": spaces.Box(0, 1, (1,))})

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


def test_any_part_name_and_folder_can_be_recorded_and_read_without_touching_the_home(tmp_path, monkeypatch):
    monkeypatch.delenv("MINARI_DATASETS_PATH", raising=False)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    config = small_config(dict(factory=Paths), envs=1, env_steps=64)
    train(config, dir="run", serial=True)
    evaluate("run", 2, 7, config=config, record="my walk.1")

    dataset, first = minari.MinariDataset("my walk.1/data"), Paths().reset(seed=7)[0]["walker/joints"]
    assert dataset.spec.dataset_id == "my_walk_1-v0" and (dataset[0].observations["walker%2Fjoints"][0] == first).all()
    mode = trainer_for(Paths, dict(type="bc", demonstrations="my walk.1")).modes[""]
    assert (mode.episodes().observation["walker/joints"][0] == first).all()
    with pytest.raises(ConfigError, match="no Minari dataset"):
        trainer_for(Paths, dict(type="bc", demonstrations="misspelt"))
    assert not (tmp_path / ".minari").exists()


@pytest.mark.parametrize("column", ["observations", "terminations"])
def test_a_resume_refuses_a_change_to_any_column(column, recorded, tmp_path):
    policy = dict(type="bc", demonstrations=recorded(Recall, 2))
    checkpoint = trainer_for(Recall, policy).dump()
    trainer_for(Recall, policy).load(checkpoint)
    with pytest.importorskip("h5py").File(next(tmp_path.rglob("*.hdf5")), "r+") as file:
        file[f"episode_1/{column}"][...] = 0
    with pytest.raises(ConfigError, match="not the ones that the run began with"):
        trainer_for(Recall, policy).load(checkpoint)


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
