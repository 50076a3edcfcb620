"""Tells the user which of Muster's extras a feature needs."""

from importlib.util import find_spec

from muster.core.system.errors import ConfigError


def extra_advice(extra: str) -> str:
    return f"Install Muster's extra for it, from Muster's folder: pip install '.[{extra}]'"


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ConfigError(f"This needs {', '.join(missing)}. {extra_advice(extra)}")
