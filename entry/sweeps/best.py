"""Writes a sweep's winner as a config file."""

import ast
import keyword
import re
from contextlib import suppress
from typing import Any

from muster.core.config.code import Json, restore_code, strip_code
from muster.core.config.source import ConfigSource
from muster.core.system.errors import ConfigError
from muster.entry.sweeps.space import Space
from muster.entry.terminal.display import Display

_WIDTH = 100


def best_config(source: ConfigSource, space: Space, params: Json, verdict: str, display: Display) -> str:
    """Return the text of `best.py`: the whole config if it is plain values, or else changes to the config's file."""
    values = space.values(params)
    config = source.changed(values).load().config
    del config["sweep"]
    if source.path is None or _is_plain(config, source):
        modules: set[str] = set()
        text = f"config = {_source_of(config, modules)}"
        if imports := "".join(f"import {module}\n" for module in sorted(modules - {""})):
            text = f"{imports}\n{text}"
        if "" in modules:
            display.say("The config has no file, and code that cannot be imported. In best.py, fill in each `...`.")
    else:
        drifted = _drifted(config, ConfigSource(source.path, changes=source.changes | values).load().config)
        changes = {key: repr(value) for key, value in (source.changes | drifted).items() if not key.startswith("sweep")}
        for key, value in values.items():
            changes[key] = (
                repr(value) if _is_literal(value) else f"derive(BASE)['sweep']['space'][{key!r}][{params[key]}]"
            )
        lines = "".join(f"    {key!r}: {value},\n" for key, value in (changes | {"sweep": "None"}).items())
        text = f"from muster.entry import derive\n\nBASE = {str(source.path)!r}\n\nconfig = derive(BASE, {{\n{lines}}})"
    return f"# {' '.join(verdict.split())}\n\n{text}\n"


def _drifted(trained: Json, in_file: Json, at: str = "") -> Json:
    """Return the plain values, by dotted key, that the file no longer gives: it may take them from other files."""
    found: Json = {}
    for key, value in trained.items():
        if isinstance(value, dict) and isinstance(in_file.get(key), dict):
            found |= _drifted(value, in_file[key], f"{at}{key}.")
        elif _is_literal(value) and repr(value) != repr(in_file.get(key)):
            found[f"{at}{key}"] = value
    return found


def _is_plain(config: Json, source: ConfigSource) -> bool:
    """Return whether the config holds no code, and its file imports nothing that could register its env."""
    imports = re.findall(r"(?m)^\s*(?:import|from) (\w+)", source.path.read_text("latin-1")) if source.path else []
    with suppress(ConfigError):
        restore_code(strip_code(config), None)
        return set(imports) <= {"easydict"}
    return False


def _is_literal(value: Any) -> bool:
    with suppress(SyntaxError, ValueError):
        return bool(ast.literal_eval(repr(value)) == value)
    return False


def _source_of(value: Any, modules: set[str], indent: str = "") -> str:
    """Return Python source for a value. Add the modules that it needs to `modules`, and "" if a part is left out."""
    if isinstance(value, dict) and all(str(key).isidentifier() and not keyword.iskeyword(key) for key in value):
        items = [f"{key}={_source_of(item, modules, indent + '    ')}" for key, item in value.items()]
        line = f"dict({', '.join(items)})"
        if indent and len(line) + len(indent) < _WIDTH and "\n" not in line:
            return line
        return "dict(\n" + "".join(f"{indent}    {item},\n" for item in items) + f"{indent})"
    if isinstance(value, list):
        return f"[{', '.join(_source_of(item, modules, indent) for item in value)}]"
    if _is_literal(value):
        return repr(value)
    module, name = getattr(value, "__module__", "__"), getattr(value, "__qualname__", "<")
    is_importable = not module.startswith("__") and "<" not in name
    modules.add(module if is_importable else "")
    return f"{module}.{name}" if is_importable else "..."
