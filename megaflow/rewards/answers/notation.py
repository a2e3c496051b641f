"""Take a written answer apart, as text: its numbers, its typesetting, its unit and its top-level parts."""

import re
from decimal import Decimal
from typing import NamedTuple

# A minus counts as a sign unless it follows a digit or bracket, as in "12-5". Commas count only between thousands.
# The look-ahead only saves time.
NUMBER = re.compile(
    r"(?=[-\d.])(?:(?<![\d)])-(?:\\?\$)?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)

_WIDE_DIGIT = r"[\N{FULLWIDTH DIGIT ZERO}-\N{FULLWIDTH DIGIT NINE}]"
# Between ordinary digits, a full-width comma is Chinese punctuation, which parts two numbers.
_WIDE_COMMA = re.compile(rf"(?<={_WIDE_DIGIT})\N{{FULLWIDTH COMMA}}(?={_WIDE_DIGIT}{{3}})")
_THOUSANDS = re.compile(
    r"(?<=\d)(?:\{,\}|,\\! ?|\\,|[\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}\N{ARABIC THOUSANDS SEPARATOR}])"
    r"(?=\d{3}(?!\d))"
)
_PLAIN_SIGNS = str.maketrans(
    {chr(ord("\N{FULLWIDTH DIGIT ZERO}") + digit): str(digit) for digit in range(10)}
    | dict.fromkeys("\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}\N{SMALL HYPHEN-MINUS}\N{EN DASH}", "-")
    | dict.fromkeys("\N{FULLWIDTH FULL STOP}\N{ARABIC DECIMAL SEPARATOR}", ".")
)

# Words that make the number before them another value, or only one of several.
CHANGES_VALUE = re.compile(
    r"\b(?:(?:hundred|thousand|[a-z]{1,6}illion|ten)(?:th)?s?|dozens?|lakhs?|crores?|k|bn|half|halves|thirds?|quarters?"
    r"|(?:four|fif|six|seven|eigh|nin)ths?|squared|cubed|factorial|pi|i|e(?!-)|plus|minus|negative|root|repeating|base"
    r"|or|not|wrong|incorrect|and an? (?:half|third|quarter)|maybe|perhaps|possibly|least|most)\b"
    r"|[百千万萬亿億或]",
    re.IGNORECASE,
)

# A number counts only if it comes straight after the marker, or after words that announce it.
_BEFORE_NUMBER = re.compile(
    r"[\s#*:]*+(?:(?:the )?(?:final )?answer(?: is)?[\s*:]*+)?(?:\\boxed\{|\\[($]|[$€£¥])*+ ?",
    re.IGNORECASE,
)
# What follows a heading's number: ". Add", " - Add", "nd step", " Add up", or the frame of a keycap.
_NUMBERED_HEADING = re.compile(
    r"[.):、][ \t*$]*+[^\W\d]| - [^\W\d]|(?:st|nd|rd|th) [Ss]tep| [A-Z][a-z]++ \w|\ufe0f?\u20e3"
)
_CLOSING_MARKS = "*$} \t"
# What goes on from a number to make an expression, a range or a list of it: "/4", "e5", "x", " + 1", ", 19".
_GOES_ON = re.compile(
    r"[a-zA-Z](?![a-zA-Z])|[\^_!²³¼½¾π√]|\\(?:sqrt|pi|[dt]?frac|times|cdot|pm)"
    r"|\s*+(?:[-+*/:=,;.~x\N{MULTIPLICATION SIGN}÷±\N{FULLWIDTH COMMA}、]|to\b|and\b|times\b)?[\s$]*+-?\d"
)
_HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly)\b|或", re.IGNORECASE)


def plain_digits(text: str) -> str:
    """Rewrite the digits, signs and separators of LaTeX and of other scripts as those of ASCII."""
    if not text.isascii():
        text = _WIDE_COMMA.sub(",", text).translate(_PLAIN_SIGNS)
    elif "{" not in text and "\\" not in text:
        return text
    return _THOUSANDS.sub(",", text).replace("{.}", ".")


def spelt(number: str) -> str:
    """Return the one spelling of a value that `NUMBER` matched."""
    if number.isascii() and number.isdigit():
        return number.lstrip("0") or "0"
    value = Decimal(number.replace("\\", "").replace("$", "").replace(",", ""))
    whole, _, fraction = f"{value:f}".partition(".")
    return f"{whole}.{fraction}".rstrip("0").rstrip(".") if value else "0"


def after_hashes(text: str) -> str | None:
    """Return the number that the last `####` marks, or None if it is only a part of what is marked.

    Markdown's headings begin in the same way, and are passed over.
    """
    end = len(text)
    while True:
        start = text.rfind("####", 0, end)
        if start < 0:
            return None
        marked = text[start + len("####") : end].strip()
        if marked.isdecimal():
            return spelt(marked)
        marked = plain_digits(marked)
        opening = _BEFORE_NUMBER.match(marked)
        assert opening
        number = NUMBER.match(marked, opening.end())
        if number and not _NUMBERED_HEADING.match(marked, number.end()):
            rest = marked[number.end() :].partition("\n")[0]
            return spelt(number[0]) if _leaves_value(rest) else None
        end = start


def _leaves_value(rest: str) -> bool:
    """Say whether a number is the answer by itself, given the rest of its line."""
    if not rest:
        return True
    next_words = rest.lstrip(_CLOSING_MARKS)
    if _GOES_ON.match(rest) or CHANGES_VALUE.match(next_words):
        return False
    return not (_HEDGE.search(rest) and NUMBER.search(rest))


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
