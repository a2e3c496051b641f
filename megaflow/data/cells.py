"""The cells of a spreadsheet that may stand for more than text. A refusal's words follow the column's name."""

import re
from typing import Any

from megaflow.data.literals import decode_literal
from megaflow.errors import UserError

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
