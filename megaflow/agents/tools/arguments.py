"""Check a call's arguments against its tool's JSON schema, in the draft that the schema was written in."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jsonschema
import referencing
import regex
from referencing.exceptions import Unresolvable

from megaflow.errors import PolicyError

_DRAFTS = jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator
_REFUSING_NULL = "type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"

type _Keyword = Callable[..., Iterator[jsonschema.ValidationError] | None]


class ArgumentCheck:
    def __init__(self, parameters: Mapping[str, Any]) -> None:
        """Raise `jsonschema.SchemaError` if the parameters are a schema in no draft."""
        draft = _draft_of(parameters)
        keywords = {name: _or_null(draft.VALIDATORS[name]) for name in _REFUSING_NULL if name in draft.VALIDATORS}
        extended = jsonschema.validators.extend(draft, keywords | {"pattern": _pattern})
        own = {name: value for name, value in parameters.items() if name != "$schema"}  # which would undo `extend`
        self._validator = extended(own, registry=referencing.Registry())  # so that no `$ref` is fetched
        self._properties = parameters.get("properties") or {}

    def __call__(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments as the tool should get them, or raise `PolicyError` with what is wrong."""
        typed = {name: _as_typed(value, self._properties.get(name)) for name, value in arguments.items()}
        try:
            error = next(self._validator.iter_errors(typed), None)
        except (Unresolvable, re.error, regex.error):  # the schema cannot be applied, so the tool has to judge
            return typed
        if error:
            raise PolicyError(error.message)
        return typed


def _draft_of(schema: Mapping[str, Any]) -> Any:
    """Return the draft that a schema names, or else the newest in which it is valid."""
    named = jsonschema.validators.validator_for(schema, default=None)
    errors = []
    for draft in [named] if named else _DRAFTS:
        try:
            draft.check_schema(schema, format_checker=None)  # its check of patterns knows only Python's own
            return draft
        except jsonschema.SchemaError as error:
            errors.append(error)
    raise errors[0]


def _or_null(keyword: _Keyword) -> _Keyword:
    """Add OpenAPI's `nullable`, with which transformers describes `int | None`."""

    def check(validator: Any, value: Any, instance: Any, schema: Mapping[str, Any]) -> Any:
        return None if instance is None and schema.get("nullable") else keyword(validator, value, instance, schema)

    return check


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    if isinstance(instance, str) and not regex.search(pattern, instance):
        yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")


def _as_typed(value: Any, schema: Any) -> Any:
    """A schema takes 2.0 for an integer, and the tool may not."""
    wanted = schema.get("type") if isinstance(schema, Mapping) else None
    if wanted == "integer" and type(value) is float and value.is_integer():
        return int(value)
    return value
