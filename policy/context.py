"""The context of a learn mode: what it can ask of its run, besides each lesson's batch."""

from collections.abc import Callable
from typing import Any

from muster.core.data.archive import Array
from muster.core.data.fragment import Fragment
from muster.core.protocol.messages import Command, Price
from muster.core.system.errors import MusterError


class Context:
    """What learn mode can ask of its run, as `state.context`. Each learner makes its own, and none is saved.

    This base class is the context outside a run, which has no env and no dataset.
    """

    def __init__(self) -> None:
        self.checks: list[Callable[[Fragment], None]] = []
        """Functions that check a lesson's steps as the env gave them, before learn mode gets the batch."""
        self.replays: list[Any] = []
        """The replays to fill with `policy.experience` before the first update. Each `Replay` adds itself."""
        self.info_keys: list[str] = []
        """The run's `env.info_keys`."""
        self.initial_type: Any = None
        """While version 0 is made from `policy.init_from`: the `policy.type` that trained it."""
        self.updates_left: int | None = None
        """What is left of `stop.updates` as the current lesson begins."""
        self.prices: dict[str, Price] = {}
        """What the current lesson charges for each key of `policy.constraints`."""

    def __deepcopy__(self, memo: Any) -> "Context":
        """Return this same context, since a copy of the shared state belongs to the same run."""
        return self

    def updates_due(self, command: Command) -> int:
        """Return the command's `round_updates`, or fewer if `stop.updates` has fewer left."""
        due = int(command["round_updates"])
        return due if self.updates_left is None else min(due, self.updates_left)

    def dataset(self, name: str, key: str = "policy.demonstrations") -> Fragment:
        """Read a run folder or a dataset, an episode to a piece, preprocessed and rewarded as a batch is.

        Ask for it first in `__init__`, so that `normalize` counts it and a resume can check it. Errors name `key`.
        """
        raise MusterError(f"{key}: only a run's learner reads datasets.")

    def env_function(self, name: str) -> Any:
        """Return a method of the env or of a wrapper, or None. The first call builds an env, which never steps."""

    def changing_control(self, compute: Callable[[], Array]) -> str | None:
        """Return a control that varies during the run and changes what `compute` gets from env functions, if any."""

    def initial_snapshot(self) -> Any:
        """Return the `Snapshot` that `policy.init_from` names, read anew from its file. None without that key."""

    def treatment(self, part: str) -> tuple[bool, bool]:
        """Return whether preprocessing changes an observation part before it is stored, and if it is normalized."""
        return False, False
