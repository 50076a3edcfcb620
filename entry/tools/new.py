"""Starts a config file for the user. It does not import torch."""

import os
import shlex
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

from muster.core.system.errors import ConfigError
from muster.entry.terminal.output import new_file
from muster.entry.tools import templates


def create(name: str, algorithm: str, with_env: bool, with_agents: bool = False) -> str:
    """Write `NAME.py`, and return what to tell the user."""
    if key := {"bc": "demonstrations", "iql": "experience"}.get(algorithm):
        raise ConfigError(
            f"--algorithm: {algorithm!r} learns from an earlier run, and needs no template. Write "
            f"config = dict(policy=dict(type={algorithm!r}, {key}='runs/first'), stop=dict(updates=20_000))"
        )
    if algorithm not in templates.STARTS:
        raise ConfigError(f"--algorithm: {algorithm!r} is not one of {', '.join(templates.STARTS)}.")
    path = Path(name.removesuffix(".py") + ".py").expanduser()
    if not path.name.removesuffix(".py").strip(". "):
        raise ConfigError(f"{name!r} does not name a file. Try: muster new my_experiment")
    with new_file(path, (".py",)) as draft:
        if _hides_a_module(path.stem):
            raise ConfigError(f"{path.name} would hide the Python module of that name. Try my_{path.stem}.")
        draft.write_text(_config_text(algorithm, with_env, with_agents), "utf-8")
    file, run = _quoted(path), _quoted(Path("runs", path.stem))
    code = f" --config {file}" if with_env else ""
    return f"Wrote {path}. Next:\n  muster check {file}\n  muster run {file} --dir {run}\n  muster eval {run}{code}"


def _config_text(algorithm: str, with_env: bool, with_agents: bool) -> str:
    start = templates.STARTS[algorithm]
    actions = templates.CONTINUOUS if start.is_continuous else templates.DISCRETE
    definitions = templates.AGENTS_DEFINITIONS if with_agents else templates.OWN_DEFINITIONS
    return templates.CONFIG.format(
        definitions=definitions.format(**actions) if with_env else "",
        env=templates.OWN_ENV if with_env else templates.GYMNASIUM_ENV.format(env_id=start.env_id),
        algorithm=algorithm,
        lines=textwrap.indent(start.lines, " " * 8),
        eval_return=templates.OWN_EVAL_RETURN if with_env else start.eval_return,
        env_steps=start.env_steps,
    )


def _hides_a_module(name: str) -> bool:
    """Return whether a config of this name would hide a module. Python's own `test` package is never imported."""
    if not name.isidentifier() or name == "test":
        return False
    if name in sys.modules:
        return True
    spec = find_spec(name)
    return spec is not None and spec.origin is not None


def _quoted(path: Path) -> str:
    """Quote a path as one argument of a command, which cannot be taken for an option."""
    text = f".{os.sep}{path}" if str(path).startswith("-") else str(path)
    return subprocess.list2cmdline([text]) if sys.platform == "win32" else shlex.quote(text)
