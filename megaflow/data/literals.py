"""Decode a list or dict that was written into a cell, as JSON or as pandas spells it."""

import ast
import json
import re
import warnings
from typing import Any

from megaflow.data.bounds import TOO_DEEP, is_too_deep
from megaflow.data.limits import MOST_NESTING
from megaflow.errors import UserError

# A quoted text, and the space that parts it from a next one.
_QUOTED = re.compile(r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)(\s++(?=['"]))?""", re.DOTALL)
_NUMPY_CALL = re.compile(r"array|np\.(str_|bool_?|u?int\d+|float\d+)")
_NAMES = {"nan": float("nan"), "inf": float("inf"), "np.True_": True, "np.False_": False}


def decode_literal(text: str) -> Any:
    """Return the value that a cell spells, or raise ValueError if it spells none. No code is run."""
    try:
        try:
            value = json.loads(text)
        except json.JSONDecodeError:
            value = _value_of(_parse_python(text))
    except (RecursionError, MemoryError):  # the second is how Python's parser reports a full stack
        raise UserError(TOO_DEEP) from None
    if is_too_deep([value], MOST_NESTING - 1):  # the row is a level too
        raise UserError(TOO_DEEP)
    return value


def _parse_python(text: str) -> ast.expr:
    # NumPy prints an array without commas, and Python would join ['a' 'b'] into ['ab'].
    text = _QUOTED.sub(lambda match: f"{match[1]}," if match[2] else match[1], text.strip())
    try:
        with warnings.catch_warnings(action="error"):  # an unknown escape, which repr never writes
            return ast.parse(text, mode="eval").body
    except SyntaxError as error:
        raise ValueError(error.msg) from None


def _value_of(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None):
            return node.value
        case ast.List() | ast.Tuple():
            return [_value_of(item) for item in node.elts]
        case ast.Dict() if all(isinstance(key, ast.Constant) for key in node.keys):
            return {_value_of(key): _value_of(value) for key, value in zip(node.keys, node.values, strict=True)}
        case ast.UnaryOp(op=ast.USub()):
            number = _value_of(node.operand)
            if isinstance(number, int | float):
                return -number
        case ast.Call(args=[argument]) if _NUMPY_CALL.fullmatch(ast.unparse(node.func)):
            return _value_of(argument)
        case ast.Name() | ast.Attribute() if ast.unparse(node) in _NAMES:
            return _NAMES[ast.unparse(node)]
    raise ValueError("it holds more than texts, numbers, lists and dicts")
