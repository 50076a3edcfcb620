"""Writes docs/settings.md from the settings classes and their fields' docstrings: python docs/generate_settings.py"""

import ast
import inspect
import re
import textwrap
import typing
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from muster.core.config.combinations import Unfit
from muster.core.config.schedule import Schedule
from muster.core.config.section import Section
from muster.core.config.settings import Settings
from muster.core.config.stored import may_change
from muster.policy.runtime.configured import BUILT_IN
from muster.policy.settings import PolicySettings

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """# Settings

Every key of a config, with its default. [Configs](configs.md) says how to write one. A key marked ~ takes a
number or a schedule. Those, and keys marked \\*, may change on a resume.
`python docs/generate_settings.py` writes this page from the source.
"""
REFUSED = """
## Combinations that are refused

`muster check` refuses these too, but for the row of `--serial`, which it does not use.

| This | Cannot go with | Why |
|---|---|---|
"""


def docstring(section: type[Section], field: str) -> str:
    """That of the nearest class that has one for the field."""
    for base in (base for base in section.__mro__ if issubclass(base, Section)):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        for line, after in pairwise(definition.body):
            if isinstance(line, ast.AnnAssign) and line.target.id == field and isinstance(after, ast.Expr):
                return after.value.value
    return ""


def rows(
    section: type[Section], at: str, given: Section | None = None, skip: tuple[str, ...] = (), may_all: bool = False
) -> Iterator[str]:
    for name, field in section.model_fields.items():
        if name in skip:
            continue
        default = getattr(given, name) if given else field.get_default(call_default_factory=True)
        kinds = (field.annotation, *typing.get_args(field.annotation))
        inner = next(
            (k for k in kinds if isinstance(k, type(Section)) and issubclass(k, Section) and k is not Schedule), None
        )
        may = may_all or may_change(section, name)
        if inner is None or not (field.is_required() or isinstance(default, Section)):
            choices = [repr(kind) for kind in kinds if isinstance(kind, str)]
            meaning = f"{docstring(section, name)} {' or '.join(f'`{choice}`' for choice in choices)}".strip()
            value = "fitted" if "it is fitted" in meaning else shown(default, field)
            mark = " ~" if Schedule in kinds else " \\*" if may else ""
            yield f"| `{at}{name}`{mark} | {value} | {meaning} |"
        if inner is not None and not isinstance(default, list):
            yield from rows(inner, f"{at}{name}.", default if isinstance(default, Section) else None, may_all=may)


def shown(default: object, field: typing.Any) -> str:
    if isinstance(default, Schedule):
        is_constant = default.start == default.end
        return f"`{default.start}`" if is_constant else f"{default.start} to {default.end} over {default.env_steps:,}"
    return "required" if field.is_required() else f"`{default!r}`"


def page() -> str:
    tables = {"The run": rows(Settings, "", skip=("policy",)), "Every policy": rows(PolicySettings, "policy.")}
    for name, policy in BUILT_IN.items():
        tables[f"`{name}`"] = rows(policy.settings, "policy.", skip=tuple(PolicySettings.model_fields))
    header = "| Key | Default | Meaning |\n|---|---|---|\n"
    sections = "".join(f"\n## {title}\n\n{header}" + "\n".join(body) + "\n" for title, body in tables.items())
    return INTRODUCTION + sections + REFUSED + "".join(f"| {' | '.join(map(as_code, row.value))} |\n" for row in Unfit)


def as_code(text: str) -> str:
    return re.sub(r"--\w+|\b\w+([._]\w+)+(='\w+')?", r"`\g<0>`", text)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
