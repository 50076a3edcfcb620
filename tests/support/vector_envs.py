"""A batched counting env in each autoreset mode. It writes over the arrays that it has given, as simulators do."""

import numpy as np
from gymnasium import spaces


def length_of(row, episode):
    return 1 + (row + 2 * episode) % 5


class Counting:
    """A row shows [its number, its episode, its step, its last action]. Odd episodes are truncated."""

    single_observation_space = spaces.Box(-1, 1e6, (4,))
    single_action_space = spaces.Discrete(3)
    bonus = 0

    def __init__(self, num_envs, mode="NextStep", declared=None, dense=False, fails_at=None, nan_at=None):
        self.num_envs, self.mode, self.dense = num_envs, mode, dense
        self.metadata = {"autoreset_mode": mode if declared is None else declared}
        self.fails_at, self.nan_at, self.calls = fails_at, nan_at, 0
        self.shown, self.has_ended = np.zeros((num_envs, 4), np.float32), np.zeros(num_envs, bool)
        self.shown[:, 0] = np.arange(num_envs)

    def reset(self, seed=None, options=None):
        self._begin(options["reset_mask"] if options else np.ones(self.num_envs, bool))
        return self.shown, self._info()

    def step(self, actions):
        assert isinstance(actions, np.ndarray) and actions.shape == (self.num_envs,)
        assert self.mode == "NextStep" or not self.has_ended.any()
        self.calls += 1
        if self.calls == self.fails_at:
            raise RuntimeError("the solver diverged")
        is_live = ~self.has_ended
        self.shown[:, 2] += 1
        self.shown[:, 3] = actions
        self._begin(~is_live)
        row, episode, step, _ = self.shown.T
        self.has_ended = ended = step == length_of(row, episode)
        reward, info = (step + self.bonus) * is_live, self._info()
        flags = ended & (episode % 2 == 0), ended & (episode % 2 == 1)
        if self.calls == self.nan_at:
            reward[-1] = np.nan
        if self.mode == "SameStep" and ended.any():
            final = self.shown.copy()
            if not self.dense:
                final = np.fromiter((own if has else None for own, has in zip(final, ended, strict=True)), object)
            self._begin(ended)
            info = self._info() | {"final_obs": final, "final_info": info}
        return self.shown, reward, *flags, info

    def _begin(self, rows):
        self.shown[rows, 1] += 1
        self.shown[rows, 2:] = 0, -1
        self.has_ended = self.has_ended & ~rows

    def _info(self):
        step = self.shown[:, 2].copy()
        return {"step": step, "action_mask": np.arange(3) != step[:, None] % 3}


class InTorch(Counting):
    def reset(self, seed=None, options=None):
        import torch

        shown, info = super().reset(seed, options and {"reset_mask": options["reset_mask"].numpy()})
        return torch.from_numpy(shown), info

    def step(self, actions):
        import torch

        *columns, info = super().step(actions.numpy())
        return *map(torch.from_numpy, columns), {key: torch.from_numpy(value) for key, value in info.items()}
