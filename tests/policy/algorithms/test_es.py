import itertools

import numpy as np
import pytest
import torch

from muster.core.data.outcomes import Outcomes
from muster.policy.algorithms.es import estimate_gradient
from muster.policy.learning.maths import centred_ranks
from muster.policy.runtime.snapshot import Snapshot
from tests.support.envs import Counter
from tests.support.runs import metrics
from tests.support.turns import Turns

NOISES = torch.tensor([[1.0, 0.0], [0.0, 1.0]])


@pytest.mark.parametrize("elite_share", [0.5, 1])
def test_equal_returns_give_no_gradient_and_an_outliers_size_does_not_matter(elite_share):
    def gradient(last):
        return estimate_gradient(torch.tensor([[1.0, 1.0], [1.0, last]]), NOISES, elite_share).tolist()

    assert gradient(1.0) == [0, 0]
    assert gradient(1e9) == gradient(1.5)
    assert gradient(1e9)[0] == 0 > gradient(1e9)[1]


def test_ties_share_a_rank():
    assert centred_ranks(torch.tensor([1, 1e9, 1, 1])).tolist() == pytest.approx([-1 / 6, 1 / 2, -1 / 6, -1 / 6])


def test_outcomes_join_alike_in_any_order():
    parts = [
        Outcomes(np.array(numbers), np.array(numbers) // 2, np.array(numbers) * 1.5, [])
        for numbers in ([3, 0], [1], [2])
    ]
    joined = {Outcomes.join(order).to_bytes() for order in itertools.permutations(parts)}
    assert [Outcomes.from_bytes(data).total_reward.tolist() for data in joined] == [[0, 1.5, 3, 4.5]]


def test_only_returns_and_statistics_travel_and_a_lost_share_is_played_again(tmp_path):
    config = dict(
        env=dict(factory=Counter, kwargs=dict(lengths=(500,))),
        policy=dict(
            type="es",
            preprocess=[dict(type="normalize")],
            collect=dict(population=8, max_episode_steps=50),
            eval=dict(episodes=1),
        ),
        stop=dict(env_steps=1000),
        system=dict(collectors=2, envs_per_collector=2),
    )
    with Turns(config, tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 1 and turns.workers["collector-1"].holding)
        assert max(path.stat().st_size for path in (tmp_path / "run" / "fragments").iterdir()) < 1500
        turns.replace("collector-1")
        status = turns.run()

    statistics = Snapshot.read(tmp_path / "run").state["observation_normalizer"]
    assert (status.env_steps, status.episodes, status.updates, status.best_eval_return) == (1200, 24, 2, 500)
    assert (statistics["parts.0.count"], statistics["parts.0.mean"][2]) == (1200, pytest.approx(24.5))
    assert [row["episode_return"] for row in metrics(tmp_path / "run", "learn")] == [50, 50, 50]


def test_training_episodes_are_cut_at_their_scheduled_length(tmp_path):
    collect = dict(population=2, max_episode_steps=dict(start=10, end=30, env_steps=40))
    config = dict(
        env=dict(factory=Counter, kwargs=dict(lengths=(500,))),
        policy=dict(type="es", collect=collect, eval=dict(every_steps=None)),
        stop=dict(env_steps=100),
    )
    with Turns(config, tmp_path / "run") as turns:
        turns.run()
    assert [row["episode_length"] for row in metrics(tmp_path / "run", "learn") if "episode_length" in row] == [
        10,
        20,
        30,
    ]
