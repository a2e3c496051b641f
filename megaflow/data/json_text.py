"""Lists and objects that arrive as text, as they do from a spreadsheet, from pandas, and in OpenAI's tool calls."""

import ast
import json
from typing import Any

from megaflow.data.limits import check_nesting
from megaflow.errors import UserError


def decoded(text: str, what: str) -> Any:
    """Return the value that a text spells in JSON, or as Python prints it."""
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        try:
            value = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise UserError(f"{what} is not valid JSON: {error}") from None
    check_nesting(value)
    return value


def if_decodable(value: Any, what: str) -> Any:
    """Return a value that should be a list or an object, decoding it if it came as text. Blank text is None."""
    if not isinstance(value, str):
        return value
    return decoded(value, what) if value.strip() else None
