"""The versions of Muster and of the packages that are installed beside it."""

import hashlib
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

DISTRIBUTION = "muster-rl"
ROOT = Path(__file__).parents[2]
PACKAGES = ("collector", "commander", "coordinator", "core", "entry", "learner", "policy", "worker")

_ALWAYS_USED = {"gymnasium", "numpy", "torch"}


@cache
def muster_version() -> str:
    """Return Muster's release with a digest of its source, as in 0.1.0+3fa2b1c4. That tells two checkouts apart."""
    digest = hashlib.sha256()
    for package in PACKAGES:
        for path in sorted((ROOT / package).rglob("[!.]*.py"), key=Path.as_posix):
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return f"{metadata.version(DISTRIBUTION)}+{digest.hexdigest()[:8]}"


@cache
def version_of(package: str) -> str | None:
    """Return a package's version, or None if it is not installed."""
    return next((found.version for found in metadata.distributions(name=package)), None)


@cache
def installed() -> dict[str, str]:
    """Return the version of every installed package. Of two copies, that is the one which Python imports."""
    found: dict[str, str] = {}
    for fields in (distribution.metadata for distribution in metadata.distributions()):
        if "Name" in fields:  # pip may leave a package half removed
            found.setdefault(fields["Name"], fields["Version"])
    return dict(sorted(found.items(), key=lambda item: item[0].lower()))


def packages_of(modules: Iterable[str]) -> list[str]:
    """Return the installed packages that provide these top-level modules, and those that every run uses."""
    wanted = {name for name in modules if name[:1].isalpha()} - sys.stdlib_module_names - {"muster", "easydict"}
    return sorted({package for module in wanted | _ALWAYS_USED for package in providers_of(module)})


def providers_of(module: str) -> list[str]:
    """Return the installed packages that provide a top-level module."""
    namesakes = [package.name for package in metadata.distributions(name=module)]
    return namesakes[:1] or _providers().get(module, [])  # which reads every package's list of files


_providers = cache(metadata.packages_distributions)
