"""Decode a list or dict that was written into a cell, as JSON or as pandas spells it."""

import ast
import itertools
import json
import re
import warnings
from typing import Any

from megaflow.data.bounds import TOO_DEEP, is_too_deep
from megaflow.data.limits import MOST_LITERAL_ITEMS, MOST_NESTING
from megaflow.errors import UserError

_QUOTED = re.compile(r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)""", re.DOTALL)
# The space between two items of an array, which NumPy prints without commas. An empty quotation stands for each text.
_GAP = re.compile(r"(?<=[\w.'\])}])\s++(?=[\w'(\[{]|-\w)")
_NUMPY_CALL = re.compile(r"array|np\.(str_|bool_?|u?int\d+|float\d+)")
_NAMES = {"nan": float("nan"), "inf": float("inf"), "np.True_": True, "np.False_": False}
_NO_LITERAL = "it holds more than texts, numbers, lists and dicts"


def decode_literal(text: str) -> Any:
    """Return the value that a cell spells, or raise ValueError if it spells none. No code is run."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        value = _value_of(_parse_python(text))
    except RecursionError:
        raise UserError(TOO_DEEP) from None
    if is_too_deep([value], MOST_NESTING - 1):  # the row is a level too
        raise UserError(TOO_DEEP)
    return value


def _parse_python(text: str) -> ast.expr:
    parts = _QUOTED.split(text.strip())
    outline = "''".join(parts[::2])
    items = outline.count(",") + sum(1 for _ in itertools.islice(_GAP.finditer(outline), MOST_LITERAL_ITEMS))
    if items >= MOST_LITERAL_ITEMS:
        raise UserError(
            f"the value has more than the limit of {MOST_LITERAL_ITEMS:,} items in Python's spelling; write it as JSON"
        )
    levels = itertools.accumulate(1 if bracket in "[{" else -1 for bracket in re.findall(r"[\[\]{}]", outline))
    if max(levels, default=0) > MOST_NESTING:
        raise UserError(TOO_DEEP)
    parts[::2] = _GAP.sub(", ", outline).split("''")
    try:
        with warnings.catch_warnings(action="error"):  # an unknown escape, which repr never writes
            return ast.parse("".join(parts), mode="eval").body
    except SyntaxError as error:
        raise ValueError(error.msg) from None
    except (RecursionError, MemoryError):  # the second is how Python's parser reports a full stack
        raise ValueError(_NO_LITERAL) from None


def _name_of(node: ast.expr) -> str:
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name(id=module), attr=name):
            return f"{module}.{name}"
    return ""


def _value_of(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None):
            return node.value
        case ast.List() | ast.Tuple():
            return [_value_of(item) for item in node.elts]
        case ast.Dict() if all(isinstance(key, ast.Constant) for key in node.keys):
            return {_value_of(key): _value_of(value) for key, value in zip(node.keys, node.values, strict=True)}
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant() | ast.Name()):
            number = _value_of(node.operand)
            if isinstance(number, int | float):
                return -number
        case ast.Call(args=[argument]) if _NUMPY_CALL.fullmatch(_name_of(node.func)):
            return _value_of(argument)
        case ast.Name() | ast.Attribute() if _name_of(node) in _NAMES:
            return _NAMES[_name_of(node)]
    raise ValueError(_NO_LITERAL)
