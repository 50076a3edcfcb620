import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from muster.policy.learning.maths import (
    double_q_value,
    expand_value,
    explained_variance,
    generalized_advantages,
    project,
    squash_value,
    v_trace,
    window_returns,
)
from muster.policy.observations.normalizers import Normalizer

number = st.floats(-10, 10)
unit = st.floats(0, 1)
ends = st.sampled_from(["goes on", "goes on", "terminated", "truncated or cut"])


@given(st.lists(st.tuples(number, number, number, ends), min_size=1, max_size=20), unit, unit)
def test_advantages_match_the_papers_sum(steps, gamma, gae_lambda):
    expected = []
    for start in range(len(steps)):
        total = 0.0
        for k, (reward, value, next_value, end) in enumerate(steps[start:]):
            total += (gamma * gae_lambda) ** k * (reward + (0 if end == "terminated" else gamma * next_value) - value)
            if end != "goes on":
                break
        expected.append(total)
    *numbers, end = zip(*steps, strict=True)

    advantages = generalized_advantages(
        *torch.tensor(numbers, dtype=torch.float64),
        terminated=torch.tensor([each == "terminated" for each in end]),
        continues=torch.tensor([each == "goes on" for each in end]),
        gamma=gamma,
        gae_lambda=gae_lambda,
    )

    assert advantages.tolist() == pytest.approx(expected, abs=1e-9)


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"\(3,\), \(3, 1\)"):
        explained_variance(torch.zeros(3), torch.zeros(3, 1))


def test_explained_variance_is_one_for_a_perfect_fit_and_zero_for_a_constant():
    target = torch.tensor([1.0, 2.0, 6.0])
    assert explained_variance(target, target) == 1
    assert explained_variance(torch.full((3,), 5.0), target) == pytest.approx(0, abs=1e-6)
    assert explained_variance(target, torch.ones(3)) == 0


@given(st.lists(st.lists(number, min_size=1, max_size=9), min_size=1, max_size=6), st.sampled_from([0, 1e6]))
def test_statistics_merged_in_pieces_match_those_of_the_whole(pieces, offset):
    normalizer = Normalizer()
    for piece in pieces:
        normalizer.update(torch.tensor(piece, dtype=torch.float64) + offset)
    whole = np.concatenate(pieces) + offset

    assert normalizer.count == len(whole)
    assert normalizer.mean.item() == pytest.approx(whole.mean(), abs=1e-7)
    assert normalizer.variance.item() == pytest.approx(whole.var(), abs=1e-7)


@given(st.lists(st.tuples(st.floats(0, 3), number, number, number, ends), min_size=1, max_size=12), unit, unit, unit)
def test_v_trace_matches_the_papers_sum(steps, gamma, trace_lambda, trace_clip):
    def target(start):
        total, product = steps[start][2], 1.0
        for k, (ratio, reward, value, next_value, end) in enumerate(steps[start:]):
            delta = reward + (0 if end == "terminated" else gamma * next_value) - value
            total += gamma**k * product * min(ratio, 1.5) * delta
            product *= trace_lambda * min(ratio, trace_clip)
            if end != "goes on":
                break
        return total

    steps = [*steps[:-1], (*steps[-1][:4], "truncated or cut")]
    steps = [(*step[:3], steps[t + 1][2], step[4]) if step[4] == "goes on" else step for t, step in enumerate(steps)]
    expected = [
        min(ratio, 1.5)
        * (reward + gamma * (target(t + 1) if end == "goes on" else after * (end != "terminated")) - value)
        for t, (ratio, reward, value, after, end) in enumerate(steps)
    ]
    *numbers, end = zip(*steps, strict=True)

    targets, advantages = v_trace(
        *torch.tensor(numbers, dtype=torch.float64),
        terminated=torch.tensor([each == "terminated" for each in end]),
        continues=torch.tensor([each == "goes on" for each in end]),
        gamma=gamma,
        trace_lambda=trace_lambda,
        rho_clip=1.5,
        trace_clip=trace_clip,
    )

    assert targets.tolist() == pytest.approx([target(t) for t in range(len(steps))], abs=1e-9)
    assert advantages.tolist() == pytest.approx(expected, abs=1e-9)


def test_a_q_target_uses_the_best_legal_action():
    next_q = torch.tensor([[100.0, -1.0]])
    assert 0.9 * double_q_value(next_q, next_q, torch.tensor([[False, True]])).item() == pytest.approx(-0.9)
    assert double_q_value(-next_q, next_q, None) == -1


@given(st.floats(-1e5, 1e5, width=32))
def test_expanding_a_value_undoes_squashing_it(value):
    assert expand_value(squash_value(torch.tensor(value))).item() == pytest.approx(value, rel=1e-5, abs=1e-6)


@given(st.lists(st.tuples(number | st.integers(-6, 6), st.floats(1e-3, 1)), min_size=2, max_size=12))
def test_the_categorical_projection_matches_the_papers_sum(pairs):
    """Equation 7 of Bellemare et al. 2017: each atom gets what lies within a bin's width of it, by how near."""
    values, weights = np.array(pairs, np.float64).T
    weights /= weights.sum()
    atoms, width = np.linspace(-5, 5, len(pairs), retstep=True)
    expected = [
        sum(
            max(0, 1 - abs(min(max(value, -5), 5) - atom) / width) * p for value, p in zip(values, weights, strict=True)
        )
        for atom in atoms
    ]
    found = project(torch.tensor(values)[None], torch.tensor(weights)[None], -5, 5)[0].numpy()
    assert found == pytest.approx(expected, abs=1e-9)
    assert found @ atoms == pytest.approx(weights @ values.clip(-5, 5), abs=1e-9)


def test_a_value_that_is_nan_stays_so_in_the_projection():
    assert project(torch.tensor([[torch.nan, 0]]), torch.tensor([[0.5, 0.5]]), -5, 5).isnan().any()


def test_a_window_that_breaks_off_goes_on_at_its_rate_unless_it_is_short():
    is_step = np.arange(300)[:, None] < [8, 8, 2]
    returns = window_returns(np.ones((300, 3)), is_step, np.array([[True, False, False]]), gamma=0.9)
    assert returns == pytest.approx([10 * (1 - 0.9**8), 10, 1.9])
