"""Writes docs/settings.md from the settings classes and their fields' docstrings: python docs/generate_settings.py"""

import ast
import inspect
import re
import textwrap
import typing
from collections import Counter, defaultdict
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
number or a schedule. Keys marked ~ or \\* may change on a resume. An algorithm takes the keys of each section that
names it. Where a key has several defaults, the first is for the algorithms that the others do not name.
`muster check` prints every key of one config. This page is generated from the source.
"""
REFUSED = """
## Combinations that are refused

| This | Cannot go with | Why |
|---|---|---|
"""
REPLAY = ("dqn", "sac", "td3", "efficient_sac", "efficient_dqn", "iql")
FAMILIES = {
    "Every algorithm but `es`": set(BUILT_IN) - {"es"},
    "With a replay: " + ", ".join(f"`{name}`" for name in REPLAY): set(REPLAY),
}
SEVERAL = "Keys of several algorithms"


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
) -> Iterator[tuple[str, str, str]]:
    """Yield the key, the default and the meaning of each setting."""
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
            yield f"`{at}{name}`{mark}", value, meaning
        if inner is not None and not isinstance(default, list):
            yield from rows(inner, f"{at}{name}.", default if isinstance(default, Section) else None, may_all=may)


def shown(default: object, field: typing.Any) -> str:
    if isinstance(default, Schedule):
        is_constant = default.start == default.end
        return f"`{default.start}`" if is_constant else f"{default.start} to {default.end} over {default.env_steps:,}"
    return "required" if field.is_required() else f"`{default!r}`"


def common_rows() -> list[tuple[str, ...]]:
    """Return the rows of the keys that every policy has, with the defaults that some algorithms change."""
    defaults = defaultdict(dict)
    for name, policy in BUILT_IN.items():
        for key, default, _ in rows(policy.settings, "policy."):
            defaults[key][name] = default
    return [(key, with_exceptions(defaults[key]), meaning) for key, _, meaning in rows(PolicySettings, "policy.")]


def algorithm_tables() -> dict[str, list[tuple[str, ...]]]:
    """Return rows by section. A key that means the same in several algorithms gets one row."""
    defaults = defaultdict(dict)
    for name, policy in BUILT_IN.items():
        for key, default, meaning in rows(policy.settings, "policy.", skip=tuple(PolicySettings.model_fields)):
            defaults[key, meaning][name] = default
    families = FAMILIES | {f"`{name}`": {name} for name in BUILT_IN}
    tables = {title: [] for title in [*FAMILIES, SEVERAL, *families]}
    for (key, meaning), by_algorithm in defaults.items():
        title = next((title for title, members in families.items() if members == set(by_algorithm)), SEVERAL)
        taken_by = [listed(list(by_algorithm))] if title == SEVERAL else []
        tables[title].append((key, with_exceptions(by_algorithm), meaning, *taken_by))
    tables[SEVERAL].sort()
    return tables


def listed(names: list[str]) -> str:
    others = [name for name in BUILT_IN if name not in names]
    if 0 < len(others) < 4:
        return f"All but {listed(others)}"
    return ", ".join(f"`{name}`" for name in names) if others else "All"


def with_exceptions(defaults: dict[str, str]) -> str:
    """Return the commonest default, and then each other one with the algorithms that have it."""
    usual, *others = [default for default, _ in Counter(defaults.values()).most_common()]
    exceptions = [f"{other} for {listed([name for name in defaults if defaults[name] == other])}" for other in others]
    return "; ".join([usual, *exceptions])


def table(title: str, body: list[tuple[str, ...]]) -> str:
    header = ["Key", "Default", "Meaning", "Algorithms"][: len(body[0])]
    lines = [f"| {' | '.join(row)} |\n" for row in [header, *body]]
    return f"\n## {title}\n\n{lines[0]}{'|---' * len(header)}|\n" + "".join(lines[1:])


def page() -> str:
    tables = {
        "The run": list(rows(Settings, "", skip=("policy",))),
        "Every policy": common_rows(),
    } | algorithm_tables()
    sections = "".join(table(title, body) for title, body in tables.items() if body)
    return INTRODUCTION + sections + REFUSED + "".join(f"| {' | '.join(map(as_code, row.value))} |\n" for row in Unfit)


def as_code(text: str) -> str:
    return re.sub(r"--\w+|\b\w+([._]\w+)+(='\w+')?", r"`\g<0>`", text)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
