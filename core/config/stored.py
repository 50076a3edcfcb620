"""Reads a stored config through today's settings, without importing any code that it names."""

from typing import Any

from muster.core.config.code import Json, strip_code
from muster.core.config.schedule import Schedule
from muster.core.config.section import Affects, Section, section_of


def as_dict(value: Any) -> Any:
    """Convert settings to a config's own form. Unlike pydantic's dump, this leaves the user's objects as they are."""
    if isinstance(value, Schedule) and value.start == value.end:
        return value.start
    if isinstance(value, Section):
        return {name: as_dict(item) for name, item in value}
    return [as_dict(item) for item in value] if isinstance(value, list) else value


def with_defaults(section: type[Section], stored: Json) -> Json:
    """Return a stored config with the default for each key that did not exist when it was stored."""
    filled = dict(stored)
    for name, field in section.model_fields.items():
        inner = section_of(field)
        if name not in stored and not field.is_required():
            filled[name] = strip_code(as_dict(field.get_default(call_default_factory=True)))
        elif inner is not None and isinstance(stored.get(name), dict):
            filled[name] = with_defaults(inner, stored[name])
        elif inner is not None and isinstance(stored.get(name), list):
            filled[name] = [with_defaults(inner, item) if isinstance(item, dict) else item for item in stored[name]]
    return filled


def former_defaults(settings: Section, given: Json, stored: Json, at: str) -> Json:
    """Return the dotted keys that `given` omits, that were stored with the field's default, and that differ now.

    A league has defaults of its own, for example, which it did not have in every release.
    """
    found: Json = {}
    for name, value in settings:
        plain = as_dict(type(settings).model_fields[name].get_default(call_default_factory=True))
        if isinstance(value, Section) and not isinstance(value, Schedule):
            own = given.get(name)
            found |= former_defaults(
                value, own if isinstance(own, dict) else {}, stored.get(name) or {}, f"{at}.{name}"
            )
        elif name not in given and stored.get(name) == plain != as_dict(value):
            found[f"{at}.{name}"] = plain
    return found


def effect_of(section: type[Section], key: str, outer: Affects = Affects.STATE) -> Affects:
    """Return what a dotted key of this section affects. A schedule only ever affects the run's course."""
    name, _, rest = key.partition(".")
    if (field := section.model_fields.get(name)) is None:
        return outer
    inner = section_of(field)
    effect = next((tag for tag in field.metadata if isinstance(tag, Affects)), outer)
    if inner is Schedule:
        return Affects.COURSE
    return effect_of(inner, rest, effect) if inner else effect


def may_change(section: type[Section], key: str) -> bool:
    """Return whether a run may be resumed with another value for this dotted key."""
    return effect_of(section, key) in (Affects.LAYOUT, Affects.COURSE)
