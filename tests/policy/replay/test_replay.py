import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.collector.recorder import Recorder
from muster.core.data.spaces import Space, Spaces
from muster.policy.learning.batch import Batch
from muster.policy.replay.sum_tree import SumTree
from muster.policy.runtime.configured import ConfiguredPolicy

GAMMA = 0.5
COMMAND = {"importance_exponent": 1.0}


def learn_mode(frames=1, space=None, model=None, **learn):
    spaces = Spaces(
        observation={"observation": space or Space.box((1,))},
        routes={"observation": ()},
        action=Space.of("discrete", (), 0, 1, np.int64),
    )
    preprocess = [dict(type="stack", size=frames)] if frames > 1 else []
    policy = dict(type="dqn", gamma=GAMMA, preprocess=preprocess, model=model or {}, collect=dict(steps=1), learn=learn)
    np.random.seed(0)
    return ConfiguredPolicy.parse(policy).build("learn", spaces)[0]


class World:
    """Streams whose every observation is a new number, with the truth about each step kept beside them."""

    def __init__(self, frames=1, memory_size=0, max_length=None, shape=(1,), dtype=np.float32):
        self.frames, self.memory_size, self.max_length, self.shape, self.dtype = (
            frames,
            memory_size,
            max_length,
            shape,
            dtype,
        )
        self.records = True
        self.stacks, self.counts, self.truth, self.serial = {}, {}, {}, 0

    def new(self):
        self.serial += 1
        return self.serial

    def array(self, stack):
        frames = np.array([np.full(self.shape, frame) for frame in stack]).astype(self.dtype)
        return {"observation": frames[None] if self.frames > 1 else frames}

    def feed(self, mode, steps):
        """One round. A step is its stream, its end (T terminated, L at the time limit), and whether it arrives."""
        recorder = Recorder(0, self.max_length)
        for ticket, (stream, end, arrives) in enumerate(steps):
            before = self.stacks.pop(stream, None) or [self.new()] * self.frames
            after, count = [*before[1:], self.new()], self.counts.get(stream, 0)
            self.counts[stream], self.stacks[stream] = count + 1, after if end == "." else None
            if arrives:
                self.truth[before[-1]] = (before, after, end)
                code, memory = np.array([before[-1]]), np.full((1, self.memory_size), before[-1], np.float32)
                record = {"half": code / 2} if self.records else {}
                recorder.add_actions(self.array(before), record, ticket=np.array([ticket]), action=code, memory=memory)
                result = dict(ticket=ticket, stream=stream, step=count, terminated=end == "T", truncated=end == "L")
                columns = {name: np.array([value]) for name, value in result.items()}
                recorder.add_results(self.array(after), reward=code.astype(float), **columns)
        if fragment := recorder.pack():
            mode.replay.add(Batch(fragment, mode.state))

    def n_step(self, code, n):
        """The slow reference: the reward, the discount and the observation to bootstrap from."""
        total, discount = 0.0, 1.0
        for _ in range(n):
            if code not in self.truth:
                break
            _, after, end = self.truth[code]
            total, discount, code = total + discount * code, discount * GAMMA * (end != "T"), after[-1]
        return total, discount, after


def seen(inputs):
    rows = inputs.observation["observation"].flatten(1)
    return (rows if inputs.keep is None else rows[inputs.keep]).tolist()


a_step = st.tuples(st.integers(0, 1), st.sampled_from(".....TL"), st.sampled_from([True] * 5 + [False]))
rounds = st.lists(st.lists(a_step, max_size=6), max_size=25)


@given(rounds, st.integers(1, 4), st.sampled_from([1, 3]), st.sampled_from([60, 1000]), st.booleans())
def test_every_sample_is_a_true_n_step_transition(rounds, n_step, frames, size, is_recurrent):
    model = dict(recurrent=dict(type="gru", size=1, sequence_length=3)) if is_recurrent else {}
    mode = learn_mode(frames, model=model, n_step=n_step, batch_size=3000, replay=dict(size=size))
    world = World(frames, int(is_recurrent), 3 if is_recurrent else None)
    for steps in [*rounds, [(2, ".", True)]]:
        world.feed(mode, steps)

    sample = mode.replay.sample(COMMAND)

    columns = (sample.action.tolist(), sample.reward.tolist(), sample.discount.tolist())
    for code, reward, discount, before, after in zip(
        *columns, seen(sample.inputs), seen(sample.next_inputs), strict=True
    ):
        assert before == world.truth[code][0]
        assert (reward, discount, after) == world.n_step(code, n_step)
    assert (sample.record["half"] == sample.action / 2).all()
    if is_recurrent:  # each sequence starts from the memory that went with its first step
        memory = sample.inputs.memory[:, 0]
        assert memory.tolist() == sample.inputs.observation["observation"].flatten(1)[: len(memory), -1].tolist()
    assert set(sample.action.tolist()) == set(world.truth) or size == 60


def test_burn_in_steps_have_no_loss_except_at_an_episodes_start():
    mode = learn_mode(model=dict(recurrent=dict(type="gru", size=1, sequence_length=4)), burn_in=2, batch_size=400)
    World(memory_size=1, max_length=4).feed(mode, [(0, ".", True)] * 11)

    sample = mode.replay.sample(COMMAND)

    starts = sample.inputs.memory[sample.inputs.keep % len(sample.inputs.memory), 0]
    trained = {start: set(sample.action[starts == start].tolist()) for start in starts.tolist()}
    assert trained == {1: {1, 2, 3, 4, 5, 6}, 5: {7, 8, 9, 10}, 9: {11}}


def test_prioritized_draws_follow_the_errors_and_their_weights_undo_that():
    mode = learn_mode(batch_size=20_000, replay=dict(prioritized=True, priority_exponent=0.5))
    World().feed(mode, [(0, ".", True)] * 3)
    mode.replay.reprioritize(-(mode.replay.sample(COMMAND).action.float() ** 2))

    sample = mode.replay.sample(COMMAND)

    assert (sample.action.bincount()[1:] / 20_000).tolist() == pytest.approx([1 / 6, 2 / 6, 3 / 6], abs=0.01)
    torch.testing.assert_close(sample.weight, 1 / sample.action.float())


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("steps", [99, 250])  # the second wraps around
def test_recency_draws_steps_by_a_power_of_their_rank(prioritized, steps):
    mode, world = learn_mode(batch_size=40_000, replay=dict(size=100, recency=2, prioritized=prioritized)), World()
    for _ in range(steps):
        world.feed(mode, [(0, ".", True)])

    ranks = mode.replay.sample(COMMAND).action - (steps - 99)

    assert ranks.min() >= 1 and ranks.max() == 99
    for rank in (25, 50, 75):
        assert (ranks <= rank).float().mean() == pytest.approx((rank / 99) ** 3, abs=0.01)


def test_each_frame_of_a_stack_is_stored_once():
    mode = learn_mode(4, Space.box((84, 84), 0, 255, np.uint8), replay=dict(size=260))
    world = World(4, shape=(84, 84), dtype=np.uint8)
    for _ in range(31):
        world.feed(mode, [(0, ".", True), (1, ".", True)] * 4)

    segments = mode.replay.state_dict()["ring"]["segments"].values()
    assert sum(rows.nbytes for segment in segments for rows in segment.tree.values()) < 1.1 * 248 * 84 * 84
    assert {int(code) for _ in range(60) for code in mode.replay.sample(COMMAND).action} == set(world.truth)


@given(st.integers(1, 3000), st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 3)), max_size=8))
def test_a_sum_tree_draws_in_proportion_and_never_a_zero(size, changes):
    tree, weights = SumTree(size), np.zeros(size)
    for share, weight in [*changes, (0, 1)]:
        weights[int(share * size)] = weight
        tree.set(np.array([int(share * size)]), weight)
    np.random.seed(0)

    counts = np.bincount(tree.draw(4000), minlength=size)

    assert not counts[weights == 0].any()
    np.testing.assert_allclose(counts / 4000, weights / weights.sum(), atol=0.04)


def recurrent_learner(length, burn_in, frames=1, prioritized=True):
    model = dict(recurrent=dict(type="gru", size=1, sequence_length=length))
    replay = dict(size=1000, prioritized=prioritized)
    mode = learn_mode(frames, model=model, burn_in=burn_in, batch_size=3000 * length, replay=replay)
    return mode, World(frames, memory_size=1, max_length=length)


@settings(max_examples=30)
@given(rounds, st.integers(1, 4), st.integers(1, 7), st.sampled_from([1, 3]), st.booleans())
def test_with_burn_in_every_stored_step_is_drawn_however_it_arrived(rounds, length, burn_in, frames, prioritized):
    mode, world = recurrent_learner(length, burn_in, frames, prioritized)
    for steps in [[(2, ".", True)], *rounds[:12]]:
        world.feed(mode, steps)
        sample = mode.replay.sample(COMMAND)
        mode.replay.reprioritize(torch.ones(len(sample.action)))

        assert set(sample.action.tolist()) == set(world.truth)
        assert sample.weight.min() > 0.99  # equal errors leave equal priorities
        assert len(set((sample.inputs.keep % 3000).tolist())) == 3000  # no draw is all burn-in


def test_new_steps_beyond_a_burn_in_are_drawn_soon():
    mode, world = recurrent_learner(length=4, burn_in=2)
    world.feed(mode, [(0, ".", True)] * 11)
    mode.replay.reprioritize(torch.zeros(len(mode.replay.sample(COMMAND).action)))
    world.feed(mode, [(0, ".", True)])

    assert (mode.replay.sample(COMMAND).action == 12).sum() > 2900


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_checkpoint_holds_only_the_rows_that_are_filled(prioritized):
    mode, resumed = (learn_mode(replay=dict(size=3 * 10**7, prioritized=prioritized)) for _ in range(2))
    World().feed(mode, [(0, ".", True)] * 50)
    mode.replay.reprioritize(mode.replay.sample(COMMAND).action.float())

    state = mode.replay.state_dict()
    state["ring"]["segments"] = {index: segment.tree for index, segment in state["ring"]["segments"].items()}
    resumed.replay.load_state_dict(state)

    assert {len(rows) for rows in (state["priorities"], *state["ring"]["segments"][0].values())} == {51}
    draws = []
    for each in (mode, resumed):
        np.random.seed(1)
        sample = each.replay.sample(COMMAND)
        draws.append((sample.action.tolist(), sample.weight.tolist(), seen(sample.next_inputs)))
    assert draws[0] == draws[1]


def test_a_collect_modes_own_memory_hides_no_step_from_a_feed_forward_learner():
    mode, world = learn_mode(batch_size=1000), World(memory_size=1)
    world.feed(mode, [(0, ".", True)] * 20)
    assert set(mode.replay.sample(COMMAND).action.tolist()) == set(world.truth)


def test_records_reach_each_sample_of_a_round_also_after_a_checkpoint_that_had_none(monkeypatch):
    monkeypatch.setattr("muster.policy.replay.ring._SEGMENT_BYTES", 400)
    world, files = World(), {}
    mode = learn_mode(batch_size=50)
    for world.records in (False, True):
        world.feed(mode, [(0, ".", True)] * 30)
        state = mode.replay.state_dict()
        state["ring"]["segments"] = {  # as in a checkpoint, a segment is written again only under a new stamp
            index: files.setdefault((index, segment.stamp), copy.deepcopy(segment.tree))
            for index, segment in state["ring"]["segments"].items()
        }
        mode = learn_mode(batch_size=50)
        mode.replay.load_state_dict(state)

    samples = list(mode.replay.samples(COMMAND | dict(round_updates=20)))

    assert len(samples) == 20 and {int(code) for each in samples for code in each.action} == set(world.truth)
    for sample in samples:
        assert (sample.record["half"] == sample.action / 2 * (sample.action > 30)).all()
        assert seen(sample.inputs) == sample.action[:, None].tolist()
