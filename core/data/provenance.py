"""What each snapshot says of its making."""

import platform
from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, Field

from muster.core.system.versions import muster_version, version_of


class Provenance(BaseModel):
    """The versions and the code that a run has. Two runs that repeat each other have the same."""

    muster: str
    python: str
    packages: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], str]
    """The versions of torch, NumPy, Gymnasium, the env's package, and the packages that the user's code imports."""
    code: str | None
    """The SHA-256 of the user's code."""

    @classmethod
    def here(cls, packages: Iterable[str], code: str | None) -> "Provenance":
        """Describe this machine, with those of these packages that it has."""
        versions = {name: version_of(name) for name in packages}
        found = {name: version for name, version in versions.items() if version is not None}
        return cls(muster=muster_version(), python=platform.python_version(), packages=found, code=code)
