"""Take a written answer apart, as text: its typesetting, its unit and its top-level parts."""

import re
from typing import NamedTuple

from megaflow.rewards.answers.numerals import CHANGES_VALUE, plain_digits

_SYMBOLS = str.maketrans(
    {
        "π": r"\pi ",
        "∞": r"\infty ",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "·": r"\cdot ",
        "÷": "/",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "\N{UNION}": r"\cup ",
        "√": r"\sqrt ",
        "°": r"^\circ ",
        "²": "^2",
        "³": "^3",
        "½": r"\frac{1}{2}",
        "¼": r"\frac{1}{4}",
        "¾": r"\frac{3}{4}",
        "\N{FULLWIDTH PERCENT SIGN}": "%",
        "\N{FULLWIDTH COMMA}": ", ",
        "\N{FULLWIDTH LEFT PARENTHESIS}": "(",
        "\N{FULLWIDTH RIGHT PARENTHESIS}": ")",
        "。": ".",
    }
)
_BRACED = r"\{((?:[^{}]|\{[^{}]*\})*)\}"
# Patterns and their replacements, in order. None of them changes a value.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\\\(?:\[\w+\])?", r" \\cr "),  # first, so that a row's end is not taken for the start of a command
        (r"(?<!\\)\$|\\[()\[\]]|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])|\\!|`", ""),
        (r"\\[,;: ]|\\q?quad|~", " "),
        (r"^[\s*]+|[\s*]*(?:(?<!\.)\.)?[\s*]*$", ""),
        (r"\\(?:boxed|fbox|mathbf|boldsymbol)\s*" + _BRACED, r"\1"),
        (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|it)|mbox)\s*\{", r"\\text{"),
        (r"\\text\{\s*\}", " "),
        (r"\^\{\\text\{(?:st|nd|rd|th)\}\}|\^\\text\{(?:st|nd|rd|th)\}", ""),
        (r"\\text\{(e|i)\}", r" \1"),
        (r"^\\text" + _BRACED + "$", r"\1"),
        (r",?\s*(?:\\text\{\s*,?\s*(?:and|or)\s*\}|\s(?:and|or)\s)", ", "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\[dt]binom", r"\\binom"),
        (r"\\frac\s*(\w|\\pi)", r"\\frac{\1}"),
        (r"(\\frac\s*\{(?:[^{}]|\{[^{}]*\})*\})\s*(\w|\\pi)", r"\1{\2}"),
        (r"\\?sqrt\s*\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"\\sqrt\s*(\d+|[a-zA-Z])", r"\\sqrt{\1}"),
        (r"\*\*", "^"),
        (r"\^\s*\(([^()]*)\)", r"^{\1}"),
        (r"\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|\\degree", "°"),
        (r"([_^])\s*(\d+(?:\.\d+)?|[a-zA-Z])", r"\1{\2}"),
        (r"\\%", "%"),
        (r"\\le(?:q(?:slant)?)?(?![a-zA-Z])|<=", "≤"),
        (r"\\ge(?:q(?:slant)?)?(?![a-zA-Z])|>=", "≥"),
        (r"\\lt(?![a-zA-Z])", "<"),
        (r"\\gt(?![a-zA-Z])", ">"),
        (r"\\(?:emptyset|varnothing)", r"\\{\\}"),
        (r"\\mathbb\{R\}", r"(-\\infty,\\infty)"),
        (r"\\langle", "⟨"),
        (r"\\rangle", "⟩"),
    )
]
_NEEDLESS_SPACE = re.compile(r"(?<!\d) | (?!\d)")
_TEXT = re.compile(r"\\text" + _BRACED)
_BRACKET = re.compile(r"(?P<opening>[(\[{⟨]|\\begin\b)|[)\]}⟩]|\\end\b")

_CURRENCY = re.compile(r"(-?)\s*(\\\$|[€£¥])\s*(.+)")
_SHORT_UNITS = "[mck]m|[mk]g|m[lL]|ft|yd|mi|lb|oz|mph|sec|min|hr|deg|feet|foot|inch|percent|people|[a-z]{3,}s"
# Without `\text`, letters after a number are variables, unless they stand apart and look like a unit or a plural.
_UNIT = re.compile(
    r"(?P<value>.*?[^\s_^+\-=/])\s*"
    r"(?P<unit>%|°(?:\s*(?:[CF]|\\text\{\s*[CF]\}))?"
    r"|(?:\\text\{[^{}\d]*\}(?:\^\{[23]\})?[\s/]*)+"
    rf"|(?<=[\d}}] )(?:square |cubic )?(?:{_SHORT_UNITS})(?:\^\{{[23]\}})?)"
)
_UNIT_NAMES = {
    r"\$": "dollar",
    "%": "percent",
    "°": "degree",
    "deg": "degree",
    "m": "meter",
    "cm": "centimeter",
    "mm": "millimeter",
    "km": "kilometer",
    "g": "gram",
    "kg": "kilogram",
    "ft": "foot",
    "feet": "foot",
    "in": "inch",
    "inches": "inch",
    "s": "second",
    "sec": "second",
    "min": "minute",
    "hr": "hour",
    "square": "2",
    "sq": "2",
    "cubic": "3",
}
_NO_UNIT = re.compile(r"[\\+=<>!?,]|^\s*(?![ghlms])[a-z]\s*$")  # signs, or a lone letter that is a variable
_UNIT_WORD = re.compile(r"\\\$|\w+|[%°/€£¥]")


class Quantity(NamedTuple):
    value: str
    unit: str | None


def tidied(answer: str) -> str:
    """Return an answer without the typesetting that has no bearing on its value."""
    text = " ".join(plain_digits(answer).translate(_SYMBOLS).split())
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return " ".join(text.split())


def spelling(text: str) -> str:
    """Return a tidied answer without `\\text`, and without spaces, except those that part two digits."""
    return _NEEDLESS_SPACE.sub("", _TEXT.sub(r"\1", text))


def split(text: str, separator: re.Pattern[str]) -> list[str]:
    """Split at the separators that are outside all brackets. As in `re.split`, a separator's group is kept."""
    parts = []
    start = 0
    for match in separator.finditer(text):
        if _depths(text[: match.start()])[-1] == 0:
            parts += [text[start : match.start()].strip(), *match.groups()]
            start = match.end()
    return [*parts, text[start:].strip()]


def is_enclosed(text: str) -> bool:
    """Say whether the text's first character opens a bracket that only its last one closes."""
    if len(text) < 2 or text[0] not in "([{⟨" or text[-1] not in ")]}⟩":
        return False
    depths = _depths(text)
    return depths[-1] == 0 and min(depths[1:-1]) > 0


def nesting(text: str) -> int:
    """Return the most brackets that are open at once."""
    return max(_depths(text))


def quantity(text: str) -> Quantity:
    """Part a value from its unit. Words that change the value, such as "million", are no unit."""
    money = _CURRENCY.fullmatch(text)
    if money:
        return Quantity(money[1] + money[3], _unit_name(money[2]))
    match = _UNIT.fullmatch(text)
    if not match:
        return Quantity(text, None)
    unit = _TEXT.sub(r" \1 ", match["unit"])
    is_angle_in_a_function = unit == "°" and re.search(r"sin|cos|tan|cot|sec|csc|°", match["value"])
    if is_angle_in_a_function or CHANGES_VALUE.search(unit) or _NO_UNIT.search(unit):
        return Quantity(text, None)
    return Quantity(match["value"], _unit_name(unit))


def _unit_name(unit: str) -> str:
    words = []
    for word in _UNIT_WORD.findall(unit):
        if len(word) > 3:  # short symbols differ by case and by a last s: mm and Mm, m and ms
            word = word.lower()
            word = _UNIT_NAMES.get(word) or word.removesuffix("s").replace("metre", "meter")
        words.append(_UNIT_NAMES.get(word, word))
    if words and words[0] in ("2", "3"):  # "square feet" is "ft^2"
        words.append(words.pop(0))
    return " ".join(words)


def _depths(text: str) -> list[int]:
    """Return 0, and then how many brackets are open after each one. Any kind closes any other, as in `[0, 1)`."""
    depths = [0]
    for bracket in _BRACKET.finditer(text):
        depths.append(depths[-1] + (1 if bracket["opening"] else -1))
    return depths
