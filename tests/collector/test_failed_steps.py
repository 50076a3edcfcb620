"""With `env.failure_reward`, a step that fails ends its episode and is learned from."""

import numpy as np
import pytest

from muster.configs import reactor
from muster.core.data.fragment import End, Fragment
from muster.entry import MusterError, episodes, evaluate, train
from tests.support.counting import CountingPair
from tests.support.hosting import answer, first_episode, open_envs, small_config
from tests.support.metered import Metered, metered_rows
from tests.support.runs import ROOT, metrics
from tests.support.spy import seen_batches, spy_policy

EVAL = dict(episodes=8, every_steps=128, final_episodes=0)


def fragile(fault, **env):
    return dict(factory=Metered, kwargs=dict(fault=fault) | env.pop("kwargs", {}), failure_reward=-7) | env


def in_rows(mode):
    return dict(factory=lambda num_envs, **kwargs: metered_rows(num_envs, mode, **kwargs), manager="vector")


@pytest.mark.parametrize(
    "env",
    [
        fragile("raise"),
        fragile("observation"),
        *(fragile("reward", **in_rows(mode)) for mode in ("Disabled", "NextStep", "SameStep")),
    ],
)
def test_it_ends_the_episode_on_the_last_good_observation_in_training_and_evaluation(tmp_path, env):
    result = train(small_config(env | dict(info_keys=["cost"]), dict(eval=EVAL)), dir="run", serial=True)

    failed = [episode for episode in episodes("run") if episode["end"] == "failed"]
    for episode in failed:
        assert episode["reward"].tolist() == [1, 1, 1, -7] and episode["observation"][:, 0].tolist() == [0, 1, 2, 3, 3]
        assert np.isnan(episode["info"]["cost"]).tolist() == [False, False, False, True]
    (row,) = metrics(tmp_path / "run", "eval")
    assert set(row["returns"]) == {-4, 10} and row["eval_end/failed"] == row["returns"].count(-4) / 8
    assert row["eval_end/truncated"] == 1 - row["eval_end/failed"] and not row["eval_end/terminated"]
    for learned in metrics(tmp_path / "run", "learn"):
        assert learned["episode_return"] == pytest.approx(10 - 14 * learned["episode_end/failed"])
    assert len(failed) > 3 and result.failed_steps >= len(failed) + row["returns"].count(-4)
    assert not result.env_restarts and f"Failed steps: {result.failed_steps}." in result.warnings[0]


@pytest.mark.parametrize(("fault", "builds"), [("exit", 2), ("hang", 2), ("reward", 1)])
def test_an_env_process_is_built_anew_only_if_it_has_to_be(tmp_path, fault, builds):
    kwargs = dict(meter=str(tmp_path / "meter"), always=True, fails_at=2)
    with open_envs(**fragile(fault, kwargs=kwargs, step_timeout_seconds=0.5)) as envs:
        ready = answer(envs).resets.envs
        for _ in range(2):
            envs.step(ready, [0])
            news = answer(envs)
        assert not news.lost and news.steps.failed[0] and news.steps.terminated[0] and news.steps.reward[0] == -7
        envs.reset(0)
        assert answer(envs).resets.observation["observation"].tolist() == [[0]]
    assert (tmp_path / "meter").read_text().count("b") == builds


def test_learn_mode_gets_a_termination_whose_reward_is_scaled_and_not_clipped(tmp_path):
    policy = spy_policy(tmp_path / "spy", reward_scale=2, reward_clip=[-1, 1], ignore_termination=True)
    train(small_config(fragile("raise"), policy), serial=True)
    seen = Fragment.join(seen_batches(tmp_path / "spy"))
    assert set(seen.end) == {End.CUT, End.TERMINATED, End.TRUNCATED}
    assert (seen.reward == np.where(seen.terminated, -14, 1)).all()


class DivergingPair(CountingPair):
    def step(self, actions):
        if self.table.steps == 2:
            raise RuntimeError("the solver diverged")
        return super().step(dict.fromkeys(actions, 0))


def test_every_agent_in_play_gets_the_reward(tmp_path):
    env = dict(factory=DivergingPair, failure_reward=-7, info_keys=["step"])
    train(small_config(env, dict(eval=EVAL)), dir="run", serial=True)
    failed = [episode["reward"].tolist() for episode in episodes("run") if episode["end"] == "failed"]
    assert failed and failed == [[1, 1, -7]] * len(failed) and len(failed) % 2 == 0
    (row,) = metrics(tmp_path / "run", "eval")
    assert -5 in row["returns"] and row["eval_return/seat"] == row["eval_return"]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (fragile("raise", kwargs=dict(always=True, fails_at=1)), "10 times with no good step"),
        (fragile("reset", kwargs=dict(always=True)), "failed in a reset"),
        (fragile("shape"), "shape.*3 times"),
        (fragile("raise", kwargs=dict(always=True), failure_reward=None), "3 times.*set env.failure_reward"),
    ],
)
def test_an_env_that_always_fails_or_has_a_bug_ends_the_run(env, words):
    with pytest.raises(MusterError, match=f"(?s){words}"):
        train(small_config(env, env_steps=10_000), serial=True)


def test_without_the_key_occasional_failures_are_counted_and_the_run_goes_on(tmp_path):
    env = fragile("raise", kwargs=dict(length=50, fails_at=40), failure_reward=None)
    result = train(small_config(env, envs=1, env_steps=1024), dir="run", serial=True)
    assert result.stop_reason == "env_steps" and result.env_restarts > 5
    assert f"Env failures: {result.env_restarts}." in result.warnings[0] and "env.failure_reward" in result.warnings[0]
    assert any(row.get("episode_end/failed") for row in metrics(tmp_path / "run", "learn"))


def test_an_evaluation_whose_long_episodes_all_fail_gives_no_score_and_does_not_end_the_run():
    env = fragile("raise", kwargs=dict(length=50, fails_at=30, always=True), failure_reward=None)
    result = train(small_config(env, dict(eval=dict(episodes=2, every_steps=64))), serial=True)
    assert (result.stop_reason, result.best_version) == ("env_steps", None) and "no score" in result.warnings[-1]


def test_the_manuals_reactor_is_the_bundled_one_and_diverges_only_under_hard_actions():
    exec((ROOT / "docs" / "costly.md").read_text("utf-8").split("```python")[1].partition("```")[0], names := {})
    assert names["config"] == reactor.config
    for coolant, diverges in ((295, False), (320, True)):
        with open_envs(**reactor.config["env"]) as envs:
            assert first_episode(envs, [coolant])[-1].failed[0] == diverges


def test_eval_names_the_worst_seeds_and_draws_the_signals_of_one(tmp_path):
    pytest.importorskip("matplotlib")
    config = small_config(fragile("raise"), dict(constraints=dict(cost=100)), env_steps=64)
    train(config, dir="run", serial=True)
    with pytest.warns(UserWarning, match="Failed steps|failed episodes"):
        scores = evaluate("run", 8, seed=5, config=config)
        seed = scores["worst_seeds"][0]
        worst = evaluate("run", 1, seed=seed, config=config, trace="trace.svg")
    assert "under its limit of 100 only if failed episodes, 100%, are free" in worst["warnings"][0]
    with pytest.warns(UserWarning, match="failed twice|played again"):
        evaluate("run", 2, seed=seed, config=config, trace="lost.svg", set={"env.failure_reward": None})
    assert [scores["returns"][each - 5] for each in scores["worst_seeds"]] == sorted(scores["returns"])[:3]
    picture = (tmp_path / "trace.svg").read_text()
    titles = [f"Seed {seed}: return -4, failed at step 4", "observation", "action", "reward", "value", "sum of cost"]
    assert [title for title in titles if title not in picture] == []
    assert "return 3, failed at step 4" in (tmp_path / "lost.svg").read_text()
