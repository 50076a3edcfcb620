"""Reads a JSON body into a model, at no greater cost for a malformed body than for a sound one of its size."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from werkzeug.exceptions import BadRequest

Model = TypeVar("Model", bound=BaseModel)

MAX_CONTAINERS = 2**17
"""Lists and objects in a body. Three bytes of JSON make one, which takes Python 70 bytes and a microsecond."""


def parse_json(body: bytes, max_containers: int = MAX_CONTAINERS) -> Any:
    """Parse once, ahead of validation. `model_validate_json` would copy the whole body into each of its errors."""
    if len(body) > max_containers and body.count(b"[") + body.count(b"{") > max_containers:
        raise BadRequest(f"The body has over {max_containers:,} lists and objects, which no sound request needs.")
    try:
        return from_json(body)
    except ValueError as error:
        raise BadRequest(f"The body: Invalid JSON: {error}.") from None


def validate(model: type[Model], value: Any) -> Model:
    """Raise a 400 that names the first wrong fields. Derive the model from `FailFastModel`."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        problems = error.errors(include_input=False)[:5]
        causes = (f"{'.'.join(map(str, each['loc'])) or 'The body':.100}: {each['msg']:.200}" for each in problems)
        raise BadRequest("; ".join(causes) + ".") from None
