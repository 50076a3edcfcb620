"""Judges the league's configs by what self-play itself cannot tell."""

from copy import deepcopy
from pathlib import Path

from muster.core.config.source import ConfigSource
from muster.entry import evaluate
from muster.policy import load

GAMES = 400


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
    "tictactoe_league": tictactoe_losses,
    "kuhn_league": exploitability,
    "leduc_league": exploitability,
    "connect_four_league": connect_four_points,
}
