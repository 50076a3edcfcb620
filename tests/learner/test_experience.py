"""Learning from the steps of earlier runs, and what a resume may change."""

import dataclasses
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from muster.configs.bitflip_her import BitFlip
from muster.core.config.source import parse_change, with_changes
from muster.core.protocol.messages import Lesson
from muster.core.protocol.pacing import Counters
from muster.entry import ConfigError, episodes, evaluate, train
from muster.learner import sources
from muster.learner.trainer import Trainer
from muster.policy import DQN, load
from muster.policy.runtime.driver import Driver
from muster.policy.runtime.experiment import Experiment
from tests.support.counting import Count, CountingPair
from tests.support.envs import Bandit
from tests.support.hosting import small_config
from tests.support.lessons import CHOICES, VECTOR, assert_same_state, noise_lessons
from tests.support.puzzles import Masked
from tests.support.runs import metrics
from tests.support.turns import Turns
from tests.test_docs import examples

COUNT, PENDULUM = dict(factory=Count, info_keys=["step"]), dict(id="Pendulum-v1", max_episode_steps=20)
MASKED = dict(factory=Masked, kwargs=dict(mask_in="info"))
STACK = [dict(type="stack", size=2)]
ROUNDS = dict(type="dqn", model=dict(hidden=[8]), collect=dict(steps=16), learn=dict(batch_size=8))
DRAW = dict(importance_exponent=0.4)


def run(config, name, **options):
    with Turns(config, Path(name).absolute(), **options) as turns:
        return turns.run()


def source(env=COUNT, name="first", **policy):
    run(small_config(env, policy), name)
    return name


def started(env, **policy):
    """A trainer that has made version 0, and its warnings."""
    experiment, warnings = Experiment.parse(dict(env=env, policy=ROUNDS | policy)), []
    spaces = sources.spaces_of_source(str(experiment.policy.settings.experience[0]))
    trainer = Trainer(experiment, spaces, torch.device("cpu"), warnings.append)
    trainer.learn(Lesson(version=0, env_steps=0, fragments=[], command={}, seed=0), [])
    return trainer, warnings


def test_each_step_is_in_the_replay_once_as_this_run_would_have_stored_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sources, "_CHUNK_BYTES", 4000)
    name, env = source(name="my run"), COUNT | dict(info_keys=["step", "other"], kwargs=dict(is_endless=True))
    learn = dict(batch_size=512, n_step=2, replay=dict(size=64, prioritized=True))
    policy = dict(preprocess=[*STACK, dict(type="normalize")], reward_scale=2, gamma=0, learn=learn)
    trainer, warnings = started(env, experience=(Path(name), "~/my run/experience"), **policy)
    mode = trainer.modes[""]
    normalizer = mode.state.observation_normalizer.parts[0]
    assert trainer.prior_steps == normalizer.count == 128
    assert "env.kwargs.is_endless" in warnings[0] and "replay.size" in warnings[1]

    mode.state.observation_normalizer = None
    sample = mode.replay.sample(DRAW, minibatches=8)
    now, then = sample.inputs.observation["observation"], sample.next_inputs.observation["observation"]
    assert len(now.unique(dim=0)) == 128 and (now[:, 0, 1] == (now[:, 1, 1] - 1).clamp(min=0)).all()
    assert (now[:, :, 0] == then[:, :, 0]).all() and (sample.reward == 2 * (1 + sample.action)).all()
    assert (sample.info["step"] == now[:, 1, 1] + 1).all() and sample.info["other"].isnan().all()


def test_actions_beyond_the_bounds_are_learned_as_the_env_got_them():
    trainer, _ = started(PENDULUM, type="td3", experience=source(PENDULUM))
    drawn = trainer.modes[""].replay.sample(DRAW, minibatches=256).action.unique()
    played = np.unique(np.concatenate([episode["action"] for episode in episodes("first")]))
    assert drawn.abs().max() == 1 and 2 * drawn.numpy() == pytest.approx(played, abs=1e-6)


def test_a_recurrent_replay_gets_the_memories_that_acting_would_have():
    model = dict(hidden=[4], recurrent=dict(size=4, sequence_length=2))
    trainer, _ = started(COUNT, experience=source(), model=model, preprocess=[dict(type="normalize")])
    policy, mode, env = trainer._experiment.policy, trainer.modes[""], np.zeros(1, int)
    actor, expected = Driver(policy, "eval", mode.spaces, 1), []
    actor.mode.state.load(mode.state.dump())
    for episode in episodes("first"):
        for step, observation in enumerate(episode["observation"][:-1]):
            actor.observe(env, dict(observation=observation[None]), first=not step)
            expected += [actor.act(env, {}).memory[0].copy()][step % 2 :]
    columns = mode.replay._ring.columns
    assert columns["memory"][columns["can_start"]] == pytest.approx(np.array(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("env", "learn"),
    [(dict(factory=CountingPair), {}), (dict(factory=BitFlip, kwargs=dict(bits=4)), dict(replay=dict(hindsight=True)))],
    ids=["agents", "hindsight"],
)
def test_initial_updates_come_first_and_survive_a_new_learner_and_a_resume_without_the_source(env, learn, tmp_path):
    policy = ROUNDS | dict(experience=source(env), collect=dict(steps=16, warmup_steps=144))
    config = small_config(env, policy | dict(learn=dict(batch_size=8, initial_updates=260) | learn), env_steps=48)
    config["system"]["deterministic"] = True
    status = run(config, "whole")
    assert (status.env_steps, status.updates) == (48, 268)
    rows = [(row["round_updates"], row["is_warmup"]) for row in metrics(tmp_path / "whole", "learn")]
    assert [updates for updates, _ in rows] == [250, 10, 0, 4, 4] and not rows[3][1]

    with Turns(config, tmp_path / "replaced") as replaced, Turns(config, tmp_path / "resumed") as resumed:
        for turns in (replaced, resumed):
            turns.run(until=lambda turns=turns: turns.ledger.version == 1)
        shutil.rmtree("first")
        replaced.replace("learner")
        replaced.run()
    assert len({(tmp_path / name / "final.safetensors").read_bytes() for name in ("whole", "replaced")}) == 1
    assert run(config, "resumed", resume=True).updates == 268


def test_a_budget_of_updates_ends_the_initial_ones_exactly():
    config = small_config(COUNT, ROUNDS | dict(experience=source(), learn=dict(initial_updates=1000)))
    status = run(config | dict(stop=dict(updates=7)), "second")
    assert (status.env_steps, status.updates) == (0, 7)


def test_a_damaged_store_gives_its_whole_episodes_and_a_count():
    file = next(Path(source(), "experience").glob("*.steps"))
    file.write_bytes(file.read_bytes()[:-10])
    trainer, warnings = started(COUNT, experience="first")
    assert 0 < trainer.prior_steps <= 64 and "Left out: 64 env steps" in warnings[0]


class NoReplay(DQN.learn):
    def __init__(self, settings, spaces, state):
        self.settings, self.spaces, self.state = settings, spaces, state


def test_what_cannot_be_learned_from_is_refused_by_key():
    name = source(preprocess=STACK)
    assert started(COUNT, experience=name, preprocess=[*STACK, dict(type="normalize")])[0].prior_steps == 128
    for env, policy, words in [
        (COUNT, dict(preprocess=[dict(type="stack", size=3)]), r"policy\.preprocess\.0\.size is 2, not 3"),
        (COUNT, dict(preprocess=[]), r"its policy\.preprocess is"),
        (dict(id="CartPole-v1"), {}, "other spaces"),
        (COUNT, dict(experience="frist"), r"policy\.experience, frist: there is no run folder"),
        (COUNT, dict(experience="second/."), "own folder"),
        (COUNT, dict(type="ppo"), "without a replay"),
        (COUNT, dict(type=dataclasses.replace(DQN, learn=NoReplay)), "without a replay"),
        (COUNT, dict(experience=None, learn=dict(initial_updates=1)), "no steps to take them on"),
        ({}, {}, "env: give either id or factory"),
    ]:
        with pytest.raises(ConfigError, match=words):
            run(small_config(env, ROUNDS | dict(experience=name, preprocess=STACK) | policy), "second")
        shutil.rmtree("second", ignore_errors=True)


@pytest.mark.parametrize(("text", "names"), [("runs/a", ["runs/a"]), ("1", ["1"]), ("['a', 'b c']", ["a", "b c"])])
def test_sources_can_be_set_from_the_command_line(text, names):
    config = with_changes(dict(policy=dict(type="iql")), dict([parse_change(f"policy.experience={text}")]))
    assert Experiment.parse(config).policy.settings.experience == names


def test_a_run_can_be_cloned_without_an_env():
    status = run(dict(policy=dict(type="bc", demonstrations=source()), stop=dict(updates=3)), "clone")
    assert (status.updates, status.env_steps) == (3, 0) and load("clone").act(np.zeros(3)) in (0, 1)


def aim():
    return Bandit(gymnasium.spaces.Box(0, 4, (1,)), lambda action: -abs(float(action[0]) - 3))


@pytest.mark.parametrize(("env", "gain"), [(dict(factory=aim), 0.8), (MASKED, 1.5)], ids=["box", "masked"])
def test_iql_improves_on_random_steps_without_an_env_and_sac_goes_on_from_it(env, gain):
    model = dict(hidden=[32])
    run(small_config(env, dict(learn=dict(epochs=1, learning_rate=0)), env_steps=512), "first")
    learn = dict(batch_size=64, learning_rate=1e-2, target_rate=0.1, advantage_weight=10, expectile=0.9)
    policy = dict(type="iql", experience="first", gamma=0.5, model=model, learn=learn)
    status = run(dict(policy=policy, stop=dict(updates=260)), "iql")
    assert (status.updates, status.env_steps) == (260, 0)
    policy |= dict(type="sac", init_from="iql", collect=dict(steps=16), learn=dict(batch_size=64))
    run(small_config(env, policy | dict(collect=dict(steps=16, warmup_steps=0)), env_steps=32), "sac")
    scores = [
        evaluate(name, 20, config=small_config(env), set={f"env.{key}": value for key, value in env.items()})
        for name in ("iql", "sac")
    ]
    random = np.mean([episode["reward"].sum() for episode in episodes("first")])
    assert min(each["mean_return"] for each in scores) > random + gain
    if env is MASKED:
        with pytest.raises(ConfigError, match=r'policy\.type is "iql", not "dqn"'):
            run(small_config(env, ROUNDS | dict(init_from="iql")), "dqn")


@pytest.mark.parametrize("env", [MASKED, PENDULUM])
def test_iqls_tape_gives_what_plain_torch_gives(env):
    states = []
    for tape in (True, False):
        trainer, _ = started({}, type="iql", experience=source(env) if tape else "first", tape=tape)
        command = trainer._experiment.policy.command(Counters(0, 0, updates=5))
        trainer.learn(Lesson(version=1, env_steps=0, fragments=[], command=command, seed=1, has_no_batch=True), [])
        states.append(trainer.snapshot().state)
    assert_same_state(*states)


def test_a_replay_that_has_wrapped_grows_and_keeps_its_steps():
    def held(trainer):
        np.random.seed(0)
        sample = trainer.modes[""].replay.sample(DRAW, minibatches=512)
        columns = [sample.inputs.observation["observation"], sample.next_inputs.observation["observation"]]
        return set(map(tuple, torch.cat([*columns, sample.reward[:, None], sample.discount[:, None]], 1).tolist()))

    def policy(size):
        return ROUNDS | dict(learn=dict(batch_size=8, n_step=3, replay=dict(size=size)))

    *_, (large, last, fragments) = noise_lessons(policy(300), VECTOR, CHOICES)
    for small, lesson, own in noise_lessons(policy(100), VECTOR, CHOICES):
        if lesson.version < 3:
            small.learn(lesson, own)
    checkpoint = small.dump()
    ring = checkpoint["private"]["replay"]["ring"]
    ring["segments"] = {index: segment.tree for index, segment in ring["segments"].items()}
    del ring["size"]  # as in earlier releases
    large.load(checkpoint)
    assert held(large) == held(small)
    large.learn(last, fragments)
    assert held(large) > held(small) and len(held(large)) == len(held(small)) + 64


def test_a_resume_takes_new_learning_settings_and_refuses_a_smaller_replay(tmp_path):
    class Learn(DQN.learn):
        def learn(self, batch, command):
            seen = dict(step=batch.info.get("step", torch.zeros(1)).nanmean(), size=self.replay._ring.size)
            return super().learn(batch, command) | seen | dict(drawn=len(self.replay.sample(command).reward))

    policy = ROUNDS | dict(type=dataclasses.replace(DQN, learn=Learn), collect=dict(steps=16, warmup_steps=0))
    config = with_changes(small_config(dict(factory=Count), policy), {"policy.learn.replay.size": 64})
    run(config, "run")
    learn = {"updates_per_step": 1, "batch_size": 4, "replay.size": 200}
    changes = {f"policy.learn.{key}": value for key, value in learn.items()}
    config = with_changes(config, changes | {"stop.env_steps": 192, "env.info_keys": ["step"]})
    status, last = run(config, "run", resume=True), metrics(tmp_path / "run", "learn")[-1]
    assert (status.updates, last["size"], last["drawn"]) == (32 + 64, 200, 4) and last["step"] >= 1
    assert {change.key for change in status.changes} >= changes.keys()
    with pytest.raises(ConfigError, match=r"(?s)replay\.size is 100, not 200.*policy\.init_from.*policy\.experience"):
        run(with_changes(config, {"policy.learn.replay.size": 100}), "run", resume=True)


@pytest.mark.parametrize(
    ("policy", "changes", "updates"),
    [
        (dict(max_lag=2), {"learn.epochs": 3, "learn.batch_size": 32, "max_lag": 0}, 2 + 4 * 6),
        (dict(ROUNDS, collect=dict(steps=64, warmup_steps=0)), {"learn.updates_per_step": 0.5}, 32 + 4 * 32),
    ],
    ids=["ppo", "dqn"],
)
def test_batches_that_were_open_at_a_kill_are_learned_from_under_the_new_settings(policy, changes, updates, tmp_path):
    config = small_config(COUNT, policy, env_steps=384)
    with Turns(config, tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 2)
    status = run(with_changes(config, {f"policy.{key}": value for key, value in changes.items()}), "run", resume=True)
    assert (status.env_steps, status.updates) == (384, updates)


def test_sacs_pull_to_an_iql_actor_holds_across_a_resume():
    policy = dict(experience=source(), model=dict(hidden=[8]), preprocess=[dict(type="normalize")])
    run(dict(policy=policy | dict(type="iql"), stop=dict(updates=1)), "iql")
    policy |= dict(type="sac", init_from="iql", collect=dict(steps=16, warmup_steps=0))
    for name, anchor in (("held", None), ("free", 0)):
        learn = dict(batch_size=8, learning_rate=3e-3, anchor_updates=anchor, initial_temperature=1e-3)
        config = small_config(COUNT, ROUNDS | policy | dict(learn=learn), env_steps=16)
        run(config, name)
        run(config | dict(stop=dict(env_steps=160)), name, resume=True)
    start, held, free = (load(name).probabilities(np.float32([2**23, 1, 0]))[1] for name in ("iql", "held", "free"))
    assert abs(held - start) < 0.7 * abs(free - start)


def test_the_manuals_second_run_learns_from_its_first():
    exec(examples("experience.md")[0], names := {})
    source(PENDULUM, "runs/pendulum_td3")
    short = {"policy.learn.initial_updates": 2, "policy.eval.every_steps": None, "stop.env_steps": 32}
    assert run(with_changes(names["config"], short), "second").updates == 2


def test_a_run_of_the_same_seed_does_not_pay_for_its_sources_steps_again():
    def steps(name):
        return {(*each["observation"][0], *each["action"]) for each in episodes(name)}

    source(**ROUNDS)
    source(name="second", **ROUNDS, experience=["first"])
    assert not steps("first") & steps("second")


def test_after_initial_updates_the_policy_acts_at_once():
    source()
    source(name="second", **ROUNDS | dict(experience=["first"], learn=dict(batch_size=8, initial_updates=4)))
    rows = [row for row in metrics(Path("second"), "learn") if row["env_steps"]]
    assert {(row["is_warmup"], row["epsilon"]) for row in rows} == {(0, 0.05)}


def test_groups_must_be_of_the_same_agents_as_the_sources():
    pair = dict(factory=CountingPair)
    source(pair, groups=dict(a=["seat_0"], b=["seat_1"]))
    swapped = dict(experience=["first"], groups=dict(a=["seat_1"], b=["seat_0"]))
    with pytest.raises(ConfigError, match="its group a is of other agents"):
        train(small_config(pair, ROUNDS | swapped), serial=True)
    with pytest.raises(ConfigError, match=r"policy\.groups\.a: first has no such group"):
        train(dict(policy=dict(type="iql") | swapped, stop=dict(updates=1)), serial=True)
