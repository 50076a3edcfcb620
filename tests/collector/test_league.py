"""Self-play through the real roles."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from muster.core.data.folder import read_json
from muster.entry import ConfigError, MusterError, evaluate, export, train
from muster.entry.commands.policies import app
from muster.policy import load
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot
from tests.collector.test_agents import by_observation, counting, stored_steps
from tests.support.agents import AGENTS, InTurns, Signal, Together, noted
from tests.support.games import PAPER, RockPaperScissors, paper, rock, scissors
from tests.support.hosting import small_config
from tests.support.runs import metrics
from tests.support.turns import Turns

FROZEN = dict(epochs=1, learning_rate=1e-12)


def game(league, env_steps=256, factory=RockPaperScissors, **policy):
    return small_config(dict(factory=factory), policy, envs=8, env_steps=env_steps) | dict(league=league)


def totals(standings, opponent):
    return sum((Counter(row.get(opponent, {})) for row in standings["payoffs"].values()), Counter())


@pytest.mark.parametrize(("kind", "manager"), [(Together, "inline"), (InTurns, "inline"), (InTurns, "process")])
def test_one_side_of_each_game_is_learned_from(kind, manager, tmp_path):
    asked = []

    def spy(observation, action_mask):
        asked.append(observation.tolist())
        return 0 if action_mask is None else action_mask.argmax()

    config = counting(kind, tmp_path, dict(manager=manager), env_steps=400, model=dict(recurrent=dict(size=4)))
    config["league"] = dict(latest_share=0, opponents=[spy], opponents_per_batch=4, add_every_steps=100)
    result = train(config, dir="run", serial=True)

    stored = {tuple(step["observation"]): step for step in stored_steps()}
    assert asked and not stored.keys() & set(map(tuple, asked))
    seats, steps = Counter(), []
    for entry in (entry for entry in noted(tmp_path) if "not_final" not in entry):
        if "totals" not in entry:
            steps = [*steps, entry] if steps and steps[0]["observation"][0] == entry["observation"][0] else [entry]
            continue
        if own := [stored[key] for step in steps if (key := tuple(step["observation"])) in stored]:
            is_blue = AGENTS[int(own[0]["observation"][1])] == "blue_0"
            side = [step for step in steps if ("blue" in AGENTS[step["observation"][1]]) == is_blue]
            assert by_observation(own) == by_observation(side)
            seats[is_blue] += 1
        steps = []
    standings = read_json(tmp_path / "run" / "league.json")
    games = sum(sum(record.values()) for row in standings["payoffs"].values() for record in row.values())
    assert games == standings["games"] == result.episodes and abs(seats[True] - seats[False]) <= 0.3 * games


def test_rock_paper_scissors_has_the_draws_and_the_ratings_of_theory(tmp_path):
    """A uniform policy takes a third of each outcome from anyone, so all are rated alike."""
    league = dict(latest_share=0.25, opponents=[rock, scissors, "random"], opponents_per_batch=8, add_every_steps=3072)
    train(game(league, 9216, learn=FROZEN, collect=dict(steps=512)), dir="run", serial=True)

    standings = read_json(tmp_path / "run" / "league.json")
    assert [member["version"] for member in standings["members"]] == [0, 6, 12, 18]
    played = sum((totals(standings, each["name"]) for each in standings["members"] + standings["opponents"]), Counter())
    assert played.total() / 9216 == pytest.approx(0.75, abs=0.02)
    assert [count / played.total() for count in played.values()] == pytest.approx([1 / 3] * 3, abs=0.02)
    assert [each["rating"] for each in standings["members"] + standings["opponents"]] == pytest.approx([0] * 7, abs=40)


@pytest.mark.parametrize(
    "policy",
    [
        dict(learn=dict(epochs=4, learning_rate=1e-2)),
        dict(type="impala", learn=dict(learning_rate=1e-2)),
        dict(type="dqn", collect=dict(steps=64, warmup_steps=128), learn=dict(batch_size=32, learning_rate=1e-2)),
    ],
    ids=["ppo", "impala", "dqn"],
)
def test_each_algorithm_finds_the_answer_to_rock(policy, tmp_path):
    league = dict(latest_share=0, opponents=[rock] * 8, add_every_steps=10**6, opponents_per_batch=8)
    evaluation = dict(opponents=[rock], episodes=10, every_steps=512, score="eval_points")
    result = train(game(league, 1536, eval=evaluation, **policy), dir="run", serial=True)
    assert result.final_eval["eval_against/rock"] > 0.7 and result.final_eval_score > 0.8
    assert load("run").act(1, agent="right", deterministic=True) == PAPER


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`paper` has learned to play that, with a set of weights for each seat. `mixed` plays all three alike."""
    folder = tmp_path_factory.mktemp("league")
    policy = dict(
        learn=dict(epochs=8, learning_rate=1e-2, magnet_weight=0, entropy_weight=0),
        groups=dict(a=["left"]),
        eval=dict(sample=False, episodes=2),
    )
    league = dict(latest_share=0, opponents=[rock] * 8, add_every_steps=10**6)
    train(game(league, 512, model=dict(central_critic=True), **policy), dir=folder / "paper", serial=True)
    train(game({}, 128, learn=FROZEN, eval={}), dir=folder / "mixed", serial=True)
    return folder


def test_harder_opponents_are_drawn_more_often_and_rated_higher(runs, tmp_path):
    shutil.copy(runs / "paper" / "best.safetensors", "old paper.safetensors")
    league = dict(latest_share=0, opponents=[rock, tmp_path / "old paper.safetensors", scissors], add_every_steps=10**6)
    config = game(league | dict(opponents_per_batch=16), 1024, learn=FROZEN, init_from=runs / "paper")
    config["policy"] |= dict(groups=dict(a=["left"]), model=dict(central_critic=True))
    train(config, dir="run", serial=True)
    (tmp_path / "old paper.safetensors").unlink()
    train(config | dict(stop=dict(env_steps=2048)), dir="run", resume=True, serial=True)

    easy, even, hard = read_json(tmp_path / "run" / "league.json")["opponents"]
    assert easy["rating"] < -300 and abs(even["rating"]) < 50 and hard["rating"] > 300
    assert easy["games"] < even["games"] / 3 and hard["games"] / even["games"] == pytest.approx(4, rel=0.3)


def test_a_match_is_played_from_both_seats_with_each_policys_own_way_of_acting(runs):
    config = game({})
    assert [evaluate(runs / "paper", 6, config=config, against=each)["wins"] for each in (rock, paper)] == [6, 0]
    left_only = evaluate(runs / "paper", 6, config=config, against=lambda seat, mask: 2 * seat)
    assert (left_only["wins"], left_only["losses"], left_only["mean_return"]) == (3, 3, 0)

    match = evaluate(runs / "mixed", 300, config=config, against=runs / "paper")
    assert [match[name] for name in ("wins", "draws", "losses")] == pytest.approx([100] * 3, abs=25)
    assert match == evaluate(runs / "mixed", 300, config=config, against=runs / "paper", set={"policy.eval.envs": 1})
    assert len(evaluate(runs / "mixed", config=config)["returns"]) == 100
    with pytest.warns(UserWarning, match="3 games cannot be shared out evenly"):
        evaluate(runs / "mixed", 3, config=config)


def test_the_command_counts_the_outcomes(runs, tmp_path):
    (tmp_path / "game.py").write_text(
        "from tests.support.games import *\nconfig = dict(env=dict(factory=RockPaperScissors))"
    )
    said = CliRunner().invoke(
        app, ["eval", str(runs / "paper"), "--config=game.py", "--against=tests.support.games:rock"]
    )
    assert "100 wins, 0 draws and 0 losses" in said.output


def test_a_loaded_and_an_exported_policy_sample(runs):
    onnxruntime = pytest.importorskip("onnxruntime")
    agent = load(runs / "mixed")
    assert {agent.act(0, agent="left") for _ in range(60)} == {0, 1, 2}
    session = onnxruntime.InferenceSession(export(runs / "mixed", "mixed.onnx"))
    action, likeliest = session.run(["action", "likeliest_action"], {"observation": np.zeros(30_000, np.int64)})
    assert np.bincount(action) / 30_000 == pytest.approx(agent.probabilities(0, agent="left"), abs=0.02)
    assert set(likeliest) == {agent.act(0, agent="left", deterministic=True)}


def test_the_pool_is_bounded_and_a_new_learner_changes_nothing(tmp_path):
    config = game(dict(size=3, add_every_steps=64, latest_share=0.5, opponents=["random"]), 768)
    config["system"] |= dict(deterministic=True, collectors=2, transport="http")
    for name in ("whole", "replaced"):
        with Turns(config, tmp_path / name) as turns:
            turns.run(until=lambda: turns.ledger.version == 5)
            if name == "replaced":
                turns.replace("learner")
            turns.run()
    whole, replaced = (read_json(tmp_path / name / "league.json") for name in ("whole", "replaced"))
    assert whole["payoffs"] == replaced["payoffs"] and metrics(tmp_path / "whole", "learn")[-1]["league/members"] == 3
    assert len({(tmp_path / name / "final.safetensors").read_bytes() for name in ("whole", "replaced")}) == 1
    assert all((tmp_path / "whole" / member["snapshot"]).exists() for member in whole["members"])
    assert len(list((tmp_path / "whole" / "snapshots").iterdir())) <= 4


def test_a_member_whose_file_is_lost_leaves_the_pool_with_a_notice(tmp_path):
    config = game(dict(add_every_steps=64, latest_share=0))
    with Turns(config, tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 3)
        (lost,) = {each.snapshot for each in turns.ledger.batches[-1].orders.opponents}
        before = [member.snapshot for member in turns.ledger.league.members]
    (tmp_path / "run" / lost).unlink()
    with Turns(config | dict(stop=dict(env_steps=512)), tmp_path / "run", resume=True) as turns:
        status = turns.run()
    assert status.exit_status == 0 and any(lost in notice.text for notice in status.notices)
    assert {member.snapshot for member in status.league.members} & set(before) == set(before) - {lost}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(env=dict(id="CartPole-v1")), "league: this is not a game of two sides. The env has one agent"),
        (dict(league=dict(sides=[["left"], ["rihgt"]])), "league.sides: 'rihgt' matches none"),
        (dict(league=dict(sides=[["*"], ["right"]])), "league.sides: right is on both sides"),
        (dict(league=dict(opponents=["randon"])), "league.opponents.0: There is no policy at randon"),
        (dict(league=dict(opponents=[3])), "league.opponents.0: 3 is no opponent"),
        (dict(league=dict(opponents="random")), "league.opponents: should be a valid list"),
        (dict(league=True), "league: should be a dict"),
        (
            dict(policy=dict(type="ppo", eval=dict(episodes=1, opponents=[rock, paper]))),
            "episodes: that is not even one",
        ),
        (
            dict(league=dict(opponents=[lambda observation, mask: 3], latest_share=0, opponents_per_batch=16)),
            "league.opponents.0 picked the illegal action 3 for",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(change, words):
    with pytest.raises(ConfigError, match=words):
        train(game({}) | change, serial=True)


def test_other_spaces_three_sides_and_a_failing_function_are_named(runs):
    with pytest.raises(ConfigError, match=r"league.opponents.0, .*other spaces: it was trained for left, right"):
        train(game(dict(opponents=[runs / "paper"]), factory=Signal), serial=True)
    three = type("Three", (RockPaperScissors,), dict(possible_agents=["left", "right", "judge"]))
    with pytest.raises(ConfigError, match=r"not a game of two sides. Its agents are judge, left, right"):
        train(game({}, factory=three), serial=True)
    with pytest.raises(MusterError, match=r"--against failed for \w+: TypeError"):
        evaluate(runs / "paper", 2, config=game({}), against=lambda observation: 0)


def test_a_random_opponent_follows_from_the_seed_whatever_else_draws(tmp_path):
    def weights(name, disturb):
        config = small_config(dict(factory=RockPaperScissors), env_steps=256)
        config |= dict(league=dict(latest_share=0, opponents=["random"]))
        config["system"]["deterministic"] = True
        with Turns(config, tmp_path / name) as turns:
            turns.run(until=lambda: disturb() is None or turns.ledger.ended)
            turns.housekeeper.finish()
        return Snapshot.read(tmp_path / name / "final.safetensors").state

    torch.testing.assert_close(weights("calm", int), weights("busy", np.random.random), atol=0, rtol=0)


def test_the_best_policy_of_a_league_is_chosen_against_the_league_unless_opponents_are_named():
    def best_by(**evaluation):
        config = small_config(dict(factory=RockPaperScissors), dict(eval=evaluation)) | dict(league={})
        return Experiment.parse(config).policy.settings.eval.best_by

    assert (best_by(), best_by(opponents=["random"]), best_by(score="eval_wins")) == ("league", "score", "score")
