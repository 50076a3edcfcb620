"""Scores a finished run of the learning benchmark, on episodes that its own evaluations never played."""

import json
from copy import deepcopy
from pathlib import Path

import gymnasium

from muster.core.config.source import ConfigSource
from muster.core.data.folder import read_json
from muster.entry import evaluate
from muster.policy import load

EPISODES, GAMES = 100, 400


def mean_return(name: str, folder: Path) -> dict[str, float]:
    return {"score": round(evaluate(folder, EPISODES, config=name)["mean_return"], 2)}


def return_on_pendulum(name: str, folder: Path) -> dict[str, float]:
    """For a policy that was trained without an env."""
    return {"score": round(evaluate(folder, EPISODES, set={"env.id": "Pendulum-v1"})["mean_return"], 2)}


def lowest_share_of_the_start(name: str, folder: Path) -> dict[str, float]:
    """The run's lowest evaluation, over the score of the policy that it started from."""
    start = evaluate(read_json(folder / "config.json")["policy"]["init_from"], EPISODES)["mean_return"]
    rows = map(json.loads, (folder / "metrics.jsonl").read_text("utf-8").splitlines())
    return {"score": round(min(row["eval_return"] for row in rows if row["kind"] == "eval") / start, 3)}


def success(name: str, folder: Path) -> dict[str, float]:
    return {"score": evaluate(folder, EPISODES, config=name)["eval_final/is_success"]}


def return_and_room(name: str, folder: Path) -> dict[str, float]:
    """The return, and the share of its limit that the cost leaves unused."""
    ((key, limit),) = read_json(folder / "config.json")["policy"]["constraints"].items()
    scores = evaluate(folder, EPISODES, config=name)
    return {"score": scores["mean_return"], "room": round(1 - scores[f"eval_cost/{key}"] / limit, 3)}


def share_of_the_optimum(name: str, folder: Path) -> dict[str, float]:
    from muster.configs.fuel_ppo import OPTIMUM

    found, unit = (
        return_and_room(name, folder),
        read_json(folder / "config.json")["env"]["kwargs"].get("reward_unit", 1),
    )
    return found | {"score": round(found["score"] / unit / OPTIMUM, 3)}


def share_of_the_teachers_gain(name: str, folder: Path) -> dict[str, float]:
    """Over random play, with all three on the same seeds."""
    from gymnasium.envs.box2d.lunar_lander import heuristic

    def played(act) -> float:
        total = 0.0
        for seed in range(EPISODES):
            observation, ends = env.reset(seed=seed)[0], ()
            while not any(ends):
                observation, reward, *ends, _ = env.step(act(env, observation))
                total += float(reward)
        return round(total / EPISODES, 1)

    env = gymnasium.make("LunarLander-v3")
    env.action_space.seed(0)
    teacher, chance = played(heuristic), played(lambda env, _: env.action_space.sample())
    clone = mean_return(name, folder)["score"]
    return {
        "score": round((clone - chance) / (teacher - chance), 3),
        "clone": clone,
        "teacher": teacher,
        "random": chance,
    }


def tictactoe_losses(name: str, folder: Path) -> dict[str, float]:
    """The lines of play that beat the likeliest actions, from either seat."""
    agent, env = load(folder), ConfigSource.of(name).load().config["env"]["factory"]()

    def lost(env, seat: str, seen: dict) -> int:
        if any(env.terminations.values()):
            return int(env.rewards[seat] < 0)
        if (board := tuple(env.board.squares)) not in seen:
            observation, is_own = env.observe(env.agent_selection), env.agent_selection == seat
            moves = [agent.act(observation, agent=seat)] if is_own else observation["action_mask"].nonzero()[0]
            seen[board] = sum(lost(after(env, move), seat, seen) for move in moves)
        return seen[board]

    def after(env, move: int):
        child = object.__new__(type(env))  # PettingZoo's own copy is of a new game
        vars(child).update(deepcopy(vars(env) | {"observation_spaces": None, "action_spaces": None}))
        child.step(move)
        return child

    env.reset(seed=0)
    return {"score": sum(lost(env, seat, {}) for seat in env.possible_agents)}


def exploitability(name: str, folder: Path) -> dict[str, float]:
    """Of the final policy when it is sampled, by OpenSpiel's best response."""
    from open_spiel.python.algorithms.exploitability import exploitability
    from open_spiel.python.policy import TabularPolicy

    settings = ConfigSource.of(name).load().config["env"]
    agent, env = load(folder / "final.safetensors"), settings["factory"](**settings["kwargs"])
    policy = TabularPolicy(env.game)
    for row, position in zip(policy.action_probability_array, policy.states, strict=True):
        player = position.current_player()
        row[:] = agent.probabilities(env.view(position, player), agent=env.possible_agents[player])
        row /= row.sum()
    return {"score": round(float(exploitability(env.game, policy)), 3)}


def connect_four_points(name: str, folder: Path) -> dict[str, float]:
    from muster.configs._openspiel import minimax

    search, chance = (evaluate(folder, GAMES, config=name, against=each) for each in (minimax, "random"))
    return {"score": round(search["eval_points"], 3), "wins_against_random": round(chance["eval_wins"], 3)}


JUDGES = {
    "pendulum_iql": return_on_pendulum,
    "hopper_iql_sac": lowest_share_of_the_start,
    "bitflip_her": success,
    "reach_her": success,
    "parking_efficient": success,
    "halfcheetah_limit_ppo": return_and_room,
    **dict.fromkeys(("fuel_ppo", "fuel_sac", "fuel_dqn"), share_of_the_optimum),
    "lunarlander_bc": share_of_the_teachers_gain,
    "tictactoe_league": tictactoe_losses,
    "kuhn_league": exploitability,
    "leduc_league": exploitability,
    "connect_four_league": connect_four_points,
}
