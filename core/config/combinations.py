"""The one table of features that cannot be combined. The manual lists it, and `muster check` refuses each row."""

from enum import Enum

from muster.core.system.errors import ConfigError

_EXTERNAL, _VECTOR = "env.manager='external'", "env.manager='vector'"
_RETURNS = "a policy that learns from returns alone, as 'es' does"
_AGENTS = "several agents, a league or opponents"
_GAME = "a league or opponents"
_HINDSIGHT, _RECURRENT = "policy.learn.replay.hindsight", "policy.model.recurrent"


class Unfit(Enum):
    """Each row is a feature, what it cannot go with, and why."""

    EXTERNAL_ENV_KEYS = _EXTERNAL, "a key that builds an env", "The simulators build their own envs."
    EXTERNAL_DETERMINISTIC = _EXTERNAL, "system.deterministic", "Simulators join and answer when they like."
    EXTERNAL_RETURNS = _EXTERNAL, _RETURNS, "A simulator may leave in the middle of a member's episode."
    EXTERNAL_AGENTS = _EXTERNAL, _AGENTS, "The simulators' protocol has one agent."
    VECTOR_AGENTS = f"{_VECTOR} or 'envpool'", _AGENTS, "A row of a batched env has one agent."
    VECTOR_WRAPPERS = _VECTOR, "env.atari or env.discrete_actions", "Those wrap a single env."
    VECTOR_WIDER_THAN_BATCH = (
        _VECTOR,
        "more envs in a collector than policy.collect.steps, without a replay",
        "All rows step at once, so one call would overfill a batch. Raise the steps, or lower envs_per_collector.",
    )
    ENVPOOL_CODE = (
        "env.manager='envpool'",
        "a factory, wrappers, controls or discrete_actions",
        "Its envs are compiled: give a plain id.",
    )
    TIMEOUT_INLINE = "env.step_timeout_seconds", "a manager other than 'process'", "Only a process can be ended."
    RETURNS_SHAPED = _RETURNS, "reward_scale, reward_clip or ignore_termination", "Those act on steps."
    RETURNS_LEARNERS = _RETURNS, "system.learners over 1", "It has no minibatch to share."
    ES_SPACES = "policy.type='es'", "images, or Dict or Tuple actions", "It has a small dense network. Use 'ppo'."
    OFFLINE_EPISODES = (
        "a policy that learns from stored steps alone, as 'bc' and 'iql' do",
        "stop.episodes or env.controls",
        "It plays no training episodes. Use stop.updates and env.eval_controls.",
    )
    CONSTRAINTS_NO_STEPS = (
        "policy.constraints",
        "a policy that learns from no new steps, as 'es', 'bc' and 'iql' do",
        "The multipliers follow the costs of those steps. Use 'ppo', or one with a replay and policy.experience.",
    )
    CONSTRAINTS_GAME = "policy.constraints", _GAME, "A game's costs are not told apart by side."
    FAILURE_REWARD_GAME = "env.failure_reward", _GAME, "A failed step does not say which side caused it."
    SERIAL_LEARNERS = "--serial", "system.learners over 1", "Each needs a process. Leave out --serial."
    OWN_OPTIMIZER_LEARNERS = (
        "a torch optimizer in learn mode",
        "system.learners over 1",
        "Only muster.policy.Optimizer shares gradients.",
    )
    EXPERIENCE_NO_REPLAY = (
        "policy.experience",
        "an algorithm without a replay",
        "Use one that has, as 'sac', 'dqn' and 'iql' do, or clone the steps with 'bc' and policy.demonstrations.",
    )
    EXPERIENCE_CENTRAL_CRITIC = (
        "policy.experience",
        "policy.model.central_critic",
        "A run keeps its agents' observations, and not the env's state.",
    )
    IQL_RECURRENT = "policy.type='iql'", _RECURRENT, "With no new steps, the stored memories would go stale."
    DEMONSTRATIONS_AGENTS = (
        "policy.demonstrations",
        _AGENTS,
        "They are the steps of one agent. policy.experience takes several.",
    )
    DEMONSTRATIONS_RECURRENT = "policy.demonstrations in a replay", _RECURRENT, "They have no stored memories."
    HINDSIGHT_RECURRENT = _HINDSIGHT, _RECURRENT, "No memory is stored for a new goal."
    HINDSIGHT_CONTROL = (
        _HINDSIGHT,
        "a varying control that changes the env's compute_reward or compute_terminated",
        "A stored step does not say which value was in force.",
    )
    HINDSIGHT_PREPROCESS = (
        _HINDSIGHT,
        "preprocessing that changes or drops a goal, or normalizes only one",
        "A goal that was achieved has to be able to stand in for the desired one.",
    )

    def refuse_if(self, is_given: object, detail: str = "") -> None:
        """Raise the row's error. `detail` is a sentence that names the user's own keys or values."""
        if is_given:
            feature, other, reason = self.value
            raise ConfigError(f"{feature} cannot go with {other}. {detail} {reason}".replace("  ", " "))
