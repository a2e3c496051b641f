"""Read numbers in plain text, and give each value one spelling."""

import re
from decimal import Decimal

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
