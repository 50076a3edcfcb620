"""Notices a policy that raises its return by ending its episodes sooner, which negative rewards pay it to do."""

from muster.commander.ledger import Ledger, OpenBatch, Stretch

_LEAST_EPISODES = 20
_SHORTER = 0.6


def watch(ledger: Ledger, batch: OpenBatch) -> str | None:
    """Add a batch's episodes to the latest stretch. Once that is full, return a warning if it shows the pattern."""
    latest = ledger.latest_stretch
    returns, episodes = batch.tallies.get("episode_return", (0.0, 0))
    latest.episodes += episodes
    latest.returns += returns
    latest.steps += batch.tallies.get("episode_length", (0.0, 0))[0]
    if latest.episodes < max(_LEAST_EPISODES, ledger.episodes / 5):  # ever longer, so that noise does not add up
        return None
    ledger.latest_stretch, longest = Stretch(), ledger.longest_stretch
    if longest is None or latest.mean_length > longest.mean_length:
        ledger.longest_stretch = latest
    elif longest.mean_return < latest.mean_return < 0 and latest.mean_length < _SHORTER * longest.mean_length:
        return (
            f"The return has risen from {longest.mean_return:.3g} to {latest.mean_return:.3g} while episodes have "
            f"shrunk from {longest.mean_length:,.0f} steps to {latest.mean_length:,.0f}. Rewards are negative, so "
            "ending early pays. That is fine if an end is the goal. If it is a trip or a crash, give it a penalty "
            "(env.failure_reward for a failed step), or add a constant that makes each step's reward positive."
        )
    return None
