"""Give a call's arguments the types that the tool's schema means. A string is never changed."""

import ast
import json
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from megaflow.data.read.formats import MOST_NESTING, is_too_deep
from megaflow.models.chat.conversation import function_of

_MOST_ALTERNATIVES = 256  # a schema may refer to itself
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_JSON_WORDS = {"null": None, "true": True, "false": False}


class Schema:
    """One node of a tool's JSON schema, with all that it refers to. A node that is missing allows anything."""

    def __init__(self, nodes: Sequence[Any] = (), root: Any = None) -> None:
        self._nodes = nodes
        self._root = root

    @classmethod
    def by_tool(cls, tools: Sequence[Mapping[str, Any]]) -> dict[str, "Schema"]:
        functions = map(function_of, tools)
        return {str(each.get("name")): cls([each.get("parameters")], each.get("parameters")) for each in functions}

    def field(self, name: str) -> "Schema":
        listed = [fields[name] for fields in self._all("properties", dict) if name in fields]
        return Schema(listed or self._all("additionalProperties", dict), self._root)

    def item(self) -> "Schema":
        return Schema(self._all("items", dict), self._root)

    @cached_property
    def choices(self) -> list[Any]:
        constants = [node["const"] for node in self._alternatives if "const" in node]
        return constants + [value for values in self._all("enum", list) for value in values]

    @cached_property
    def types(self) -> set[str]:
        """Return the types that are allowed, or none if the schema does not say."""
        names = self._all("type", str) + [str(name) for names in self._all("type", list) for name in names]
        types = {"string" if name.lower() in ("str", "string", "text") else name for name in names}
        types.update(_TYPE_NAMES.get(type(value), "object") for value in self.choices)
        if "number" in types:
            types.add("integer")
        if types and any(self._all("nullable", bool)):
            types.add("null")
        return types

    def _all(self, keyword: str, kind: type) -> list[Any]:
        return [node[keyword] for node in self._alternatives if isinstance(node.get(keyword), kind)]

    @cached_property
    def _alternatives(self) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        waiting = list(self._nodes)
        while waiting and len(found) < _MOST_ALTERNATIVES:
            node = waiting.pop()
            if not isinstance(node, dict):
                continue
            found.append(node)
            waiting.append(self._referred_to(node.get("$ref")))
            for keyword in "anyOf", "oneOf", "allOf":
                if isinstance(node.get(keyword), list):
                    waiting += node[keyword]
        return found

    def _referred_to(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        node = self._root
        for step in reference.split("/")[1:]:
            node = node.get(step) if isinstance(node, dict) else None
        return node


class _Number(str):
    """A number as it was written, until the schema has said whether it is meant as one."""


def unique_fields(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name!r:.60} is given twice")
        fields[name] = value
    return fields


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(
    parse_float=_Number, parse_int=_Number, parse_constant=_refuse_constant, object_pairs_hook=unique_fields
)


def json_at(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value that starts here, and its end. Its numbers are still text: pass it to `typed_json`."""
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise ValueError(f"its JSON is not valid ({error.msg.removesuffix(' at')})") from None


def whole_json(text: str) -> Any:
    text = text.strip()
    value, end = json_at(text, 0)
    if end < len(text):
        raise ValueError("its JSON is not valid (Extra data)")
    return value


def typed_json(value: Any, schema: Schema) -> Any:
    """Return a decoded value. A number where the schema wants a string is that string, so `3.10` keeps its zero."""
    if isinstance(value, _Number):
        is_string = "string" in schema.types and "integer" not in schema.types
        return str(value) if is_string else json.loads(value)
    if isinstance(value, dict):
        return {name: typed_json(item, schema.field(name)) for name, item in value.items()}
    if isinstance(value, list):
        items = schema.item()
        return [typed_json(item, items) for item in value]
    return value


def typed_text(text: str, schema: Schema, is_pythons_spelling: bool) -> Any:
    """Return the value of an argument in a format that writes strings without quotes.

    Where the schema allows a string, the text is one, unless it is just what the template writes for a value of
    another type that is allowed. Text that is no value of any type stays as it is, for the schema's check to refuse.
    """
    types = schema.types
    if types == {"string"} or text in schema.choices:
        return text
    try:
        value = literal(text, schema)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str):
        return text
    if types and "string" not in types:
        return value
    if types and _TYPE_NAMES[type(value)] not in types:
        return text
    if isinstance(value, dict | list):
        is_spelled_so = not types or text in (json.dumps(value, ensure_ascii=False), str(value))
    else:
        is_spelled_so = text == (str(value) if is_pythons_spelling else json.dumps(value))
    return value if is_spelled_so else text


def literal(text: str, schema: Schema) -> Any:
    """Return the value that a text spells in JSON or in Python. Nothing is run."""
    try:
        return typed_json(whole_json(text), schema)
    except ValueError:
        return _python_value(python_expression(text))


def python_expression(text: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as of an unknown escape in a string
            return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, MemoryError):
        raise ValueError("it is not valid Python") from None


def _python_value(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Name) and node.id in _JSON_WORDS:
        return _JSON_WORDS[node.id]
    if isinstance(node, ast.List):
        return [_python_value(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        names = [_python_value(name) for name in node.keys]
        if all(isinstance(name, str) for name in names):
            return unique_fields(list(zip(names, map(_python_value, node.values), strict=True)))
    if isinstance(node, ast.Constant) and type(node.value) in _TYPE_NAMES:
        return node.value
    if isinstance(node, ast.UnaryOp) and type(number := ast.literal_eval(node)) in (int, float):
        return number
    raise ValueError("an argument is not a plain value")


def checked_arguments(arguments: Any) -> dict[str, Any]:
    """Return a call's arguments, if a later prompt can show them."""
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    if is_too_deep([arguments], MOST_NESTING - 1):  # for a message
        raise ValueError("its arguments are nested too deeply")
    try:
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError):
        raise ValueError("an argument is a number that is not finite, or has half of a character") from None
    return arguments
