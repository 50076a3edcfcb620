"""The one way from an older stored format to today's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from muster.core.system.errors import DamagedFile, MusterError

Tree = dict[str, Any]


@dataclass(frozen=True)
class Versioned:
    kind: str
    version: int
    upgrades: Mapping[int, Callable[[Tree], Tree]] = field(default_factory=dict)
    """For each older version, what turns its contents into those of the next."""

    def check(self, found: object, name: object) -> int:
        """Refuse a version that cannot be read. `name` says in an error which file this is."""
        if isinstance(found, int) and found > self.version:
            raise MusterError(
                f"{name} was written by a newer Muster: it has {self.kind} format {found}, and this Muster reads "
                f"up to {self.version}. Upgrade Muster."
            )
        if not isinstance(found, int) or found not in (self.version, *self.upgrades):
            raise DamagedFile(f"{name} claims {self.kind} format {found!r:.40}, which no Muster has written.")
        return found

    def upgrade(self, tree: Tree, found: object, name: object) -> Tree:
        for version in range(self.check(found, name), self.version):
            tree = self.upgrades[version](tree)
        return tree
