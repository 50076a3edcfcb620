"""A fragment holds each frame of a stack once, and gives every byte back."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.core.data.fragment import Fragment
from muster.core.data.frames import pack_frames, unpack_frames
from muster.entry import train
from tests.support.hosting import small_config


@given(
    moves=st.lists(st.sampled_from(["on", "still", "new"]), max_size=12),
    size=st.integers(2, 5),
    shape=st.sampled_from([(1,), (3,), (2, 4)]),
    dtype=st.sampled_from(["u1", "f4"]),
    seed=st.integers(0, 99),
)
@settings(derandomize=True, deadline=None)
def test_any_rows_come_back_bit_for_bit(moves, size, shape, dtype, seed):
    values, random = np.array([0, 1] if dtype == "u1" else [0.0, -0.0, np.nan], dtype), np.random.default_rng(seed)
    rows = [random.choice(values, (size, *shape))]
    for move in moves:
        new = random.choice(values, (size, *shape))
        rows.append({"on": np.concatenate([rows[-1][1:], new[:1]]), "still": rows[-1], "new": new}[move])
    packed = pack_frames(rows := np.stack(rows))

    assert unpack_frames(**packed).tobytes() == rows.tobytes()
    assert len(packed["frames"]) <= size * len(rows) - (size - 1) * moves.count("on")


class Snow(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 255, (40, 40), np.uint8), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(256, size=(40, 40), dtype=np.uint8), 0.0, False, False, {}


@pytest.mark.parametrize("by_env", [False, True])
def test_a_runs_fragments_are_little_more_than_their_frames(by_env, monkeypatch):
    sizes, to_bytes = [], Fragment.to_bytes

    def measured(fragment):
        sizes.append(len(data := to_bytes(fragment)) / fragment.steps / 40**2)
        assert (Fragment.from_bytes(data).observation["observation"] == fragment.observation["observation"]).all()
        return data

    monkeypatch.setattr(Fragment, "to_bytes", measured)
    env = dict(factory=Snow, wrappers=[lambda env: gymnasium.wrappers.FrameStackObservation(env, 4)] * by_env)
    train(small_config(env, dict(preprocess=[dict(type="stack", size=4)] * (not by_env)), 2, 64), serial=True)
    assert 1 < max(sizes) < 1.2
