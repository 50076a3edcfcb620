"""A base for the pydantic models that requests are read into."""

from typing import Any

from pydantic import BaseModel, GetCoreSchemaHandler
from pydantic_core import CoreSchema


def _set_fail_fast(schema: Any) -> None:
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "tuple", "dict"):
            schema["fail_fast"] = True
        schema = [value for key, value in schema.items() if key != "default"]
    if isinstance(schema, list):
        for part in schema:
            _set_fail_fast(part)


class FailFastModel(BaseModel):
    """A model whose lists, tuples and dicts report only their first wrong item.

    Pydantic otherwise builds an error for each item, which for a body of 4 MB takes seconds and over a gigabyte.
    """

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _set_fail_fast(handler.resolve_ref_schema(schema))
        return schema
