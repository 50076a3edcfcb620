"""`env.failure_reward`: makes up the answer that a failed step did not give."""

import numpy as np

from muster.collector.envs.checks import Arrivals
from muster.core.data.agents import ACTS, CLOSES, TERMINATED
from muster.core.data.archive import Arrays
from muster.core.data.spaces import Spaces


class FailedSteps:
    """Remembers each env's latest answer. A failed step ends its episode on that observation, and has no `info`."""

    def __init__(self, reward: float, envs: int, spaces: Spaces, info_keys: int) -> None:
        self._reward, self._info_keys = reward, info_keys
        self._observation: Arrays = {
            name: np.zeros((envs, *space.shape), space.dtype) for name, space in spaces.stored.items()
        }
        self._group_returns = np.zeros((envs, len(spaces.groups)))
        self.good_steps = np.zeros(envs, np.int64)
        """Each env's steps since its last failed one."""
        self._is_in_play = np.zeros((envs, len(spaces.agents) if spaces.groups else 0), bool)

    def note_resets(self, resets: Arrivals | None) -> None:
        if resets is not None:
            self._group_returns[resets.envs], self._is_in_play[resets.envs] = 0, False
            self._note(resets)

    def joined(self, steps: Arrivals | None, failed: list[int]) -> Arrivals | None:
        """Return the good steps together with a last step for each env that has `failed`."""
        parts = []
        if steps is not None:
            self._group_returns[steps.envs] = steps.numbers[:, self._info_keys :]
            self.good_steps[steps.envs] += 1
            self._note(steps)
            parts.append(steps._replace(failed=np.zeros(len(steps.envs), bool)))
        if failed:
            self.good_steps[failed] = 0
            parts.append(self._last_steps(failed))
        return Arrivals.join(parts)

    def _note(self, answers: Arrivals) -> None:
        envs, flags = answers.envs, answers.agent_flags
        for name, part in answers.observation.items():
            self._observation[name][envs] = part
        if flags.size:
            self._is_in_play[envs] = (flags & ACTS > 0) | (self._is_in_play[envs] & (flags & CLOSES == 0))

    def _last_steps(self, envs: list[int]) -> Arrivals:
        yes, no_info = np.ones(len(envs), bool), np.full((len(envs), self._info_keys), np.nan)
        observation = {name: part[envs] for name, part in self._observation.items()}
        numbers = np.hstack([no_info, self._group_returns[envs] + self._reward])
        steps = Arrivals(np.array(envs), observation, yes * self._reward, yes, ~yes, numbers, failed=yes)
        if not (is_in_play := self._is_in_play[envs]).size:
            return steps
        flags = is_in_play * np.uint8(CLOSES | TERMINATED)
        steps = steps._replace(agent_reward=is_in_play * self._reward, agent_flags=flags)
        return steps._replace(agent_info=np.full((*flags.shape, self._info_keys), np.nan)) if no_info.size else steps
