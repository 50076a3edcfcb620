"""How the steps of an env with several agents travel: from the env to its collector, and on to the learner."""

from dataclasses import dataclass

from muster.core.data.archive import Format
from muster.core.data.fragment import Fragment

FLAGS, REWARD = "$flags", "$reward"
"""Besides its observation's parts, each group has these two arrays in an env's answer."""

ACTS, FIRST, CLOSES, TERMINATED, TRUNCATED = (1 << bit for bit in range(5))
"""An agent's flags: it is to act, its life begins, its last action's step is complete, and its life ends."""

_FORMAT = Format("group fragments", 1)


def part_name(group: str, part: str) -> str:
    return f"{group}/{part}"


@dataclass(frozen=True)
class GroupFragments:
    """What some env steps gave each group. In a game of turns, that may be nothing yet."""

    steps: int
    """Of the env."""
    groups: dict[str, Fragment]

    @property
    def agent_steps(self) -> int:
        return sum(fragment.steps for fragment in self.groups.values())

    def to_bytes(self) -> bytes:
        groups = {name: own.to_tree() for name, own in self.groups.items()}
        return _FORMAT.dump({"steps": self.steps, "groups": groups})

    @classmethod
    def from_bytes(cls, data: bytes, name: object = "the fragments") -> "GroupFragments":
        tree = _FORMAT.load(data, name)
        return cls(tree["steps"], {group: Fragment.from_tree(own) for group, own in tree["groups"].items()})
