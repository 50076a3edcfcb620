"""The base of every settings class: strict about keys, lenient about how numbers are spelt."""

import difflib
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails, PydanticCustomError

from muster.core.system.errors import ConfigError

Count = Annotated[int, Field(ge=1, le=10**15)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Affects(Enum):
    """What a setting or a whole section affects, as in `Annotated[int, Affects.LAYOUT]`. The innermost tag holds."""

    LAYOUT = "where and how fast the run goes: it may change on a resume, even of a sweep"
    COURSE = "how the run goes on: it may change on a resume"
    STATE = "what the stored steps and state mean, as all untagged settings do: it may differ under `init_from`"
    ACTING = "what the stored weights compute: it has to be the same wherever they are used"


MAY_CHANGE = Affects.COURSE


class Section(BaseModel):
    """One dict of a config. A field's docstring is its entry in the config reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and cls.model_config["extra"] == "forbid":
            for key in given:
                if key not in cls.model_fields:
                    context = {"key": str(key), "hint": cls._hint(str(key))}
                    raise PydanticCustomError("unknown_key", "unknown key. {hint}", context)
        return given

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_text_for_numbers(cls, given: Any, validate: Any) -> Any:
        value = validate(given)
        _refuse_text(given, value)
        return value

    @classmethod
    def _keys(cls) -> Iterator[str]:
        for name, field in cls.model_fields.items():
            yield name
            if isinstance(field.default, Section):
                yield from (f"{name}.{key}" for key in field.default._keys())

    @classmethod
    def _hint(cls, key: str) -> str:
        paths = {path.rpartition(".")[2]: path for path in reversed(list(cls._keys()))}
        if close := difflib.get_close_matches(key, paths, n=1, cutoff=0.7):
            return f"Did you mean {paths[close[0]]!r}?"
        return f"The keys here are: {', '.join(cls.model_fields)}."


def _refuse_text(given: Any, value: Any) -> None:
    """Refuse a string or a bool where a number belongs, as pydantic would convert "8" and True."""
    if isinstance(given, str | bool) and type(value) in (int, float):
        raise ValueError(f"must be a number, such as {value}, not {given!r}")
    if isinstance(given, list | tuple) and isinstance(value, list | tuple):
        for pair in zip(given, value, strict=False):
            _refuse_text(*pair)
    elif isinstance(given, dict) and isinstance(value, dict):
        for key in given.keys() & value.keys():
            _refuse_text(given[key], value[key])


def section_of(field: FieldInfo) -> type[Section] | None:
    """Return the section class that a field holds (alone, as an option or in a list), or None."""
    kinds: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if type(kind) is type(Section) and issubclass(kind, Section)), None)


S = TypeVar("S", bound=Section)


def validate(section: type[S], given: Any, at: str = "") -> S:
    """Turn a dict into settings, or say what is wrong with each key. `at` is the dict's place in the config."""
    try:
        return section.model_validate(given)
    except ValidationError as error:
        raise ConfigError("\n".join(_describe(problem, at) for problem in error.errors())) from None


def _describe(problem: ErrorDetails, at: str) -> str:
    path = [at, *map(str, problem["loc"]), problem.get("ctx", {}).get("key", "")]
    place = ".".join(filter(None, path)) or "config"
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        return f"{place}: this key is required."
    if problem["type"] in ("unknown_key", "value_error"):
        return f"{place}: {message}"
    message = "should be a dict" if problem["type"] == "model_type" else message.removeprefix("Input ")
    return f"{place}: {message}, but it is {problem['input']!r:.80}."
