"""Starts a config file or a project for the user. It does not import torch."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

from muster.core.system.errors import ConfigError
from muster.entry.terminal.output import new_file
from muster.entry.tools import templates
from muster.entry.tools.project import CONFIG, write_compose_files


def create(name: str, algorithm: str, with_env: bool, with_agents: bool = False) -> str:
    """Write `NAME.py`, and return what to tell the user."""
    start = _start_of(algorithm)
    path = Path(name.removesuffix(".py") + ".py").expanduser()
    if not path.name.removesuffix(".py").strip(". "):
        raise ConfigError(f"{name!r} does not name a file. Try: muster new my_experiment")
    with new_file(path, (".py",)) as draft:
        if _hides_a_module(path.stem):
            raise ConfigError(f"{path.name} would hide the Python module of that name. Try my_{path.stem}.")
        draft.write_text(_config_text(algorithm, _env_text(start, with_agents) if with_env else ""), "utf-8")
    file, run = _quoted(path), _quoted(Path("runs", path.stem))
    code = f" --config {file}" if with_env else ""
    return f"Wrote {path}. Next:\n  muster check {file}\n  muster run {file} --dir {run}\n  muster eval {run}{code}"


def create_project(name: str, algorithm: str, with_agents: bool) -> str:
    """Write the folder `NAME`, in which `docker compose up` trains an env of the user's. Return what to tell them."""
    env_text, path = _env_text(_start_of(algorithm), with_agents), Path(name).expanduser()
    if path.is_dir():
        raise ConfigError(f"The folder {path} exists already. Give a new name, and then move your files in.")
    in_image_name = re.sub(r"[^a-z0-9_-]", "", path.name.lower()).lstrip("_-")  # as Compose shortens it
    if not re.fullmatch(r"[a-z0-9]+((__?|-+)[a-z0-9]+)*-*", in_image_name):
        raise ConfigError(f"{name!r} cannot name a project, as Docker could name no image after it. Try my_project.")
    with new_file(path, None) as draft:
        (draft / "my_env.py").write_text(env_text.strip() + "\n", "utf-8")
        (draft / CONFIG).write_text(_config_text(algorithm, "\nfrom my_env import MyEnv\n", path.name[:100]), "utf-8")
        write_compose_files(draft)
    return (
        f"Wrote {path}. Your env goes into my_env.py, and its packages into requirements.txt. Next:\n"
        f"  cd {_quoted(path)}\n  docker compose up\nOr, without Docker: muster run {CONFIG}"
    )


def _start_of(algorithm: str) -> templates.Start:
    if key := {"bc": "demonstrations", "iql": "experience"}.get(algorithm):
        raise ConfigError(
            f"--algorithm: {algorithm!r} learns from an earlier run, and needs no template. Write "
            f"config = dict(policy=dict(type={algorithm!r}, {key}='runs/first'), stop=dict(updates=20_000))"
        )
    if algorithm not in templates.STARTS:
        raise ConfigError(f"--algorithm: {algorithm!r} is not one of {', '.join(templates.STARTS)}.")
    return templates.STARTS[algorithm]


def _env_text(start: templates.Start, with_agents: bool) -> str:
    actions = templates.CONTINUOUS if start.is_continuous else templates.DISCRETE
    return (templates.AGENTS_DEFINITIONS if with_agents else templates.OWN_DEFINITIONS).format(**actions)


def _config_text(algorithm: str, definitions: str, name: str | None = None) -> str:
    """Return a config for the `MyEnv` that the definitions give, or without any for a Gymnasium env."""
    start = templates.STARTS[algorithm]
    return templates.CONFIG.format(
        definitions=definitions,
        name="" if name is None else f"    name={name!r},\n",
        env=templates.OWN_ENV if definitions else templates.GYMNASIUM_ENV.format(env_id=start.env_id),
        algorithm=algorithm,
        lines=textwrap.indent(start.lines, " " * 8),
        eval_return=templates.OWN_EVAL_RETURN if definitions else start.eval_return,
        env_steps=start.env_steps,
        system=start.system,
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
