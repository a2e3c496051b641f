"""A calculator for GSM8K: `rollout.multi_turn.function_tool_path=examples/agents/calculator.py`."""

import ast
import operator
from fractions import Fraction

from megaflow.extend import PolicyError, function_tool

_OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_LONGEST = 200


@function_tool
def calculate(expression: str) -> str:
    """Work out an expression of numbers, brackets and the signs + - * /.

    Args:
        expression: Such as (48 + 24) / 3.
    """
    text = str(expression).strip()
    if len(text) > _LONGEST:
        raise PolicyError(f"the expression is over {_LONGEST} characters")
    try:
        result = _value(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError) as error:  # the model's mistake, and not the tool's failure
        raise PolicyError(f"it cannot be worked out: {error}") from None
    return str(result) if result.denominator == 1 else f"{float(result):.10g}"


def _value(node: ast.expr) -> Fraction:
    """Walk the expression's tree. The text is a model's, so it must never reach `eval`."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand)
        case ast.BinOp() if type(node.op) in _OPERATIONS:
            return _OPERATIONS[type(node.op)](_value(node.left), _value(node.right))
    raise PolicyError("only numbers, brackets and + - * / are allowed")
