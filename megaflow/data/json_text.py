"""Lists and objects that arrive as text, as they do from a spreadsheet, from pandas, and in OpenAI's tool calls."""

from typing import Any

from megaflow.data.literals import decode_literal
from megaflow.errors import UserError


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
