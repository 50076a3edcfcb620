"""Envs of several agents that do all that their APIs allow, and write down each step as it should be stored.

Neither inherits from PettingZoo, and nothing here imports torch.
"""

import json
from pathlib import Path

import numpy as np
from gymnasium import spaces

AGENTS = ["red_0", "red_1", "red_2", "blue_0"]
CUT, TERMINATED, TRUNCATED = range(3)


class _Counting:
    """An observation is [slot seed, agent, serial], and so is never seen twice. Blue has a mask, and another size."""

    def __init__(self, slot, notes, mask_in="info", crash_at=None):
        self.possible_agents = AGENTS[:: -1 if slot.index % 2 else 1]
        self.random, self.name = np.random.default_rng(slot.seed), slot.seed
        self.path = Path(notes, f"{slot.mode}-{slot.seed}.jsonl")
        self.mask_in, self.crash_at, self.serial, self.calls = mask_in, crash_at, 0, 0

    def observation_space(self, agent):
        box = spaces.Box(0, np.inf, (3 if "red" in agent else 4,), np.float64)
        has_mask = "blue" in agent and self.mask_in == "observation"
        return spaces.Dict(observation=box, action_mask=spaces.MultiBinary(3)) if has_mask else box

    def action_space(self, agent):
        return spaces.Discrete(3)

    def begin(self):
        self.open, self.last, self.totals, self.steps = {}, {}, {}, 0

    def value(self, agent):
        return [self.name, AGENTS.index(agent), self.serial, *[0] * ("blue" in agent)]

    def mask(self):
        return (np.arange(3) != self.serial % 3).astype(np.int8 if self.serial % 2 else bool)

    def observation(self, agent):
        value = np.array(self.value(agent), float)
        has_mask = "blue" in agent and self.mask_in == "observation"
        return dict(observation=value, action_mask=self.mask()) if has_mask else value

    def info(self, agent):
        return {"number": AGENTS.index(agent)} | (
            {"action_mask": self.mask()} if "blue" in agent and self.mask_in == "info" else {}
        )

    def take(self, agent, action):
        assert agent not in self.open and ("red" in agent or self.mask()[action])
        if agent in self.last:
            self.note(self.last.pop(agent))
        self.open[agent] = dict(observation=self.value(agent), action=int(action), reward=0)

    def advance(self):
        self.serial, self.steps, self.calls = self.serial + 1, self.steps + 1, self.calls + 1
        assert self.calls != self.crash_at

    def pay(self, agent):
        reward = int(self.random.integers(1, 9))
        self.totals[agent] = self.totals.get(agent, 0) + reward
        if step := self.open.get(agent) or self.last.get(agent):
            step["reward"] += reward
        return reward

    def complete(self, agent, end, has_observation=True):
        """An agent's last step may still be paid, so it is final only once the agent acts again or the game is over."""
        if step := self.open.pop(agent, None):
            step |= dict(end=end, reached=self.value(agent) if has_observation else step["observation"])
            self.note(dict(not_final=step) if end else step)
            if end:
                self.last[agent] = step

    def finish(self):
        for step in self.last.values():
            self.note(step)
        self.note(dict(totals=self.totals))

    def note(self, entry):
        with self.path.open("a") as file:
            print(json.dumps(entry), file=file)

    def chance(self, share):
        return self.random.random() < share


class Together(_Counting):
    """Agents end early, join late, come back and miss steps. It reuses its dicts, and shuffles them."""

    def reset(self, seed=None, options=None):
        self.begin()
        self.serial += 1
        self.agents = [agent for agent in AGENTS if agent != "red_2"]
        self.totals, self.dicts, self.asked = dict.fromkeys(self.agents, 0), [{} for _ in range(5)], set(self.agents)
        return {agent: self.observation(agent) for agent in self.agents}, {
            agent: self.info(agent) for agent in self.agents
        }

    def step(self, actions):
        assert set(actions) == self.asked
        while actions:
            self.take(*actions.popitem())
        self.advance()
        observations, rewards, terminations, truncations, infos = (each.clear() or each for each in self.dicts)
        is_over, away = self.steps == 9, [agent for agent in AGENTS if agent not in self.agents]
        for agent in self.random.permutation(self.agents).tolist():
            rewards[agent] = self.pay(agent)
            end = int(self.random.choice([TERMINATED, TRUNCATED])) if is_over or self.chance(0.1) else CUT
            is_shown = not self.chance(0.15)
            if is_shown:
                observations[agent], infos[agent] = self.observation(agent), self.info(agent)
            if is_shown or end:
                self.complete(agent, end, is_shown)
            if end:
                (terminations if end == TERMINATED else truncations)[agent] = True
                self.agents.remove(agent)
        for agent in away if self.agents else ():
            if self.chance(0.3):
                self.agents.append(agent)
                self.totals.setdefault(agent, 0)
                observations[agent], infos[agent] = self.observation(agent), self.info(agent)
        self.asked = set(self.agents) & set(observations)
        if not self.agents:
            self.finish()
        return tuple(self.dicts)


class InTurns(_Counting):
    """Any agent may be next, also the same again. All are paid at every move. One may end without having moved."""

    def reset(self, seed=None, options=None):
        self.begin()
        self.serial += 1
        self.agents, self.totals = list(AGENTS), dict.fromkeys(AGENTS, 0)
        self.terminations, self.truncations, self.rewards = (dict.fromkeys(AGENTS, False) for _ in range(3))
        self.select()

    @property
    def infos(self):
        return {agent: self.info(agent) for agent in self.agents}

    def observe(self, agent):
        return self.observation(agent)

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            assert action is None
            self.agents.remove(agent)
            del self.terminations[agent], self.truncations[agent]
            if not self.agents:
                self.finish()
            elif self.steps < 12 and self.chance(0.3):  # it comes straight back
                self.agents.append(agent)
                self.terminations[agent] = self.truncations[agent] = False
        else:
            self.take(agent, action)
            self.advance()
            self.rewards = {each: self.pay(each) for each in self.agents}
            for each in self.agents:
                if self.steps == 12 or self.chance(0.08):
                    (self.terminations if self.chance(0.5) else self.truncations)[each] = True
        self.select()

    def select(self):
        if self.agents:
            ended = [agent for agent in self.agents if self.terminations[agent] or self.truncations[agent]]
            agent = self.agent_selection = str(self.random.choice(ended or self.agents))
            self.complete(agent, TERMINATED if self.terminations[agent] else TRUNCATED * self.truncations[agent])


def noted(folder, mode="collect"):
    return [json.loads(line) for path in folder.glob(f"{mode}-*.jsonl") for line in path.read_text().splitlines()]


class Signal:
    """The speaker sees a bit. The listener, which sees nothing of its own, is paid for a guess. One step."""

    possible_agents = ["speaker", "listener"]

    def __init__(self, actions="discrete", has_state=False):
        self.actions = spaces.Discrete(2) if actions == "discrete" else spaces.Box(0, 1, (1,))
        if has_state:
            self.state = lambda: [[1000 + 100 * self.bit]]

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1 if agent == "speaker" else 2,))

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.agents, self.bit = list(self.possible_agents), int(self.random.integers(2))
        return dict(speaker=[self.bit], listener=[0, 1]), {}

    def step(self, actions):
        """The speaker is paid for naming the bit. The listener is paid for choosing 1, and the bit times 10."""
        speaker, listener = (np.asarray(actions[agent]).item() for agent in self.possible_agents)
        rewards, ended = dict(speaker=1 - abs(speaker - self.bit), listener=listener + 10 * self.bit), self.agents
        self.agents = []
        return dict(speaker=[0], listener=[0, 0]), rewards, dict.fromkeys(ended, True), {}, {}
