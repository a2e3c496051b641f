"""Decode the lists and dicts that arrive as text: in a spreadsheet's cell, from pandas, or in OpenAI's tool calls."""

import ast
import itertools
import json
import re
import warnings
from typing import Any

from megaflow.data.read.formats import MOST_LITERAL_ITEMS, MOST_NESTING, TOO_DEEP, is_too_deep
from megaflow.errors import UserError

_QUOTED = re.compile(r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)""", re.DOTALL)
# The space between two items of an array, which NumPy prints without commas. An empty quotation stands for each text.
_GAP = re.compile(r"(?<=[\w.'\])}])\s++(?=[\w'(\[{]|-\w)")
_NUMPY_CALL = re.compile(r"array|np\.(str_|bool_?|u?int\d+|float\d+)")
_NAMES = {"nan": float("nan"), "inf": float("inf"), "np.True_": True, "np.False_": False}
_NO_LITERAL = "it holds more than texts, numbers, lists and dicts"
# The columns that hold lists or dicts, with how a cell begins that can be nothing else.
_OBJECT = re.compile(r"\s*\{")
_TEXTS = re.compile(r"""\s*\[\s*['"]""")
STRUCTURED_COLUMNS = {"extra_info": _OBJECT, "metadata": _OBJECT, "reward_model": _OBJECT, "responses": _TEXTS}
_BRACKET = re.compile(r"\s*[\[{]")
_LIST_OR_PYTHON_DICT = re.compile(r"\s*(\[|\{\s*'|array\(\[)")
_DECIMAL_COMMA = re.compile(r"\s*-?[0-9][0-9.]*,[0-9]+\s*")
_AMOUNT = r"[$€£]?[0-9]+(,[0-9]{3})*(\.[0-9]+)?"
_ACCOUNTING_NEGATIVE = re.compile(rf"\s*(\({_AMOUNT}\)|{_AMOUNT}-)\s*")
_FORMULA_ERROR = re.compile(r"\s*#(N/A|DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)\s*")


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


def decoded(text: str, what: str) -> Any:
    """Return the value that a text spells in JSON, or as Python prints it. `what` starts the sentence of a refusal."""
    try:
        return decode_literal(text)
    except ValueError as error:
        raise UserError(f"{what} is not valid JSON: {error}") from None


def if_decodable(value: Any, what: str) -> Any:
    """Return a value that should be a list or an object, decoding it if it came as text. Blank text is None."""
    if not isinstance(value, str):
        return value
    return decoded(value, what) if value.strip() else None


def structured_cell(cell: str, column: str) -> Any:
    """Return the value of a cell in one of the `STRUCTURED_COLUMNS`."""
    if not _BRACKET.match(cell):
        return cell
    is_surely_structured = STRUCTURED_COLUMNS[column].match(cell)
    if column == "responses" and not is_surely_structured:
        return [] if cell == "[]" else cell  # one response, which may well be "[1, 2]"
    return _decoded(cell, must=bool(is_surely_structured))


def truth_cell(cell: str, separator: str) -> Any:
    """Return a ground truth: its text, or the list or dict that pandas has spelled. Refuse what could be either."""
    as_text = f"write {[cell.strip()]!r:.60} for the text itself, or save the file as JSONL"
    if _FORMULA_ERROR.fullmatch(cell):
        raise UserError(f"holds {cell.strip()}, the error of a spreadsheet's formula; mend it, or {as_text}")
    if separator == ";" and _DECIMAL_COMMA.fullmatch(cell):
        raise UserError(f"holds {cell.strip():.40}, whose comma may be a decimal one; write a point, or {as_text}")
    if _ACCOUNTING_NEGATIVE.fullmatch(cell):
        raise UserError(
            f"holds {cell.strip():.40}, which may be an accountant's negative number; put a minus first, or {as_text}"
        )
    if not _LIST_OR_PYTHON_DICT.match(cell):
        return cell
    value = _decoded(cell, must=bool(_TEXTS.match(cell)) and " ... " in cell)  # NumPy's way to shorten a long array
    if isinstance(value, list) and not any(isinstance(item, str | dict) for item in value):
        raise UserError(
            f"holds {cell.strip():.40}, which could be one text or a list of truths; quote each truth, as in "
            f"['1', '2'], or {as_text}"
        )
    return value


def _decoded(cell: str, must: bool) -> Any:
    try:
        return decode_literal(cell)
    except UserError as error:
        raise UserError(f"is past a limit: {error}") from None
    except ValueError as error:
        if must:
            raise UserError(f"is not valid JSON ({error}): {cell!r:.80}") from None
        return cell
